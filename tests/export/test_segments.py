"""Faces outside a fake's segments are neither served nor exported for training."""

import csv

import numpy as np
import pytest

from ffkit import FaceDataset, Store
from ffkit.datasets import scan_dataset
from ffkit.export import export_store
from tests.stores import make_synthetic_video, write_store


def create_store(path, segments=((3.28, 3.5),)):
    videos = [
        make_synthetic_video("a_whole.mp4", label=1),
        make_synthetic_video("b_part.mp4", label=1, listed_segments=segments),
        make_synthetic_video("c_missed.mp4", label=1, listed_segments=((8.0, 9.0),)),
        make_synthetic_video("d_test.mp4", label=1, listed_segments=segments, split="test"),
    ]
    for video in videos:
        video.columns = {"timestamp": np.array([0, 3.28, 3.4, 3.5], np.float32)}
    return write_store(path, videos)


def get_frames(samples):
    frames = {}
    for sample in samples:
        frames.setdefault(sample["video"], []).append(int(sample["frame"]))
    return frames


TRAINING_FRAMES = {"a_whole.mp4": [0, 10, 20, 30], "b_part.mp4": [10, 20]}


def test_loader_serves_only_faces_inside_segments_for_training(tmp_path):
    store = create_store(tmp_path / "store")
    assert get_frames(FaceDataset(store, "train")) == TRAINING_FRAMES
    assert len(FaceDataset(store, "test")) == 4
    assert Store(store).fingerprint != Store(create_store(tmp_path / "other", ((1.0, 2.0),))).fingerprint


def test_faces_without_timestamps_are_not_training_fakes(tmp_path):
    store = write_store(
        tmp_path / "store", [make_synthetic_video("a.mp4", label=1, listed_segments=((0.0, 9.0),))]
    )
    assert len(FaceDataset(store, "train")) == 0


@pytest.mark.parametrize("format", ["images", "deepfakebench", "webdataset"])
def test_export_has_only_faces_inside_segments_for_training(tmp_path, format):
    summary = export_store(create_store(tmp_path / "store"), tmp_path / "out", format=format)
    assert (summary.videos, summary.faces) == (3, 10)
    if format == "images":
        with (summary.path / "faces.csv").open() as file:
            assert (
                get_frames(row for row in csv.DictReader(file) if row["split"] == "train") == TRAINING_FRAMES
            )
        assert [bool(video.segments) for video in scan_dataset("folder", summary.path).videos] == [
            False,
            False,
            True,
        ]
