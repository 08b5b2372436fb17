"""Extraction works with the installed libraries, and `ffkit doctor` reports a broken installation."""

import json
import os
import subprocess
import sys

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

from ffkit.extract import extract_video
from ffkit.media import Video
from ffkit.store import Store
from tests.datasets.trees import CELEB_LIST, write_text
from tests.support import run_ffkit
from tests.videos import decode_sequentially, write_face_video

# In the first frame of a `write_face_video`, which drifts right by 2 px a frame.
EYES = np.array([(179, 120), (220, 118)])

BROKEN_PYAV = {
    "metadata_errors": """
import av
def open(file, mode="r", *, original_open=av.open, **options):
    if mode == "r":
        raise TypeError("open() got an unexpected keyword argument 'metadata_errors'")
    return original_open(file, mode, **options)
av.open = open
""",
    "0 of its 4 faces": """
import av, io
def open(file, mode="r", *, original_open=av.open, **options):
    return original_open(io.BytesIO(bytes(100)) if mode == "r" else file, mode, **options)
av.open = open
""",
    "import of av halted": "import sys; sys.modules['av'] = None",
}


def test_celebdf_extraction_uses_fast_path_and_matches_reference(tmp_path, monkeypatch):
    root = write_text(tmp_path / "celebdf/List_of_testing_videos.txt", CELEB_LIST).parent
    write_face_video(root / "Celeb-real/id0_0000.mp4", 40, codec="mpeg4", b="2M")
    write_face_video(root / "Celeb-synthesis/id0_id1_0000.mp4", 40)
    run_ffkit(
        "extract", "--dataset", "celebdf", "--root", root, "--out", "store", "--frames", 4, "--workers", 1
    )

    monkeypatch.delattr(Video, "_decode_sequentially")  # the slow path
    store = Store("store")
    assert [video.status for video in store.videos] == ["ok", "ok"]
    for video in store.videos:
        faces, frames = store.read(video), decode_sequentially(root / video.id)
        assert faces.rows["frame"].tolist() == [0, 13, 26, 39]
        for row, image in zip(faces.rows, faces.images, strict=True):
            eyes = row["frame_landmarks"][:2] - (2 * row["frame"], 0)
            assert np.linalg.norm(eyes - EYES, axis=1).mean() < 10  # a quarter of the eye distance
            expected = cv2.warpAffine(frames[row["frame"]], row["affine"], image.shape[:2])
            assert np.abs(image - expected.astype(int)).mean() < 2
        repeated = extract_video(root / video.id, replace(store.settings, face="track"))
        assert np.array_equal(repeated.images, faces.images)


def test_doctor_extracts_a_video():
    findings = json.loads(run_ffkit("doctor", "--json").stdout)["findings"]
    assert any("stores its 4 faces" in finding["text"] for finding in findings)


@pytest.mark.parametrize("cause", BROKEN_PYAV)
def test_doctor_fails_with_a_broken_pyav(cause, tmp_path):
    site = write_text(tmp_path / "site/sitecustomize.py", BROKEN_PYAV[cause]).parent
    command = [sys.executable, "-m", "ffkit", "doctor"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), os.environ["PYTHONPATH"]])}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    (problem,) = (line for line in result.stdout.splitlines() if "PROBLEM" in line)
    assert cause in problem
    assert result.returncode == 1


def test_deprecated_call_is_error_in_tests_and_subprocesses():
    code = "import warnings; warnings.warn_explicit('old', DeprecationWarning, 'f', 1, module='ffkit.media.video')"
    with pytest.raises(DeprecationWarning):
        exec(code)
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 1
    # Workers get their path from `sys.path`.
    worker_environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert (
        subprocess.run([sys.executable, "-c", code], env=worker_environment, capture_output=True).returncode
        == 1
    )
