"""Reading CSV files of videos."""

import pytest

from ffkit.core.errors import InputError
from ffkit.datasets import count_leakage, read_cells, scan_dataset
from tests.datasets.trees import touch_files, write_text

TABLE = "path,label,split,group\nclips/café.mp4,real,train,a\nclips/b c.mp4,fake,val,b\nd.avi,fake,test,a\n"


def scan_table(root, text, names=("clips/café.mp4", "clips/b c.mp4", "d.avi")):
    write_text(touch_files(root, names) / "videos.csv", text)
    return scan_dataset("folder", root)


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n").replace(",", ";").replace("/", "\\"),
        "My videos\n\n" + TABLE.replace(",", "\t").replace("\n", "\n\t\t\t\n"),
        TABLE.replace(",", " , ")
        .replace("fake", "FAKE")
        .replace("label", "Label")
        .replace("val", "Validation"),
        TABLE.replace("real", "0").replace("fake", "1").replace("é", "e\u0301").replace("d.avi", '"./d.AVI"'),
        TABLE.replace("clips/b c", "Clips/B C").replace("test,a", "test,A"),
    ],
)
def test_table_dialects_give_the_same_records(text, tmp_path):
    videos = scan_table(tmp_path, text).videos
    assert [(v.id, v.label, v.splits["official"]) for v in videos] == [
        ("clips/b c.mp4", 1, "val"),
        ("clips/café.mp4", 0, "train"),
        ("d.avi", 1, "test"),
    ]
    assert count_leakage(videos, "official").fakes_with_target_in_training == 1
    assert count_leakage(videos, "grouped").videos_sharing_target == 0


def test_method_has_one_spelling_and_one_class(tmp_path):
    text = "path,label,method\nclips/b c.mp4,fake,Swap\nd.avi,fake,swap\n"
    assert [video.method for video in scan_table(tmp_path, text).videos] == ["swap", "swap"]
    with pytest.raises(InputError, match=r"line 3.*the method is real"):
        scan_table(tmp_path, text.replace("swap", "Real"))


def test_ignored_column_is_reported(tmp_path):
    assert not scan_table(tmp_path, TABLE).notes
    assert "videos.csv: source_url." in scan_table(tmp_path, TABLE.replace("group", "Source_URL")).notes[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("e.mp4,maybe,test", "'maybe' is neither real nor fake"),
        ("e.mp4,,test", "neither real nor fake"),
        ("e.mp4,real,holdout", "unknown split"),
        ("e.mp4,real,", "split column is empty"),
        ("d.avi,fake,train,a", "described differently"),
        ("../e.mp4,real,test", "a path inside"),
        ("real/e.mp4,1,test", "1 means fake"),
        ("e,f.mp4,real,test,a", "more cells"),
    ],
)
def test_invalid_row_is_rejected_with_its_line_number(row, message, tmp_path):
    with pytest.raises(InputError, match=f"line 5.*{message}"):
        scan_table(tmp_path, TABLE + row)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "utf-8-sig"])
def test_excel_encodings_and_padded_quotes_are_accepted(tmp_path, encoding):
    expected = scan_table(tmp_path, TABLE).videos
    text = TABLE.replace("clips/café.mp4,", '"clips/café.mp4" , ').replace(",b\n", ',"b" \r\n')
    (tmp_path / "videos.csv").write_bytes(text.encode(encoding))
    assert scan_dataset("folder", tmp_path).videos == expected


def test_size_limit_applies_only_to_dataset_lists(tmp_path, monkeypatch):
    monkeypatch.setattr("ffkit.datasets.textfiles.MAX_LIST_BYTES", 10)
    with pytest.raises(InputError, match="the limit for a list"):
        scan_table(tmp_path, TABLE)
    assert [cells["label"] for _, cells in read_cells(tmp_path / "videos.csv", "")] == [
        "real",
        "fake",
        "fake",
    ]


@pytest.mark.parametrize("column", ["set", "Subset", "partition", "Train/Test", "usage"])
def test_split_column_is_recognised_by_its_values(tmp_path, column):
    videos = scan_table(tmp_path, TABLE.replace("split", column)).videos
    assert [video.splits["official"] for video in videos] == ["val", "train", "test"]


@pytest.mark.parametrize(
    ("columns", "first", "second", "message"),
    [
        ("set", "train", "holdout", "'holdout' in the column set"),
        ("usage", "Training set", "Public test", "in the column usage"),
        ("is_test", "0", "1", "in the column is_test"),
        ("fold", "1", "2", "in the column fold"),
        ("set", "test", "", "the set column is empty"),
        ("set,phase", "train,test", "test,test", "columns phase and set"),
    ],
)
def test_unreadable_split_column_is_named_in_the_error(tmp_path, columns, first, second, message):
    with pytest.raises(InputError, match=message):
        scan_table(tmp_path, f"path,label,{columns}\nd.avi,real,{first}\nclips/b c.mp4,fake,{second}")


def test_other_columns_are_not_read_as_the_split(tmp_path):
    scan = scan_table(tmp_path, "path,label,subset,mask,id\nd.avi,fake,FaceSwap,test/d.png,test_0001")
    assert "id, mask, subset" in scan.notes[0]
    assert scan.videos[0].drawn_among == ("train", "val", "test")


@pytest.mark.parametrize(
    ("real", "fake"),
    [
        ("Celeb-real/a.mp4", "Celeb-synthesis/b.mp4"),
        ("original_sequences/youtube/a.mp4", "manipulated_sequences/FaceSwap/b.mp4"),
        ("deepfakes/YouTube-real/a.mp4", "deepfakes/swaps/b.mp4"),
        ("a.mp4", "b_fake.mp4"),
    ],
)
def test_inverted_numeric_labels_are_rejected(tmp_path, real, fake):
    videos = scan_table(tmp_path, f"label,path\n0,{real}\n1,{fake}", [real, fake]).videos
    assert {video.id: video.label for video in videos} == {real: 0, fake: 1}
    with pytest.raises(InputError, match="label column"):
        scan_table(tmp_path, f"label,path\n1,{real}\n0,{fake}", [real, fake])


def test_class_word_in_a_common_directory_is_not_a_label(tmp_path):
    names = ["real_world/a.mp4", "real_world/b.mp4"]
    videos = scan_table(tmp_path, f"path,label\n{names[0]},0\n{names[1]},1", names).videos
    assert [video.label for video in videos] == [0, 1]
