"""Reading split lists."""

import pytest

from ffkit.datasets import scan_dataset
from tests.datasets.trees import (
    CELEB_LIST,
    count_by_split,
    create_deepfakebench_tree,
    create_small_celebdf,
    create_small_ffpp,
    get_scan_error,
    scan_fields,
    touch_files,
)
from tests.support import needs_shared


def test_unlisted_file_with_a_listed_name_has_no_split(tmp_path):
    touch_files(create_small_celebdf(tmp_path), ["Celeb-synthesis/other/id0_id1_0000.mp4"])
    splits = {video.id: video.splits["official"] for video in scan_dataset("celebdf", tmp_path).videos}
    assert splits["Celeb-synthesis/id0_id1_0000.mp4"] == "test"
    assert splits["Celeb-synthesis/other/id0_id1_0000.mp4"] is None


@needs_shared
def test_deepfakebench_test_videos_are_excluded_from_training(tmp_path):
    actual = count_by_split(
        scan_dataset("celebdfv1", create_deepfakebench_tree(tmp_path, "Celeb-DF-v1")).videos
    )
    assert actual["test"] == (38, 62)
    assert sum(fakes for _, fakes in actual.values()) == 795
    assert set(actual) == {"train", "val", "test"}


@needs_shared
def test_splits_dir_accepts_deepfakebench_lists(tmp_path):
    root = create_deepfakebench_tree(tmp_path, "Celeb-DF-v1") / "Celeb-DF-v1"
    default_counts = count_by_split(scan_dataset("celebdfv1", root).videos)
    lists = (tmp_path / "dataset_json").rename(tmp_path / "lists")
    assert "dataset_json/" in " ".join(scan_dataset("celebdfv1", root).notes)
    assert (
        count_by_split(scan_dataset("celebdfv1", root, splits_dir=lists).videos) == default_counts
        and "test" in default_counts
    )


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CELEB_LIST.replace("\n", "\r\n"),
        CELEB_LIST.replace("/", "\\"),
        "\n \n" + CELEB_LIST.replace("\n", " \n\n").replace("1 C", "1\t./C"),
        CELEB_LIST.replace("/", "/videos/").rstrip(),
        CELEB_LIST.upper(),
        CELEB_LIST.replace(" ", ","),
        CELEB_LIST.replace(" C", " /data/Celeb-DF-v2/C"),
    ],
)
def test_list_formats_give_the_same_records(text, celebdf_root, tmp_path):
    assert scan_fields(create_small_celebdf(tmp_path / "saved", test_list=text)) == scan_fields(celebdf_root)


@pytest.mark.parametrize(
    "line", ["2 Celeb-real/id1_0000.mp4", "0 Celeb-real/id1_0000.mp4", "1 Other/a.mp4", "1"]
)
def test_invalid_line_is_rejected_with_its_line_number(line, tmp_path):
    assert "line 3" in get_scan_error(
        "celebdf", "--root", create_small_celebdf(tmp_path, test_list=CELEB_LIST + line)
    )


def test_empty_list_is_rejected(tmp_path):
    assert "found none" in get_scan_error("celebdf", "--root", create_small_celebdf(tmp_path, test_list="\n"))


def test_numbered_copy_shares_the_split_of_its_original(celebdf_root):
    scan = scan_dataset("celebdf", touch_files(celebdf_root, ["Celeb-real/id0_0000 (1).mp4"]))
    assert scan.videos[0].splits == scan.videos[1].splits
    assert scan.unlisted == ["Celeb-real/id0_0000 (1).mp4"]


@pytest.mark.parametrize("name", ["Celeb-real/Copy of id0_0000.mp4", "Celeb-synthesis/id0_id1_0000_copy.mp4"])
def test_renamed_test_video_has_no_split(celebdf_root, name):
    before = scan_fields(celebdf_root)
    scan = scan_dataset("celebdf", touch_files(celebdf_root, [name]))
    assert scan.unlisted == [name]
    assert [set(video.splits.values()) for video in scan.videos if video.id == name] == [{None}]
    assert [fields for fields in scan_fields(celebdf_root) if "copy" not in fields[0].lower()] == before


def test_list_name_is_case_insensitive(celebdf_root):
    before = scan_fields(celebdf_root)
    (celebdf_root / "List_of_testing_videos.txt").rename(celebdf_root / "list_of_testing_videos.TXT")
    assert scan_fields(celebdf_root) == before


def test_partial_set_of_lists_is_rejected(tmp_path):
    root = create_small_ffpp(tmp_path / "ffpp")
    (root / "splits/val.json").unlink()
    assert "but not val.json" in get_scan_error("ffpp", "--root", root)


def test_list_directory_is_case_insensitive(tmp_path):
    root = create_small_ffpp(tmp_path / "ffpp")
    before = scan_fields(root, "ffpp")
    (root / "splits").rename(root / "Splits")
    assert scan_fields(root, "ffpp") == before
