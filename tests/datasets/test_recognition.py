"""Identifying a dataset from its directory tree."""

import json

import pytest

from ffkit.core.errors import InputError
from ffkit.datasets import scan_dataset
from tests.datasets.trees import create_celebdfpp, create_small_celebdf, create_small_ffpp, touch_files
from tests.support import run_ffkit


def test_error_suggests_the_matching_dataset(tmp_path):
    def get_scan_error(*options):
        return run_ffkit("scan", "--dataset", *options, status=2).stderr

    celebdfpp_root, ffpp = create_celebdfpp(tmp_path / "a"), create_small_ffpp(tmp_path / "b")
    assert "--dataset celebdfpp" in get_scan_error("celebdf", "--root", celebdfpp_root)
    assert "--dataset celebdfpp" in get_scan_error("ffpp", "--root", celebdfpp_root)
    assert "--dataset ffpp" in get_scan_error("dfdc", "--root", ffpp)
    assert "--dataset faceshifter" in get_scan_error("ffpp", "--root", ffpp, "--method", "FaceShifter")
    assert "--dataset ffpp" in run_ffkit("scan", "--dataset", "folder", "--root", ffpp).stderr
    with pytest.raises(InputError, match='dataset="celebdf"'):
        scan_dataset("celebdfpp", create_small_celebdf(tmp_path / "c"))


def test_scan_without_dataset_lists_datasets_and_roots(tmp_path):
    create_small_ffpp(tmp_path / "data/FaceForensics++")
    create_celebdfpp(tmp_path / "data/downloads/x")
    create_small_celebdf(tmp_path / "data/Celeb-DF-v1")
    touch_files(tmp_path / "data/mine", ["real/a.mp4", "fake/b.mp4"])
    roots = {
        first["name"]: first["root"] for first in json.loads(run_ffkit("scan", "--json").stdout)["datasets"]
    }
    assert {name: root.removeprefix(f"{tmp_path}/data/") for name, root in roots.items() if root} == {
        "ffpp": "FaceForensics++",
        "celebdfpp": "downloads/x",
        "celebdfv1": "Celeb-DF-v1",
    }
    assert "wilddeepfake" in run_ffkit("scan").stdout
    assert len(scan_dataset("ffpp").videos) == 40
