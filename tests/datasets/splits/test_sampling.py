"""Seeded sampling of videos."""

import json

from hypothesis import given
from hypothesis import strategies as st

from ffkit.core.records import VideoRecord
from ffkit.datasets import sample_videos
from tests.datasets.trees import RECORD_ROWS, create_records, create_small_ffpp
from tests.support import run_ffkit


@given(RECORD_ROWS, st.integers(1, 5), st.integers())
def test_samples_are_nested_and_per_class(rows, size, seed):
    videos = create_records(rows)
    small, large = (sample_videos(videos, per_class=count, seed=seed) for count in (size, size + 1))
    assert [video for video in large if video in small] == small
    for label in (0, 1):
        assert sum(v.label == label for v in small) == min(size, sum(v.label == label for v in videos))


def test_equal_file_names_are_sampled_at_random():
    videos = [VideoRecord(id=f"{number:02d}/video.mp4", root="/", dataset="d") for number in range(50)]
    assert sample_videos(videos, per_class=5, seed=0) != sample_videos(videos, per_class=5, seed=1)


def test_selection_is_independent_of_compression(tmp_path):
    root = create_small_ffpp(create_small_ffpp(tmp_path / "ffpp"), "c40")
    options = (
        "--dataset",
        "ffpp",
        "--root",
        root,
        "--split",
        "train",
        "--method",
        "FaceSwap",
        "--per-class",
        3,
    )
    c23, c40 = (
        json.loads(run_ffkit("scan", "--json", *options, "--compression", c).stdout) for c in ("c23", "c40")
    )
    assert [(v["method"], v["split"]) for v in c23["videos"]] == [("FaceSwap", "train")] * 3 + [
        ("real", "train")
    ] * 3
    assert [v["id"].replace("c23", "c40") for v in c23["videos"]] == [v["id"] for v in c40["videos"]]
