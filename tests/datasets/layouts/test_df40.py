"""The layout of DF40."""

import json
from itertools import chain

from ffkit.datasets import scan_dataset
from tests.datasets.trees import (
    SMALL_PAIRS,
    count_by_split,
    create_small_celebdf,
    generate_ffpp_paths,
    to_frame_paths,
    touch_files,
    write_text,
)


def test_reals_and_splits_come_from_the_source_datasets(tmp_path):
    ffpp = touch_files(
        tmp_path / "FaceForensics++", to_frame_paths(generate_ffpp_paths(chain(*SMALL_PAIRS.values())))
    )
    for split, pairs in SMALL_PAIRS.items():
        write_text(ffpp / f"{split}.json", json.dumps(pairs))
    create_small_celebdf(
        tmp_path / "Celeb-DF-v2", to_frame_paths(["Celeb-real/id0_0000.mp4", "Celeb-real/id1_0000.mp4"])
    )
    fakes = [
        "simswap/ff/frames/002_006",
        "simswap/cdf/frames/id0_id1_0000",
        "simswap/cdf/frames/id1_id0_0000",
    ]
    others = ["SiT/cdf/Fake_from_Celeb-real/id0_0000", "fomm/frames/000_003", "fomm/frames/002_006", "x/fake"]
    root = touch_files(tmp_path / "df40", [f"{name}/000.png" for name in fakes + others])
    test_list = {
        "test": {"id0_id1_0000": {"frames": ["far/away/DF40/simswap/cdf/frames/id0_id1_0000/000.png"]}}
    }
    write_text(
        root / "dataset_json/simswap_cdf.json", json.dumps({"simswap_cdf": {"simswap_Fake": test_list}})
    )
    videos = scan_dataset("df40", root).videos
    assert {(v.method, v.target) for v in videos if v.splits["official"] == "test"} == {
        *(("real", target) for target in ("ffpp/002", "ffpp/006", "celebdf/id0_0000")),
        *(("simswap", "ffpp/002"), ("simswap", "celebdf/id0_0000"), ("SiT", "celebdf/id0_0000")),
    }
    assert count_by_split(videos)["train"] == (4, 1)
    assert {v.target[:4] for v in scan_dataset("df40", root, subset="ff").videos} == {"ffpp"}
    assert [v.id for v in scan_dataset("df40", root, subset="unknown").videos] == ["x/fake/000.png"]


def test_whole_face_bins_are_single_items_without_a_target(tmp_path):
    bins = {
        "DF40/pixart/ff/953": ("000_12", "000_40", "183_7"),
        "DF40_train/DiT/002": ("001", "002"),
        "VQGAN/002": ("001",),
    }
    touch_files(tmp_path, [f"{directory}/{name}.png" for directory, names in bins.items() for name in names])
    scan = scan_dataset("df40", tmp_path, subset="ff")
    assert [(v.id, v.method, len(v.images), v.splits["official"] == "test") for v in scan.videos] == [
        ("DF40/pixart/ff/953", "pixart", 3, True),
        ("DF40_train/DiT/002", "DiT", 2, False),
        ("VQGAN/002", "VQGAN", 1, False),
    ]
    assert not any(video.target.startswith("ffpp/") or video.group_known for video in scan.videos)
    assert "The reals of FaceForensics++ are missing" in scan.notes[0]
