"""LAV-DF, AV-Deepfake1M and Deepfake-Eval-2024."""

import json

from ffkit.datasets import find_datasets, scan_dataset
from tests.datasets.trees import get_scan_error, touch_files, write_text


def get_fields(scan):
    return {v.id: (v.label, v.splits["official"], v.segments, v.original) for v in scan.videos}


def test_lavdf_labels_the_picture_and_keeps_visual_segments(tmp_path):
    def create_record(number, modify_video, periods, frames=50):
        original = "dev/0.mp4" if number else None
        keys = ("file", "split", "modify_video", "fake_periods", "original", "video_frames")
        return dict(
            zip(keys, (f"dev/{number}.mp4", "dev", modify_video, periods, original, frames), strict=True)
        )

    records = [
        create_record(0, False, []),
        create_record(1, True, [[3, 4], [1, 1.5]]),
        create_record(2, False, [[1, 2]]),
        create_record(3, True, [[1, 2]], frames=55),
        create_record(4, True, []),
        create_record(5, True, [[1, 2]]),
    ]
    root = touch_files(tmp_path / "download", [f"dev/{number}.mp4" for number in (0, 1, 2, 3, 4, 9)])
    write_text(root / "metadata.min.json", json.dumps(records))
    scan = scan_dataset("LAV-DF", tmp_path)
    assert get_fields(scan) == {
        "dev/0.mp4": (0, "val", (), None),
        "dev/1.mp4": (1, "val", ((1, 1.5), (3, 4)), "dev/0.mp4"),
        "dev/2.mp4": (0, "val", (), None),
        "dev/3.mp4": (1, "val", ((1, 2),), None),
        "dev/4.mp4": (None, None, (), None),
    }
    assert (scan.missing, scan.unlisted, len({v.target for v in scan.videos})) == (
        ["dev/5"],
        ["dev/9.mp4"],
        1,
    )
    (root / "metadata.min.json").rename(root / "metadata.json")
    assert [dataset.name for dataset in find_datasets(tmp_path) if dataset.root] == ["lavdf"]
    write_text(root / "metadata.json", '[{"file": "dev/0.mp4"}]')
    assert "missing required field 'split'" in get_scan_error("lavdf", "--root", root)


def test_avdeepfake1m_pairs_fakes_with_the_unaltered_real(tmp_path):
    types = {
        "real": "real",
        "real_video_fake_audio": "audio_modified",
        "fake_video_real_audio": "visual_modified",
    }
    records = [
        {
            "file": f"id1/source/{clip}/{stem}.mp4",
            "original": "VoxCeleb2/1.mp4" if stem == "real" else f"id1/source/{clip}/real.mp4",
            "modify_type": modify_type,
            "fake_segments": [] if stem == "real" else [[0, 9]],
            "visual_fake_segments": [[1, 2]] if modify_type == "visual_modified" else [],
        }
        for clip in "12"
        for stem, modify_type in types.items()
    ]
    touch_files(tmp_path, [*(f"val/val/{record['file']}" for record in records), "test/000001.mp4"])
    write_text(tmp_path / "val_metadata.json", json.dumps(records))
    scan, clip = scan_dataset("avdeepfake1m", tmp_path), "val/val/id1/source/2"
    assert list(get_fields(scan).values())[3:] == [
        (1, "val", ((1, 2),), f"{clip}/real.mp4"),
        *[(0, "val", (), None)] * 2,
    ]
    assert ({v.target for v in scan.videos}, scan.unlisted) == (
        {"avdeepfake1m/id1/source"},
        ["test/000001.mp4"],
    )


def test_deepfakeeval_uses_the_video_label(tmp_path):
    rows = ["a.mp4,Real,Fake,Test", "b.mp4,Fake,Real,test", "c.mp4,Unknown,Fake,test"]
    rows += ["d.mp4,Real,Real,train", "d.mp4,Real,Real,test"]
    table = (
        touch_files(tmp_path, [f"video-data/{name}.mp4" for name in "abcd"])
        / "video-metadata-publish-with-links.csv"
    )
    write_text(
        table, "\r\n".join(["\ufeffFilename,Video Ground Truth,Audio Ground Truth,Finetuning Set", *rows])
    )
    scan = scan_dataset("Deepfake-Eval-2024", tmp_path)
    assert [fields[:2] for fields in get_fields(scan).values()] == [
        (0, "test"),
        (1, "test"),
        *[(None, None)] * 2,
    ]
    assert "2 videos have an unknown label, conflicting rows" in scan.notes[0]
    write_text(table, table.read_text().replace("Unknown", "Maybe"))
    assert "line 4: the label 'maybe'" in get_scan_error("deepfakeeval", "--root", tmp_path)
