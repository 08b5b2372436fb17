"""The built-in datasets with a regular layout, as videos and as DeepfakeBench's crops."""

import csv
import json
import shutil
from collections import Counter

import pytest

from ffkit.datasets import count_leakage, scan_dataset
from tests.datasets.trees import (
    LISTS,
    SMALL_PAIRS,
    count_by_split,
    create_celebdfpp,
    create_deepfakebench_tree,
    create_small_ffpp,
    generate_ffpp_paths,
    get_scan_error,
    load_published_pairs,
    scan_fields,
    to_frame_paths,
    touch_files,
    write_text,
)
from tests.support import needs_shared


def test_celebdfpp_test_split_has_only_listed_paths(tmp_path):
    videos = scan_dataset("Celeb-DF++", create_celebdfpp(tmp_path)).videos
    assert [video.id for video in videos if video.splits["official"] == "test"] == [
        "Celeb-real/id0_0000.mp4",
        "Celeb-synthesis/FaceReenact/LIA/id2_id9_0000.mp4",
        "Celeb-synthesis/FaceSwap/SimSwap/id0_id9_0000.mp4",
    ]
    assert {video.method for video in videos} == {"real", "SimSwap", "GHOST", "LIA"}
    assert {video.target for video in videos} == {f"celebdf/id{n}_0000" for n in range(4)}


def test_talking_face_name_identifies_its_target(tmp_path):
    touch_files(
        create_celebdfpp(tmp_path),
        ["Celeb-synthesis/TalkingFace/FLOAT/id2_0000_test_id08701_8NPsTNx-erA.mp4"],
    )
    scan = scan_dataset("celebdfpp", tmp_path, methods=["float"])
    assert (scan.videos[-1].original, scan.unlisted) == ("Celeb-real/id2_0000.mp4", [])


@pytest.mark.parametrize("as_crops", [False, True])
def test_dfdcp_splits_come_from_dataset_json(tmp_path, as_crops):
    sets = {
        "original_videos/11/11_A_001.mp4": "test",
        "original_videos/22/22_B_002.mp4": "train",
        "method_A/11/11_A/33_11_A_001.mp4": "test",
        "method_B/22/22_B/44_22_B_002.mp4": "train",
    }
    write_text(tmp_path / "dataset.json", json.dumps({name: {"set": split} for name, split in sets.items()}))
    flat = [f"{name.partition('/')[0]}/{name.rpartition('/')[2]}" for name in sets]
    scan = scan_dataset("dfdcp", touch_files(tmp_path, to_frame_paths(flat) if as_crops else sets))
    assert {(v.method, v.target) for v in scan.videos if v.splits["official"] == "test"} == {
        ("real", "dfdcp/11_A_001"),
        ("method_A", "dfdcp/11_A_001"),
    }
    assert (len(scan.videos), scan.missing, scan.unlisted) == (4, [], [])


def test_ffiw_val_is_the_test_split_without_the_test_release(tmp_path):
    kinds = ("source", "target", "target_mask")
    names = [
        f"{kind}/{part}/{part}_{n:08d}.mp4" for kind in kinds for part in ("train", "val") for n in range(3)
    ]
    videos = scan_dataset("ffiw", touch_files(tmp_path / "FFIW10K-v1-release", names).parent).videos
    assert count_by_split(videos)["test"] == (3, 3)
    assert (videos[-1].mask, videos[-1].label) == ("target_mask/val/val_00000002.mp4", 1)
    assert [video.is_val_used_as_test for video in videos] == ([False] * 3 + [True] * 3) * 2
    assert "val split serves as test" in scan_dataset("ffiw", tmp_path).notes[0]


@pytest.mark.parametrize("root", ["", "FFIW10K-v1-release"])
@pytest.mark.parametrize(
    "template",
    [
        "FFIW10K-v1-release-test/{}/test",
        "FFIW10K-v1-release-test/FFIW10K-v1-release-test/{}",
        "FFIW10K-v1-release/{}/test",
    ],
)
def test_ffiw_test_release_is_found(tmp_path, template, root):
    for kind in ("source", "target"):
        touch_files(tmp_path, [f"FFIW10K-v1-release/{kind}/{part}/{part}_0.mp4" for part in ("train", "val")])
        touch_files(tmp_path, [f"{template.format(kind)}/test_0.mp4"])
    scan = scan_dataset("ffiw", tmp_path / root)
    assert (count_by_split(scan.videos), scan.notes) == (dict.fromkeys(("train", "val", "test"), (1, 1)), [])
    assert all(v.path.is_file() and v.path.stem == f"{v.splits['official']}_0" for v in scan.videos)


