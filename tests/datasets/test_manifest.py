"""Datasets that are defined by a user's manifest."""

import pytest

from ffkit.core.errors import InputError
from ffkit.datasets import count_leakage, scan_dataset
from tests.datasets.trees import touch_files, write_text

MANIFEST = """
[[videos]]
folder = "originals"
label = "real"

[[videos]]
folder = "swaps/{method}"
label = "fake"
methods = ["one", "two"]
pattern = '(?P<target>\\w+)-(?P<source>\\w+)'

[official]
lists = { test = "test.txt" }
rest = "train"
"""


def scan_manifest(root, text=MANIFEST, fakes=("one/a-b", "two/c-d")):
    touch_files(
        root, [f"originals/{name}.mp4" for name in "abcdefgh"] + [f"swaps/{name}.mp4" for name in fakes]
    )
    write_text(root / "test.txt", "a.mp4\nswaps/one/a-b.mp4\n")
    return scan_dataset(str(write_text(root / "mine.toml", text)), root)


def scan_with_list(root, text):
    touch_files(root, ["originals/day 1/Ann.mp4", "originals/day 1/bob.mp4", "swaps/one/Ann-bob.mp4"])
    write_text(root / "test.txt", text)
    return scan_dataset(write_text(root / "mine.toml", MANIFEST), root)


def test_manifest_defines_a_dataset(tmp_path):
    scan = scan_manifest(tmp_path)
    assert scan.name == "mine"
    assert [(v.id, v.method, v.target, v.source) for v in scan.videos if v.splits["official"] == "test"] == [
        ("originals/a.mp4", "real", "mine/a", ""),
        ("swaps/one/a-b.mp4", "one", "mine/a", "mine/b"),
    ]
    assert not scan.missing


@pytest.mark.parametrize(
    "line",
    [
        *("originals/day 1/Ann.mp4", "Ann.mp4", "day 1/Ann", "Originals/Day 1/ann.MP4"),
        *("/data/mine/originals/day 1/Ann.mp4", '"D:\\mine\\originals\\day 1\\Ann.mp4"'),
    ],
)
def test_path_spellings_resolve_to_the_test_video(line, tmp_path):
    scan = scan_with_list(tmp_path, f"{line}\noriginals/day 2/bob.mp4")
    assert [v.id for v in scan.videos if v.splits["official"] == "test"] == ["originals/day 1/Ann.mp4"]
    assert scan.missing == ["originals/day 2/bob"]


@pytest.mark.parametrize("line", ["Ann.mp4 0", "originals/day 1/Ann.mp4,real", '"Ann.mp4";0'])
def test_list_line_with_extra_fields_is_rejected(line, tmp_path):
    with pytest.raises(InputError, match=r"line 1.*nothing after it"):
        scan_with_list(tmp_path, line)


def test_list_applies_to_every_compression(tmp_path):
    text = "compressions = { c23 = [], c40 = [] }\n" + MANIFEST.replace(
        'originals"', 'originals/{compression}"'
    )
    write_text(touch_files(tmp_path, ["originals/c40/a.mp4"]) / "test.txt", "originals/c23/a.mp4")
    (video,) = scan_dataset(write_text(tmp_path / "mine.toml", text), tmp_path, compression="c40").videos
    assert video.splits["official"] == "test"


def test_real_in_a_subdirectory_shares_the_target_of_its_fakes(tmp_path):
    ann, bob, fake = scan_with_list(tmp_path, "Ann-bob.mp4").videos
    assert (fake.target, fake.source) == (ann.target, bob.target) == ("mine/Ann", "mine/bob")


def test_connected_sources_fall_back_to_grouping_by_target(tmp_path):
    ring = [f"one/{target}-{source}" for target, source in zip("abcdefgh", "bcdefgha", strict=True)]
    videos = scan_manifest(tmp_path, "complete = true\n" + MANIFEST, ring).videos
    leakage = count_leakage(videos, "grouped")
    assert (leakage.test_videos, leakage.videos_sharing_target > 0) == (4, True)
    assert leakage.fakes_with_target_in_training == 0


@pytest.mark.parametrize(
    ("valid", "invalid", "message"),
    [
        ("methods", "methds", "unknown field `methds`"),
        ('"real"', '"genuine"', "genuine"),
        ("(?P<target>", "((?P<target>", "not a regular expression"),
        ("{method}", "{metod}", "metod"),
        ('"originals"', '"../originals"', "folder"),
        ('"originals"', '"swaps"', "two of the manifest's directories"),
        ("[official]", "[official", "line 12"),
    ],
)
def test_invalid_manifest_is_rejected(valid, invalid, message, tmp_path):
    with pytest.raises(InputError, match=message):
        scan_manifest(tmp_path, MANIFEST.replace(valid, invalid))


@pytest.mark.parametrize("separator", [",", " "])
def test_list_line_with_an_undeclared_label_is_rejected(separator, tmp_path):
    with pytest.raises(InputError, match=r"line 1.*starts with a label"):
        scan_with_list(tmp_path, f"1{separator}originals/day 1/Ann.mp4")
