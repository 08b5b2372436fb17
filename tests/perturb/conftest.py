import shutil
from pathlib import Path

import pytest

from tests.support import run_ffkit
from tests.videos import create_moving_pattern, render_scene, write_face_video, write_video

EXTRACT = ("extract", "--dataset", "folder", "--frames", 3, "--size", 96, "--workers", 1)


@pytest.fixture(scope="session")
def extracted(tmp_path_factory):
    """A directory with `videos` and their store `shards/folder`, for tests that change neither."""
    directory = tmp_path_factory.mktemp("extracted")
    videos = directory / "videos"
    write_face_video(videos / "real/a.mp4", 6)
    # The face touches the corner, and no pixel factor divides both sides.
    at_edge = [render_scene((60 + n, 70, 200), width=323, height=211) for n in range(6)]
    write_video(videos / "fake/edge.mp4", at_edge, pixels="yuv444p")
    write_video(videos / "real/nobody.mp4", create_moving_pattern(4))
    run_ffkit(*EXTRACT, "--root", videos, "--out", directory / "shards/folder")
    return directory


@pytest.fixture
def store_copy(extracted):
    """A modifiable copy of `extracted` in the working directory. Returns the store's path."""
    shutil.copytree(extracted, ".", dirs_exist_ok=True)
    run_ffkit(*EXTRACT, "--root", "videos")  # only records the new root
    return Path("shards/folder")
