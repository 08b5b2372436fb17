"""Dense landmarks and timestamps: at extraction, added later, and in copies and exports."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from ffkit import FaceDataset, Store
from ffkit.core.errors import DamagedStoreError, InputError
from ffkit.datasets import scan_dataset
from tests.faults import flip_byte
from tests.support import CLIPS, SHARED, needs_shared, run_ffkit
from tests.videos import write_face_video

EXTRACT = ("extract", "--dataset", "folder", "--root", "tree", "--frames", 3, "--workers", 1)


@pytest.fixture
def tree():
    return write_face_video(Path("tree/test/real/a.mp4")), write_face_video(
        Path("tree/test/fake/b.mp4"), start=9
    )


def read_meshes(store):
    return np.array([face["mesh"] for face in FaceDataset(store, landmarks=True)])


def get_shard_mtimes(store):
    return {path.name: path.stat().st_mtime_ns for path in Path(store).glob("*.h5")}


def test_faces_have_their_frame_timestamps(tree):
    run_ffkit(*EXTRACT, "--out", "store")
    run_ffkit("perturb", "store", "--kind", "blur", "--out", "blurred")
    for store in ("store", "blurred"):
        assert [face["timestamp"] for face in FaceDataset(store, timestamps=True)] == pytest.approx(
            [0, 0.2, 0.44] * 2
        )


@needs_shared
def test_landmarks_added_later_need_no_video_and_equal_extracted_ones(tree):
    run_ffkit(*EXTRACT, "--out", "direct", "--landmarks")
    run_ffkit(*EXTRACT, "--out", "later")
    blur = ("perturb", "later", "--kind", "blur", "--on", "crop", "--out", "blurred")
    run_ffkit(*blur)
    before = get_shard_mtimes("later"), Store("later").fingerprint
    with pytest.raises(InputError, match="lacks dense landmarks"):
        FaceDataset("later", landmarks=True)
    shutil.move("tree", "away")
    run_ffkit("extract", "--out", "later", "--landmarks")
    assert get_shard_mtimes("later").items() >= before[0].items()
    assert Store("later").fingerprint == before[1]
    run_ffkit(*blur)
    assert np.array_equal(read_meshes("later"), read_meshes("direct"))
    assert np.array_equal(read_meshes("blurred"), read_meshes("direct"))

    face = FaceDataset("later", landmarks=True)[0]
    points = face["landmarks68"]
    five_points = [points[36:42].mean(0), points[42:48].mean(0), points[30], points[48], points[54]]
    assert np.abs(five_points - face["landmarks"]).max() < 10

    shutil.move("away", "tree")
    write_face_video(Path("tree/test/real/new.mp4"), start=20)
    tree[0].unlink()
    run_ffkit(*EXTRACT, "--out", "later", "--prune")
    assert read_meshes("later").shape == (6, 468, 2)
    assert np.array_equal(read_meshes("later")[:3], read_meshes("direct")[:3])


@needs_shared
def test_damaged_column_is_reported_and_recreated(tree):
    run_ffkit(*EXTRACT, "--out", "store", "--landmarks")
    expected, column = read_meshes("store"), next(Path("store").glob("*.mesh.npy"))
    assert np.load(column)["value"].shape == (3, 468, 2)
    for offset in (20, column.stat().st_size - 50):
        flip_byte(column, offset)
        assert column.name in run_ffkit("verify", "store", status=1).stdout
        flip_byte(column, offset)
    flip_byte(column, 500)
    with pytest.raises(DamagedStoreError, match=column.name):
        read_meshes("store")
    run_ffkit("verify", "store", "--repair")
    assert "Videos to do" not in run_ffkit(*EXTRACT, "--out", "store").stderr
    assert np.array_equal(read_meshes("store"), expected)


@needs_shared
def test_mouth_crop_is_centred_on_lips_and_rejects_later_landmarks(tree):
    run_ffkit(*EXTRACT, "--out", "plain", "--crop", "mouth")
    assert "too little" in run_ffkit("extract", "--out", "plain", "--landmarks", status=2).stderr
    run_ffkit("extract", "--like", "plain", "--out", "mouth", "--landmarks")
    for face in FaceDataset("mouth", landmarks=True):
        assert face["landmarks68"][48:].mean(axis=0) == pytest.approx((48, 48), abs=0.01)


@needs_shared
def test_deepfakebench_crop_with_landmarks_is_within_3_px_and_exports_them():
    golden = json.loads((SHARED / "data/golden/deepfakebench_affines.json").read_text())
    Path("tree/test/real").mkdir(parents=True)
    for clip in (
        path for path in CLIPS.iterdir() if path.name in golden and path.name.startswith(("grid_l", "live"))
    ):
        Path("tree/test/real", clip.name).symlink_to(clip)
    run_ffkit(*EXTRACT, "--frames", 32, "--crop", "deepfakebench", "--landmarks", "--out", "store")
    probe_points = np.array([(x, y, 1) for x in (64, 192) for y in (64, 192)]).T
    distances = []
    for face in FaceDataset("store"):
        if expected_affine := golden[Path(face["video"]).name].get(str(face["frame"])):
            in_frame = np.linalg.solve(np.vstack([expected_affine, (0, 0, 1)]), probe_points)
            distances.append(np.linalg.norm(face["affine"] @ in_frame - probe_points[:2], axis=0).mean())
    assert len(distances) > 30
    assert np.median(distances) < 3

    run_ffkit("export", "store", "--format", "deepfakebench", "--out", "export")
    face = FaceDataset("store", landmarks=True)[0]
    points = np.load(f"export/test/real/landmarks/{Path(face['video']).stem}/000.npy")
    assert points.shape == (81, 2)
    assert np.abs(points[:68] - face["landmarks68"]).max() <= 0.5


@needs_shared
def test_adding_landmarks_rejects_other_options_and_updates_an_export(tree):
    run_ffkit(*EXTRACT, "--out", "store")
    export = ("export", "store", "--format", "deepfakebench", "--out", "export")
    run_ffkit(*export)
    assert (
        "Omit --size" in run_ffkit("extract", "--out", "store", "--landmarks", "--size", 64, status=2).stderr
    )
    run_ffkit("extract", "--out", "store", "--landmarks")
    run_ffkit(*export)
    assert all(video.landmarks for video in scan_dataset("folder", "export").videos)
