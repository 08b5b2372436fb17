import hashlib
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from ffkit.core.errors import FfkitError, InputError
from ffkit.extract import extract_video, make_settings
from ffkit.faces.alignment.crops import PRESETS
from ffkit.faces.alignment.mesh import MESH_FILE, FaceMesh, load_mesh_model
from ffkit.landmarks import points_68, points_81
from ffkit.media import Frame, Video
from tests.faces.alignment.test_crops import compute_crop_distance
from tests.hub import serve_requests
from tests.support import CLIPS, SHARED, needs_shared


@pytest.fixture
def mesh_server_file(tmp_path, monkeypatch):
    """A file on a loopback server, in place of Google's."""
    (tmp_path / "site").mkdir()
    file = tmp_path / "site" / MESH_FILE
    file.write_bytes(b"weights")
    with serve_requests(lambda _: (200, {}, file.read_bytes())) as url:
        monkeypatch.setattr("ffkit.faces.alignment.mesh.MESH_URL", url)
        monkeypatch.setattr("ffkit.faces.alignment.mesh.MESH_SHA256", hashlib.sha256(b"weights").hexdigest())
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.delenv("FFKIT_MODELS", raising=False)
        yield file


def test_model_is_downloaded_once_and_not_in_offline_mode(mesh_server_file, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(FfkitError, match=r"HF_HUB_OFFLINE is set.*\$FFKIT_MODELS"):
        load_mesh_model()
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    assert load_mesh_model() == b"weights"
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert load_mesh_model() == b"weights"


def test_file_with_wrong_hash_is_rejected(mesh_server_file, monkeypatch):
    mesh_server_file.write_bytes(b"a login page")
    with pytest.raises(FfkitError, match="SHA-256 mismatch"):
        load_mesh_model()
    monkeypatch.setenv("FFKIT_MODELS", str(mesh_server_file.parent))
    with pytest.raises(InputError, match="SHA-256 mismatch"):
        load_mesh_model()


@pytest.fixture(scope="module")
def mesh():
    return FaceMesh(load_mesh_model())


def extract_faces(name, **settings):
    """Return each face's frame, row and crop."""
    faces = extract_video(CLIPS / name, make_settings(**settings))
    with Video(CLIPS / name) as video:
        return list(zip(video.get_frames_at(faces.rows["frame"]), faces.rows, faces.images, strict=True))


def transform_points(points, affine):
    return points @ affine[:, :2].T + affine[:, 2]


@needs_shared
def test_deepfakebench_crop_from_mesh_is_within_3_px_of_reference(mesh):
    distances = []
    for name, golden in json.loads((SHARED / "data/golden/deepfakebench_affines.json").read_text()).items():
        for frame, row, _ in extract_faces(name):
            if str(frame.index) in golden:
                points = mesh.fit_frame(frame, row["frame_landmarks"])
                (affine,) = PRESETS["deepfakebench"].compute_mesh_affines(points[None], 256)
                distances.append(compute_crop_distance(golden[str(frame.index)], affine))
    assert len(distances) > 200
    assert np.median(distances) < 3


@needs_shared
@pytest.mark.parametrize("size", [112, None, 640])
@pytest.mark.parametrize("crop", [name for name, preset in PRESETS.items() if preset.shows_whole_face])
def test_mesh_from_crop_matches_mesh_from_frame(mesh, crop, size):
    for frame, row, image in extract_faces("grid_lbbc2a.mpg", crop=crop, size=size, frames=2):
        landmarks, affine = row["frame_landmarks"], row["affine"]
        points = mesh.fit_crop(image, transform_points(landmarks, affine), affine)
        assert (points.shape, points.dtype) == ((468, 2), np.float32)
        errors = transform_points(points, cv2.invertAffineTransform(affine)) - mesh.fit_frame(
            frame, landmarks
        )
        assert np.linalg.norm(errors, axis=1).mean() < 0.05 * np.linalg.norm(landmarks[0] - landmarks[1])


@needs_shared
def test_68_and_81_points_follow_dlib_order(mesh):
    ((_, row, image),) = extract_faces("grid_lbbc2a.mpg", frames=1)
    landmarks = transform_points(row["frame_landmarks"], row["affine"])
    dense = mesh.fit_crop(image, landmarks)
    points = points_81(dense)
    assert np.array_equal(points[:68], points_68(dense[None])[0])
    assert len(np.unique(points, axis=0)) == 81
    keypoints = [points[36:42].mean(axis=0), points[42:48].mean(axis=0), points[30], points[48], points[54]]
    assert np.linalg.norm(keypoints - landmarks, axis=1).max() < 10
    outline = [*range(17), 78, 74, 79, 73, 72, 80, 71, 70, 69, 68, 76, 75, 77]
    for ring, direction in ((outline, -1), (range(36, 42), 1), (range(42, 48), 1), (range(48, 60), 1)):
        offsets = (points[ring] - points[ring].mean(axis=0)) @ (1, 1j)
        assert (np.sign(np.angle(np.roll(offsets, -1) / offsets)) == direction).all()
    for left_to_right in (range(17, 27), range(31, 36), range(60, 65), (60, 67, 66, 65, 64)):
        assert (np.diff(points[left_to_right, 0]) > 0).all()
    assert (np.diff(points[[71, 27, 28, 29, 30, 33, 51, 62, 57, 8], 1]) > 0).all()


@needs_shared
def test_mouth_crop_from_rolled_mesh_matches_crop_from_landmarks(mesh):
    for frame, row, image in extract_faces("grid_lbbc2a.mpg", crop="mouth", frames=4):
        assert image.shape == (96, 96, 3)
        roll = cv2.getRotationMatrix2D((180, 150), 40, 0.8)
        points = mesh.fit_frame(
            Frame(0, frame.crop(roll, 360)), transform_points(row["frame_landmarks"], roll)
        )
        (affine,) = PRESETS["mouth"].compute_mesh_affines(points[None], 96)
        lips = transform_points(points_68(points)[48:], affine)
        assert np.allclose(lips.mean(axis=0), 48, atol=0.01)
        unrolled = transform_points(points_68(points)[48:], cv2.invertAffineTransform(roll))
        assert np.abs(transform_points(unrolled, row["affine"]) - lips).max() < 7


@needs_shared
def test_pickled_mesh_is_thread_safe(mesh):
    faces = [(frame, row["frame_landmarks"]) for frame, row, _ in extract_faces("grid_lbbc2a.mpg")]
    with ThreadPoolExecutor(8) as pool:
        meshes = list(pool.map(pickle.loads(pickle.dumps(mesh)).fit_frame, *zip(*faces, strict=True)))
    assert np.array_equal(meshes, [mesh.fit_frame(*face) for face in faces])
