"""Custom datasets that are labelled by directories."""

from collections import Counter

import pytest

from ffkit.core.errors import InputError
from ffkit.datasets import scan_dataset
from tests.datasets.trees import touch_files, write_text


def test_deepfake_directory_is_a_class_only_next_to_real(tmp_path):
    def scan_labels(directory, names):
        return [
            video.label for video in scan_dataset("folder", touch_files(tmp_path / directory, names)).videos
        ]

    assert scan_labels("a", ["DeepFake/a.jpg", "Real/b.jpg"]) == [1, 0]
    assert scan_labels("b", ["deepfake/a.jpg", "other/b.jpg"]) == [None, None]


def test_small_dataset_has_both_classes_in_every_split(tmp_path):
    names = [
        f"wrap/{label}/deep/{label[0]}{number}.mp4" for label in ("Real", "fake") for number in range(10)
    ]
    videos = scan_dataset("folder", touch_files(tmp_path / "videos", names)).videos
    assert videos[0].id == "Real/deep/R0.mp4"
    assert Counter((v.label, v.splits["official"]) for v in videos) == {
        (label, split): size for label in (0, 1) for split, size in {"train": 7, "val": 1, "test": 2}.items()
    }


def test_split_directories_define_the_official_split(tmp_path):
    scan = scan_dataset("folder", touch_files(tmp_path, ["stray.mp4", "test/fake/a.mp4", "train/real/a.mp4"]))
    assert [(v.label, v.splits["official"]) for v in scan.videos] == [(None, None), (1, "test"), (0, "train")]
    assert "stray.mp4" in scan.notes[0]


def test_videos_outside_split_directories_are_reported(tmp_path):
    scan = scan_dataset("folder", touch_files(tmp_path, ["real/b.mp4", "test/real/a.mp4"]))
    assert [video.splits["official"] for video in scan.videos] == [None, "test"]
    assert "no official split: 1 of 2 videos, such as real/b.mp4" in scan.notes[0]


def test_path_with_both_labels_is_rejected(tmp_path):
    with pytest.raises(InputError, match="both fake/ and real/"):
        scan_dataset("folder", touch_files(tmp_path, ["fake/real/a.mp4"]))


def test_different_roots_have_distinct_targets(tmp_path):
    names = [f"real/{number}.mp4" for number in range(9)]
    write_text(touch_files(tmp_path / "b", names) / names[0], "another video")
    first, other = (
        scan_dataset("folder", root).videos for root in (touch_files(tmp_path / "a", names), tmp_path / "b")
    )
    assert not {video.target for video in first} & {video.target for video in other}
    assert [video.splits for video in first] == [video.splits for video in other]


def test_root_may_be_a_table_with_absolute_paths(tmp_path):
    table = write_text(
        touch_files(tmp_path, ["a.mp4", "b.mp4"]) / "my.csv", f"label,path\nreal,{tmp_path}/a.mp4\nfake,c.mp4"
    )
    scan = scan_dataset("folder", table)
    assert ([video.id for video in scan.videos], scan.unlisted, scan.missing) == (
        ["a.mp4"],
        ["b.mp4"],
        ["c.mp4"],
    )


@pytest.mark.parametrize(
    "expected",
    [
        {"real_and_fake_face/training_real": 0, "real_and_fake_face/training_fake": 1},
        {"Real Images": 0, "Deepfake Images": 1, "not_real": None, "real_time": None},
        {"fake_faces/real": 0, "fake_faces/fake-images": 1, "fake_faces/other": None, "x": None},
        {"fake_faces/authentic": None, "fake_faces/generated": None, "other": None},
    ],
)
def test_compound_directory_names_label_stills(tmp_path, expected):
    touch_files(tmp_path, [f"{directory}/real_{n}.jpg" for directory in expected for n in range(2)])
    videos = scan_dataset("folder", tmp_path).videos
    labels = {name.rpartition("/")[0]: video.label for video in videos for name in video.file_names}
    assert labels == expected
    assert not any(video.images for video in videos if video.label is not None)


def test_compound_directory_names_define_splits_only_if_there_are_several(tmp_path):
    touch_files(tmp_path, [f"{label}_train/{label}{n}x.mp4" for label in ("real", "fake") for n in range(10)])
    assert "test" in {video.splits["official"] for video in scan_dataset("folder", tmp_path).videos}
    videos = scan_dataset("folder", touch_files(tmp_path, ["real_test/a.mp4"])).videos
    assert [video.id for video in videos if video.splits["official"] == "test"] == ["real_test/a.mp4"]


def test_renumbered_stills_are_not_grouped_by_name(tmp_path):
    names = [
        f"{split}/{c}/{c.lower()}_{n}.jpg"
        for split in ("train", "test")
        for c in ("Real", "Fake")
        for n in range(3)
    ]
    assert len({video.target for video in scan_dataset("folder", touch_files(tmp_path, names)).videos}) == 12
