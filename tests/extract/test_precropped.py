"""Extracting and exporting stills, frame directories and face crops."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from ffkit import FaceDataset, Store
from ffkit.core.records import VideoRecord
from ffkit.experiments.pipeline import DatasetSpec
from ffkit.experiments.sources import StoreCache, find_source
from ffkit.extract import extract_video
from ffkit.extract.masks import MaskReader
from ffkit.extract.self_check import load_portrait
from ffkit.store import Settings
from tests.datasets.trees import SMALL_PAIRS, write_text
from tests.stores import make_synthetic_video, write_store
from tests.support import run_ffkit
from tests.videos import write_face_video

DATASET_OPTIONS = ("--dataset", "folder", "--root", "tree")
PHOTO = cv2.resize(load_portrait(), (256, 300), interpolation=cv2.INTER_AREA)
CROP = cv2.resize(load_portrait()[80:370, 120:410], (96, 96), interpolation=cv2.INTER_AREA)
FAKES = "tree/manipulated_sequences/Deepfakes/c23"


def run_extract(*options, out="store", status=0):
    return run_ffkit("extract", "--out", out, "--workers", 1, *options, status=status)


def save_image(path, pixels):
    """Embed `path` in the pixels, so that all files differ."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = pixels.copy()
    pixels.flat[: len(path)] = list(path.encode())
    Image.fromarray(pixels).save(path)
    return pixels


def read_contents(store, **options):
    faces = FaceDataset(store, masks=True, **options)
    videos = (faces.videos[index] for index in faces.video_of_face)
    keys = ("label", "frame", "track", "image", "mask")
    return [
        (
            video.id,
            video.method,
            video.target,
            video.split,
            *(np.asarray(face[key]).tobytes() for key in keys),
        )
        for video, face in zip(videos, faces, strict=True)
    ]


def test_stills_and_frames_are_cropped_perturbed_and_recropped():
    save_image("tree/real/a.png", PHOTO)
    for frame in (1, 2, 10):
        save_image(f"tree/fake/clip/{frame}.png", np.roll(PHOTO, 3 * frame, axis=1))
    Path("tree/real/bad.jpg").write_bytes(b"\xff\xd8\xff")
    assert "face crops" not in run_extract(*DATASET_OPTIONS, "--size", 64, status=3).stderr
    assert [(v.id, v.status, v.face_count) for v in Store("store").videos] == [
        ("fake/clip", "ok", 3),
        ("real/a.png", "ok", 1),
        ("real/bad.jpg", "failed", 0),
    ]
    still = FaceDataset("store", label="real")[0]
    assert np.abs(cv2.warpAffine(PHOTO, still["affine"], (64, 64)).astype(int) - still["image"]).max() <= 1
    assert np.array_equal(extract_video("tree/real/a.png", Store("store").settings).images[0], still["image"])
    assert len(extract_video("tree/fake/clip").rows) == 3

    shutil.move("tree", "moved")
    options = ("--workers", 1, "--root", "moved")
    run_ffkit("perturb", "store", "--kind", "jpeg,compression", *options, status=3)
    run_extract("--like", "store", "--crop", "sbi", "--dataset", "folder", *options, out="again", status=3)
    assert [len(FaceDataset(name)) for name in ("store-jpeg-3", "store-compression-3", "again")] == [4, 4, 4]


