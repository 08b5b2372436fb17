"""The group column of a table."""

import pytest

from ffkit.core.errors import InputError
from ffkit.datasets import scan_dataset
from tests.datasets.trees import get_groups, touch_files, write_text


def scan_rows(root, rows):
    write_text(root / "videos.csv", "\n".join(["path,label,group", *rows]))
    return scan_dataset("folder", touch_files(root, [row.partition(",")[0] for row in rows]))


def test_merged_cells_form_one_group(tmp_path):
    expected = [[f"{letter}{n}.mp4" for letter in "ab"] for n in range(10)]
    rows = "".join(f"{real},real,person {real}\n{fake},fake,\n" for real, fake in expected)
    write_text(
        touch_files(tmp_path, [name for pair in expected for name in pair]) / "videos.csv",
        "path,label,group\n" + rows,
    )
    scan = scan_dataset("folder", tmp_path)
    assert get_groups(scan) == expected
    assert "merged cells" in scan.notes[0]


def test_rows_without_a_group_are_reported(tmp_path):
    write_text(
        touch_files(tmp_path, ["a.mp4", "b.mp4", "c.mp4"]) / "videos.csv",
        "path,label,group\na.mp4,real,x\nb.mp4,fake,x\nc.mp4,real,",
    )
    scan = scan_dataset("folder", tmp_path)
    assert get_groups(scan) == [["a.mp4", "b.mp4"], ["c.mp4"]]
    assert "line 4" in scan.notes[0]


@pytest.mark.parametrize("order", ["real_first", "fake_first", "sorted"])
@pytest.mark.parametrize("real_group", ["", "person{}"])
@pytest.mark.parametrize(
    "reference", ["real/{}.mp4", "{}.mp4", "Real\\{}.MP4", "/data/real/{}.mp4", "real/{}"]
)
def test_group_that_names_a_listed_file_joins_it(tmp_path, reference, real_group, order):
    # Each fake shows the next scene, so file names alone give the wrong pairs.
    pairs = [
        (f"real/{n}.mp4,real,{real_group.format(n)}", f"fake/{(n - 1) % 8}.mp4,fake,{reference.format(n)}")
        for n in range(8)
    ]
    rows = [row for pair in pairs for row in (pair if order == "real_first" else pair[::-1])]
    scan = scan_rows(tmp_path, sorted(rows) if order == "sorted" else rows)
    assert get_groups(scan) == [[f"fake/{n}.mp4", f"real/{(n + 1) % 8}.mp4"] for n in range(8)]
    assert scan.notes == []


def test_bare_name_joins_only_a_file_without_a_group(tmp_path):
    scan = scan_rows(tmp_path, ["1.mp4,real,x", "2.mp4,real,", "a.mp4,fake,1", "b.mp4,fake,2", "c.mp4,real,"])
    assert get_groups(scan) == [["1.mp4"], ["2.mp4", "b.mp4"], ["a.mp4"], ["c.mp4"]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.mp4,real, b.mp4,fake,x c.mp4,real, d.mp4,fake,y", "line 2.*empty group column"),
        ("b.mp4,fake,x a.mp4,real, d.mp4,fake,y c.mp4,real,", "line 3.*empty group column"),
        ("a.mp4,real, b.mp4,fake,x d.mp4,fake,x", "line 2.*empty group column"),
        ("a.mp4,real,x c.mp4,real,y b.mp4,fake, d.mp4,fake,", "line 4.*empty group column"),
        ("x/a.mp4,real, y/a.mp4,real, b.mp4,fake,a.mp4", "line 4.*matches x/a.mp4 and y/a.mp4"),
    ],
)
def test_ambiguous_groups_are_rejected(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        scan_rows(tmp_path, rows.split())