def test_flat_ffpp_equals_the_published_layout(tmp_path):
    published = create_small_ffpp(tmp_path / "published")
    flat = shutil.copytree(published / "splits", tmp_path / "kaggle/FaceForensics++_C23/splits").parent
    for path in published.rglob("*.mp4"):
        touch_files(flat, [f"{path.parts[-4].replace('youtube', 'original')}/{path.name}"])
    touch_files(flat, ["Deepfakes/c40/000_003.mp4"])
    assert sorted(scan_fields(flat.parent, "ffpp"), key=str) == sorted(
        scan_fields(published, "ffpp"), key=str
    )
    assert scan_dataset("ffpp", flat).skipped[0] == "Deepfakes/c40/000_003.mp4"
    assert "Pass --compression c23" in get_scan_error("ffpp", "--root", flat, "--compression", "c40")


def test_flat_dfd_is_grouped_by_target(tmp_path):
    fakes = "DFD_manipulated_sequences/DFD_manipulated_sequences"
    touch_files(tmp_path, ["DFD_original sequences/01__hall.mp4", f"{fakes}/01_09__hall__AB.mp4"])
    assert [(v.label, v.target, v.splits["official"]) for v in scan_dataset("dfd", tmp_path).videos] == [
        (1, "dfd/01__hall", "test"),
        (0, "dfd/01__hall", "test"),
    ]


def test_fakeavceleb_methods_come_from_the_published_header(tmp_path):
    directory = "FakeVideo-RealAudio/Asian (East)/men/id1"
    touch_files(tmp_path, [f"{directory}/1.mp4", f"{directory}/2.mp4"])
    assert "meta_data.csv is not in" in scan_dataset("fakeavceleb", tmp_path).notes[0]
    row = f"id1,fsgan,FakeVideo-RealAudio,1.mp4,FakeAVCeleb/{directory}"
    write_text(tmp_path / "meta_data.csv", f"source,method,type,path,\n{row}")
    scan = scan_dataset("fakeavceleb", tmp_path)
    assert [video.method for video in scan.videos] == ["fsgan", "FakeVideo-RealAudio"]
    assert scan.unlisted == [f"{directory}/2.mp4"]


def test_videos_take_precedence_over_frames(tmp_path):
    touch_files(create_small_ffpp(tmp_path), to_frame_paths(generate_ffpp_paths(SMALL_PAIRS["test"])))
    assert {video.id[-4:] for video in scan_dataset("ffpp", tmp_path).videos} == {".mp4"}


@needs_shared
def test_deepfakebench_ffpp_has_official_splits_masks_and_landmarks(tmp_path):
    pairs = [pair for split in load_published_pairs().values() for pair in split]
    frames = to_frame_paths(generate_ffpp_paths(pairs, methods=["Deepfakes"]))
    touch_files(
        tmp_path,
        [
            *frames,
            frames[1].replace("frames", "masks"),
            frames[1].replace("frames", "landmarks")[:-3] + "npy",
        ],
    )
    shutil.copytree(LISTS / "ffpp/splits", tmp_path, dirs_exist_ok=True)
    videos = scan_dataset("ffpp", tmp_path).videos
    assert count_by_split(videos) == {"train": (720, 720), "val": (140, 140), "test": (140, 140)}
    (masked,) = [video for video in videos if video.mask]
    assert (masked.images, masked.precropped) == ((frames[1],), "deepfakebench")
    assert masked.landmarks == masked.id.replace("frames", "landmarks")


@needs_shared
def test_uadfv_is_all_test(tmp_path):
    scan = scan_dataset("uadfv", create_deepfakebench_tree(tmp_path, "UADFV"))
    assert (count_by_split(scan.videos), scan.notes) == ({"test": (49, 49)}, [])


