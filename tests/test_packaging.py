import ast
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from ffkit import FaceDataset, Store
from ffkit.store.writer import open_for_writing
from tests.stores import make_synthetic_video, write_store
from tests.support import require_module

CHECKOUT = Path(__file__).resolve().parents[1]


def test_requirements_have_lower_bounds_and_python_matches_python_version_file():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    requirements = sum(project["optional-dependencies"].values(), project["dependencies"])
    assert [requirement for requirement in requirements if ">=" not in requirement] == []
    assert project["requires-python"] == f"=={(CHECKOUT / '.python-version').read_text().strip()}.*"


def test_the_example_trains_from_a_store(tmp_path):
    require_module("torch")
    store = write_store(tmp_path / "store", [make_synthetic_video(f"{n}.mp4", label=n % 2) for n in range(4)])
    output = subprocess.check_output(
        [sys.executable, CHECKOUT / "examples/train_own_model.py", store], text=True
    )
    assert "16 faces" in output


def test_the_example_reads_a_store_without_ffkit(tmp_path):
    source = (CHECKOUT / "examples/read_store_without_ffkit.py").read_text()
    imports = (
        node for node in ast.walk(ast.parse(source, feature_version=(3, 7))) if isinstance(node, ast.Import)
    )
    assert {name.name for node in imports for name in node.names} - sys.stdlib_module_names == {"h5py"}
    videos = [make_synthetic_video(f"{n}.mp4", label=n % 2, split=("train", "test")[n > 2]) for n in range(5)]
    videos += [
        make_synthetic_video("none.mp4", faces=0),
        make_synthetic_video("two.mp4", label=1, people=2, altered=(1,)),
    ]
    videos[-1].rows["track"] = (0, 0, 1, 1)
    store = write_store(tmp_path / "store", videos)
    with open_for_writing(store, Store(store).settings) as writer:
        writer.commit(updated=[replace(writer.videos["0.mp4"], label=1)], retired=["1.mp4"])
    read_faces = runpy.run_path(str(CHECKOUT / "examples/read_store_without_ffkit.py"))["read_faces"]
    for split in ("train", "test"):
        expected = [
            (face["image"], face["label"], split, face["video"]) for face in FaceDataset(store, split)
        ]
        np.testing.assert_equal(list(read_faces(store, split)), expected)