def test_crop_none_imports_every_image_unchanged():
    saved = [save_image(f"tree/fake/7_{frame}.png", CROP) for frame in range(40)]
    save_image("tree/fake/8_0.png", CROP[::2])
    saved.append(save_image("tree/real/wall.png", np.full((96, 96, 3), 90, np.uint8)))
    assert "--crop none" in run_extract(*DATASET_OPTIONS, "--frames", 1, out="cropped").stderr
    run_extract(*DATASET_OPTIONS, "--crop", "none")
    *faces, stretched, wall = FaceDataset("store")
    assert np.array_equal([face["image"] for face in (*faces, wall)], saved)
    assert [face["frame"] for face in faces] == list(range(40))
    assert np.isnan(wall["landmarks"]).all()
    eyes = (np.array([(222, 192), (308, 189)]) - (120, 80)) * 96 / 290
    assert np.abs(faces[0]["landmarks"][:2] - eyes).max() < 4
    assert np.allclose(stretched["affine"], [(1, 0, 0), (0, 2, 0.5)])

    assert "NaN" not in run_ffkit("info", "store", "--json").stdout
    run_ffkit("preview", "store", "--out", "page.html")
    assert "no face detected" in Path("page.html").read_text()
    assert "--on crop" in run_ffkit("perturb", "store", "--kind", "blur", status=2).stderr
    assert "imported crops" in run_extract("--like", "store", "--size", 32, out="again", status=2).stderr

    settings = Store("store").settings
    assert np.array_equal(extract_video("tree/fake/7_0.png", settings).images[0], saved[0])
    save_image("photo.png", PHOTO)
    (row,) = extract_video("photo.png", settings).rows
    assert row["affine"][0, 0] > 96 / 256


@pytest.fixture
def deepfakebench():
    """A real and a fake of FaceForensics++'s test split. Returns the landmarks that all frames have."""
    points = np.random.default_rng(0).integers(1, 96, (81, 2))
    for split, pairs in SMALL_PAIRS.items():
        write_text(Path(f"tree/{split}.json"), json.dumps(pairs))
    for directory, name in (("tree/original_sequences/youtube/c23", "002"), (FAKES, "002_006")):
        Path(f"{directory}/landmarks/{name}").mkdir(parents=True)
        for frame in ("009", "100", "1000"):
            save_image(f"{directory}/frames/{name}/{frame}.png", CROP)
            np.save(f"{directory}/landmarks/{name}/{frame}.npy", points)
    Path(f"{FAKES}/masks/002_006").mkdir(parents=True)
    Image.fromarray(np.pad(np.full((40, 40), 255, np.uint8), 28)).save(f"{FAKES}/masks/002_006/100.png")
    return points


def test_deepfakebench_tree_round_trips_with_masks_and_landmarks(deepfakebench):
    run_extract("--dataset", "ffpp", "--root", "tree")
    faces = FaceDataset("store", "test", masks=True, landmarks=True)
    assert [(face["frame"], face["label"], face["has_mask"]) for face in faces][:4] == [
        *((9, 1, False), (100, 1, True), (1000, 1, False), (9, 0, True))
    ]
    assert np.array_equal(faces[1]["landmarks68"], deepfakebench[:68])
    assert np.allclose(faces[1]["landmarks"][0], deepfakebench[36:42].mean(axis=0))
    extracted = write_store(
        Path("extracted"),
        [make_synthetic_video("a.mp4", size=96)],
        crop="deepfakebench",
        aligned_by_mesh=True,
    )
    assert len(FaceDataset(["store", extracted])) == 10
    assert extract_video(write_face_video(Path("a.mp4"), frames=2), faces.settings).images[0].shape == (
        96,
        96,
        3,
    )

    run_ffkit("export", "store", "--format", "deepfakebench", "--out", "out")
    for path in Path(FAKES).rglob("*.*"):
        read = np.load if path.suffix == ".npy" else Image.open
        assert np.array_equal(read(path), read("out" / path.relative_to("tree")))
    run_extract("--dataset", "ffpp", "--root", "out", out="back")
    assert read_contents("back") == read_contents("store")
    assert np.array_equal(FaceDataset("back", landmarks=True)[0]["landmarks68"], deepfakebench[:68])