@needs_shared
def test_wilddeepfake_groups_sequences_by_video(tmp_path):
    videos = scan_dataset("wilddeepfake", create_deepfakebench_tree(tmp_path, "WDF")).videos
    assert count_by_split(videos) == {
        "test": (362, 409)
    }  # the list samples frames, and misses some sequences
    assert Counter(label for label, _ in {(video.label, video.target) for video in videos}) == {0: 42, 1: 115}
    assert {video.precropped for video in videos} == {"none"}


@needs_shared
def test_fakeavceleb_splits_by_person(tmp_path):
    with (LISTS / "fakeavceleb/meta_data.csv").open() as file:
        names = {f"{row['path']}/{row['filename']}" for row in csv.DictReader(file)}
    shutil.copy(LISTS / "fakeavceleb/meta_data.csv", touch_files(tmp_path, names) / "FakeAVCeleb_v1.2")
    scan = scan_dataset("fakeavceleb", tmp_path)
    assert Counter(video.method for video in scan.videos if video.label) == {
        "wav2lip": 9580,
        "fsgan": 3964,
        "fsgan-wav2lip": 3553,
        "faceswap-wav2lip": 2717,
        "faceswap": 730,
    }
    assert (Counter(video.label for video in scan.videos), scan.notes) == ({0: 1000, 1: 20544}, [])
    assert len({(video.target, video.splits["official"]) for video in scan.videos}) == 500
    assert count_leakage(scan.videos).videos_sharing_target == 0


def test_records_have_label_target_source_and_split(celebdf_root):
    real, _, fake, _, _ = scan_dataset("celebdf", celebdf_root).videos
    assert (real.id, real.label, real.method) == ("Celeb-real/id0_0000.mp4", 0, "real")
    assert (fake.label, fake.source, fake.splits["official"]) == (1, "celebdf/id1", "test")
    assert real.target == fake.target == "celebdf/id0_0000"


def test_ffpp_compressions_and_masks(tmp_path):
    mask = "manipulated_sequences/Deepfakes/masks/videos/000_003.mp4"
    root = touch_files(create_small_ffpp(tmp_path / "ffpp", "c0"), [mask])
    assert "Pass --compression raw" in get_scan_error("ffpp", "--root", root)
    scan = scan_dataset("ffpp", root, compression="raw")
    assert {scan.variant} == {video.compression for video in scan.videos} == {"raw"}
    assert {v.id: v.mask for v in scan.videos if v.mask} == {mask.replace("masks", "c0"): mask}
    assert scan_dataset("ffpp", create_small_ffpp(root), compression="c23").variant == ""


def test_dfd_and_biodeepav_are_all_test(tmp_path):
    names = [
        "manipulated_sequences/DeepFakeDetection/c23/videos/01_02__exit_phone_room__YVGY8LOK.mp4",
        "original_sequences/actors/c23/videos/01__exit_phone_room.mp4",
    ]
    touch_files(tmp_path / "data/ffpp", names)
    touch_files(tmp_path / "data/biodeepav/BioDeepAV", ["fake/videos/a.mp4", "real/x/y/a.mp4"])
    dfd, bio = scan_dataset("dfd").videos, scan_dataset("biodeepav").videos
    assert [(v.label, v.splits["official"]) for v in dfd + bio] == [(1, "test"), (0, "test")] * 2
    assert dfd[0].target == dfd[1].target == "dfd/01__exit_phone_room"
    assert bio[0].target == bio[1].target


def test_biodeepav_clips_are_grouped_by_source_video(tmp_path):
    names = [
        f"real/videos/-7T_{video}_{clip:04}_S{clip}0_E{clip}9_L115_T107_R675_B667.mp4"
        for video in range(20)
        for clip in range(3)
    ]
    videos = scan_dataset("biodeepav", touch_files(tmp_path, [*names, "fake/videos/a.mp4"])).videos
    splits = {(video.target, video.splits["grouped"]) for video in videos if video.label == 0}
    assert sorted(target for target, _ in splits) == sorted(f"biodeepav/-7T_{video}" for video in range(20))
