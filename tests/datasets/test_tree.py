"""Locating and traversing a dataset's directory tree."""

import os

import pytest

from ffkit.core.errors import InputError
from ffkit.datasets import scan_dataset
from tests.datasets.trees import CELEB_NAMES, create_small_celebdf, get_scan_error, scan_fields, touch_files


@pytest.mark.parametrize("spelling", ["Celeb-DF", "Celeb-DF-v2", "celeb_df", "CELEBDF"])
def test_aliases_use_the_default_root(spelling, tmp_path):
    create_small_celebdf(tmp_path / "data/celebdf")
    assert scan_dataset(spelling).name == "celebdf"


@pytest.mark.parametrize(
    "names",
    [
        [name.replace(".mp4", ".MP4") for name in CELEB_NAMES],
        [name.replace("/", "/videos/") for name in CELEB_NAMES],
        [name.lower() for name in CELEB_NAMES],
        [
            *CELEB_NAMES,
            "Celeb-real/._id0_0000.mp4",
            "Celeb-real/.DS_Store",
            "__MACOSX/Celeb-real/id5_0001.mp4",
        ],
    ],
    ids=["suffix", "videos-level", "lower-case", "macos"],
)
def test_tree_variants_give_the_same_records(names, celebdf_root, tmp_path):
    variant_root = create_small_celebdf(tmp_path / "Données 2024/Celeb DF", names).parent
    assert sorted(scan_fields(variant_root)) == sorted(scan_fields(celebdf_root))


def test_symlinks_are_followed_without_loops(celebdf_root, tmp_path):
    root = create_small_celebdf(tmp_path / "linked", CELEB_NAMES[:1] + CELEB_NAMES[2:3])
    (root / CELEB_NAMES[1]).symlink_to(celebdf_root / CELEB_NAMES[1])
    (root / "Celeb-synthesis").symlink_to(celebdf_root / "Celeb-synthesis")
    for name, target in {"up": root, "here": ".", "self": "self", "top": tmp_path}.items():
        (root / "Celeb-real" / name).symlink_to(target)
    assert scan_fields(root) == scan_fields(celebdf_root)


@pytest.mark.parametrize(
    "dataset", ["ffpp", "celebdf", "deeperforensics", "biodeepav", "dfd", "dfdc", "folder"]
)
def test_invalid_root_error_has_expected_and_actual_contents(dataset, tmp_path):
    assert f"data/{dataset}, found no such directory" in get_scan_error(dataset)
    message = get_scan_error(
        dataset, "--root", touch_files(tmp_path / "wrong", ["notes.txt", "photos/a.psd"])
    )
    assert "Expected" in message
    assert "notes.txt, photos/" in message


def test_exceeded_limits_are_errors(celebdf_root, tmp_path):
    with pytest.raises(InputError, match="32 directories deep"):
        scan_dataset("folder", touch_files(tmp_path / "deep", ["d/" * 40 + "a.mp4"]))
    with pytest.raises(InputError, match="not UTF-8"):
        scan_dataset("folder", touch_files(tmp_path / "latin", [os.fsdecode(b"caf\xe9.mp4")]))
    os.truncate(celebdf_root / "List_of_testing_videos.txt", 2**31)
    with pytest.raises(InputError, match="256 MiB"):
        scan_dataset("celebdf", celebdf_root)
