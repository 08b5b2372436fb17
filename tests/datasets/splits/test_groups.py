"""Videos of the same footage are assigned to the same group and split."""

import os
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffkit.datasets import scan_dataset
from tests.datasets.trees import get_groups, touch_files, write_text


@pytest.mark.parametrize(
    ("real", "fakes"),
    [
        ("{}.mp4", ["{}.mp4", "{}_fake.mp4", "{}_3.mp4", "simswap/{}-3 (1).AVI", "swap_{}.mp4"]),
        ("{:04}_real.mp4", ["fake{}.mp4", "Fake_{:03}.mp4"]),
        ("id{}_0000.mp4", ["id{}_id3_0000.mp4"]),
        ("{:02}__kitchen_pan.mp4", ["{:02}_03__kitchen_pan__YVGY8LOK.mp4"]),
        ("Clip {}/video.mp4", ["clip {}_b/video.mp4"]),
    ],
)
def test_matching_names_form_one_group(tmp_path, real, fakes):
    expected = [
        sorted([f"real/{real.format(n)}", *(f"fake/{name.format(n)}" for name in fakes)])
        for n in range(4, 34)
    ]
    scan = scan_dataset("folder", touch_files(tmp_path, [name for group in expected for name in group]))
    assert get_groups(scan) == sorted(expected)
    assert sum(video.splits["official"] == "test" for video in scan.videos) == 6 * (1 + len(fakes))
    assert {video.id: video.original for video in scan.videos if video.label} == {
        name: group[-1] for group in expected for name in group[:-1]
    }


@pytest.mark.parametrize("name", ["video_{}.mp4", "{}/video.mp4", "2024-01-01 {}.mp4"])
def test_similar_names_form_separate_groups(tmp_path, name):
    names = [f"{('real', 'fake')[n % 2]}/{name.format(n)}" for n in range(20)]
    scan = scan_dataset("folder", touch_files(tmp_path, names))
    assert len(get_groups(scan)) == 20
    assert not any(video.group_known or video.original for video in scan.videos)


def test_mutual_swaps_share_a_split(tmp_path):
    names = [name for n in range(20) for name in (f"real/{n:03}.mp4", f"fake/{n:03}_{n ^ 1:03}.mp4")]
    split = {
        video.id: video.splits["official"]
        for video in scan_dataset("folder", touch_files(tmp_path, names)).videos
    }
    assert all(split[f"real/{n:03}.mp4"] == split[f"real/{n ^ 1:03}.mp4"] for n in range(20))
    assert set(split.values()) == {"train", "val", "test"}


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=12))
def test_only_identical_files_form_one_group(tmp_path_factory, files):
    root, expected = tmp_path_factory.mktemp("copies"), defaultdict(list)
    for number, (content, is_link) in enumerate(files):
        path = root / f"real/n{number}.mp4"
        if is_link and expected[content]:
            os.link(root / expected[content][0], path)
        else:
            write_text(path, "x" * 5000 + str(content))  # they differ only after their first block
        expected[content].append(f"real/n{number}.mp4")
    assert get_groups(scan_dataset("folder", root)) == sorted(map(sorted, expected.values()))


@pytest.mark.parametrize(
    ("copy", "note"), [("train/fake/b.mp4", "both labels"), ("test/real/b.mp4", "several listed splits")]
)
def test_conflicting_duplicates_are_reported(tmp_path, copy, note):
    for name in ("train/real/a.mp4", copy):
        write_text(tmp_path / name, "x" * 100)
    (actual,) = scan_dataset("folder", tmp_path).notes
    assert all(words in actual for words in (note, copy, "train/real/a.mp4"))


def test_repeated_file_names_are_matched_by_directory(tmp_path):
    names = [f"{kind}/part{part}/{n}.mp4" for kind in ("real", "fake") for part in range(6) for n in range(3)]
    scan = scan_dataset("folder", touch_files(tmp_path, names))
    assert get_groups(scan) == [sorted(name for name in names if f"part{part}" in name) for part in range(6)]