def test_store_keeps_faces_of_deleted_images(deepfakebench):
    shutil.move(f"{FAKES}/landmarks", "later")
    run_extract("--dataset", "ffpp", "--root", "tree")
    shutil.move("later", f"{FAKES}/landmarks")
    assert "Videos to do: 1" in run_extract().stderr
    before = read_contents("store")
    shutil.move("tree", "moved")
    for kind in ("masks", "landmarks"):
        shutil.rmtree(f"{FAKES.replace('tree', 'moved')}/{kind}")
    assert "Videos to do" not in run_extract("--root", "moved").stderr
    Path("moved/original_sequences/youtube/c23/frames/002/009.png").unlink()
    assert "only 2 of its 3 images remain" in run_extract().stderr
    assert read_contents("store") == before
    assert np.array_equal(FaceDataset("store", landmarks=True)[0]["landmarks68"], deepfakebench[:68])
    run_extract("--prune")
    assert len(read_contents("store")) == 5


def test_thumbnails_do_not_replace_deleted_videos():
    video = write_face_video(Path("tree/real/a.mp4"), frames=2)
    save_image("tree/real/a.jpg", PHOTO)
    run_extract(*DATASET_OPTIONS, "--size", 32)
    video.unlink()
    assert "only images now" in run_extract(status=2).stderr


@pytest.mark.parametrize("format", ["images", "deepfakebench"])
def test_export_round_trips_pixels_labels_and_splits(format):
    pair = make_synthetic_video("fake/two.mp4", label=1, split="train", people=2, altered=(1,), masks=True)
    crowd = make_synthetic_video("fake/crowd.mp4", label=1, split="test", people=2, masks=True)
    pair.rows["track"] = crowd.rows["track"] = 0, 0, 1, 1
    videos = [
        pair,
        crowd,
        make_synthetic_video("real/a.mp4", split="val"),
        make_synthetic_video("real/a.avi", faces=1),
    ]
    write_store(Path("store"), videos)
    run_ffkit("export", "store", "--format", format, "--out", "tree")
    run_extract(*DATASET_OPTIONS, out="back")
    for split in ("train", "val", "test"):
        assert read_contents("back", split=split) == read_contents("store", split=split)
    assert len(FaceDataset(["store", "back"])) > 0  # their crop settings are compatible
    if format == "images":  # as from a release that wrote no index
        Path("tree/ffkit-videos.json").unlink()
        run_extract(*DATASET_OPTIONS, "--crop", "none", out="plain")
        assert sorted(face[3:8] for face in read_contents("plain")) == sorted(
            face[3:8] for face in read_contents("back")
        )


def test_pipeline_uses_store_imported_from_deepfakebench(deepfakebench):
    Path("lists").mkdir()
    for path in Path("tree").glob("*.json"):
        path.rename("lists" / path.relative_to("tree"))
    run_ffkit(
        "extract", "--dataset", "ffpp", "--root", "tree", "--splits", "lists", "--size", 256, "--workers", 1
    )
    settings, roots = Settings(crop="deepfakebench"), {"ffpp": Path("tree")}
    source = find_source(DatasetSpec(dataset="ffpp"), settings, Path("shards"), roots, StoreCache())
    assert source.store_path == Path("shards/ffpp")
    assert [video.splits["official"] for video in source.scan.videos] == ["test", "test"]


def test_track_suffixes_in_user_files_do_not_set_altered():
    (directory := Path("tree/train/fake/clip")).mkdir(parents=True)
    for name in ("000_track0", "001_track0", "000_track1", "001_track1"):
        Image.fromarray(CROP).save(directory / f"{name}.png")
    run_ffkit("extract", *DATASET_OPTIONS, "--crop", "none", "--out", "store")
    (video,) = Store("store").videos
    assert video.people == 2 and video.is_unfit_for_training


def test_mask_problem_persists_after_later_reads(tmp_path):
    (tmp_path / "masks").mkdir()
    for frame in range(3):
        Image.fromarray(CROP).save(tmp_path / f"masks/{frame}.png")
    (tmp_path / "masks/0.png").write_bytes(b"damaged")
    images = tuple(f"fake/{frame}.png" for frame in range(3))
    reader = MaskReader(VideoRecord(id="fake", root=str(tmp_path), dataset="d", images=images, mask="masks"))
    assert [list(reader.read(frames)) for frames in ([0, 2], [1])] == [[2], [1]]
    assert "damaged" in reader.problem
