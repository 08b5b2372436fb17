"""The layout of the Deepfake Detection Challenge."""

import json
import shutil

import pytest

from ffkit.datasets import scan_dataset
from tests.datasets.trees import LISTS, to_frame_paths, touch_files, write_text
from tests.support import needs_shared


@pytest.mark.parametrize("convert_paths", [list, to_frame_paths])
def test_labels_csv_defines_the_test_split(tmp_path, convert_paths):
    touch_files(tmp_path, convert_paths(f"test/v{n}.mp4" for n in range(10)))
    write_text(
        tmp_path / "test/labels.csv", "\n".join(["filename,label", *(f"v{n}.mp4,{n % 2}" for n in range(10))])
    )
    for root in (tmp_path, tmp_path / "test"):
        videos = scan_dataset("dfdc", root).videos
        assert [(video.label, video.splits["official"]) for video in videos] == [(0, "test"), (1, "test")] * 5
        assert not any(video.group_known for video in videos if video.label)  # labels.csv has no originals


def test_split_directory_may_be_the_root(tmp_path):
    part = touch_files(tmp_path / "dfdc/validation", ["a.mp4"])
    write_text(part / "metadata.json", '{"a.mp4": {"is_fake": 1}}')
    for root in (part.parent, part):
        assert scan_dataset("dfdc", root).videos[0].splits["official"] == "val"


@needs_shared
def test_train_and_test_metadata_formats_are_read(tmp_path):
    expected = {}
    for directory, file, split in (
        ("dfdc_train_part_3", "train_part_3", False),
        ("public", "test_set", True),
    ):
        metadata = LISTS / f"dfdc/{file}_metadata.json"
        listed = json.loads(metadata.read_text())
        names = list(listed)[:600]
        shutil.copy(metadata, touch_files(tmp_path / directory, names) / "metadata.json")
        for name in names:
            expected[f"{directory}/{name}"] = (
                listed[name].get("is_fake", listed[name].get("label") == "FAKE"),
                split,
            )
    scan = scan_dataset("dfdc", tmp_path)
    assert {v.id: (v.label, v.splits["official"] == "test") for v in scan.videos} == expected
    assert len(scan.missing) == 1455 + 5000 - 1200
    assert next(v.target for v in scan.videos if "vngueqqcmz" in v.id) == "dfdc/ghfnznqrvh"
