import cv2
import numpy as np
import pytest

from ffkit import FaceDataset, Store
from ffkit.extract import extract_video, make_settings
from tests.extract.scenes import LEFT_X, RIGHT_X, get_sides
from tests.support import run_ffkit
from tests.videos import load_portrait, render_scene, write_video


def make_other_face():
    return np.ascontiguousarray(load_portrait()[:, ::-1] * np.float32([0.7, 0.9, 1.0])).astype(np.uint8)


def extract_scenes(tmp_path, scenes, **settings):
    return extract_video(
        write_video(tmp_path / "a.mp4", scenes), make_settings(**{"face": "track"} | settings)
    )


def test_policies_on_two_faces_that_swap_sizes(tmp_path):
    scenes = [render_scene((LEFT_X, 135, 220), (RIGHT_X, 135, 150))] * 6 + [
        render_scene((LEFT_X, 135, 150), (RIGHT_X, 135, 220))
    ] * 6
    assert get_sides(extract_scenes(tmp_path, scenes).rows) in ("L" * 12, "R" * 12)
    assert get_sides(extract_scenes(tmp_path, scenes, face="largest").rows) == "L" * 6 + "R" * 6
    both = extract_scenes(tmp_path, scenes, face="all").rows
    assert get_sides(both) in ("L" * 12 + "R" * 12, "R" * 12 + "L" * 12)
    assert both["track"].tolist() == [0] * 12 + [1] * 12


@pytest.mark.parametrize("detector", ["yunet", "yunet-builtin"])
@pytest.mark.parametrize(("large", "small"), [(220, 150), (230, 100), (180, 160)])
def test_identical_faces_that_swap_sizes_are_tracked_by_position(tmp_path, detector, large, small):
    scenes = [
        render_scene((LEFT_X, 135, a), (RIGHT_X, 135, b))
        for a, b in [(large, small)] * 6 + [(small, large)] * 6
    ]
    assert get_sides(extract_scenes(tmp_path, scenes, detector=detector).rows) in ("L" * 12, "R" * 12)


def test_single_face_is_tracked_across_cut(tmp_path):
    scenes = [render_scene((LEFT_X, 135, 220))] * 5 + [render_scene((RIGHT_X, 135, 120))] * 6
    assert get_sides(extract_scenes(tmp_path, scenes).rows) == "L" * 5 + "R" * 6


def test_bystander_is_not_substituted_for_main_person(tmp_path):
    bystander = (RIGHT_X, 135, 200, make_other_face())
    scenes = (
        [render_scene((LEFT_X, 135, 200))] * 8
        + [render_scene((LEFT_X, 135, 200), bystander)] * 2
        + [render_scene(bystander)] * 3
    )
    scenes += [render_scene((400, 90, 110))] * 2
    faces = extract_scenes(tmp_path, scenes)
    assert faces.rows["frame"].tolist() == [*range(10), 13, 14]
    assert (faces.video.status, faces.video.reason) == ("partial", "no face in 3 of 15 sampled frames")


def test_neighbouring_frame_is_substituted_and_both_indices_are_stored(tmp_path):
    scenes = [render_scene() if n in (9, 10, 11) else render_scene((LEFT_X, 135, 200)) for n in range(21)]
    rows = extract_scenes(tmp_path, scenes, frames=3).rows
    assert rows["requested_frame"].tolist() == [0, 10, 20]
    assert rows["frame"][1] in (8, 12)


@pytest.mark.parametrize(
    ("image", "min_side"),
    [
        (render_scene((900, 500, 60), width=1280, height=720), 15),
        (cv2.resize(load_portrait()[100:320, 100:300], (640, 704)), 450),
    ],
    ids=["tiny", "filling the frame"],
)
def test_retries_detect_faces_that_first_search_misses(tmp_path, image, min_side):
    (row,) = extract_scenes(tmp_path, [image]).rows
    assert min_side < row["box"][2] - row["box"][0] < 2 * min_side


def test_masked_face_is_stored_with_its_mask(tmp_path):
    fakes = tmp_path / "data/ffpp/manipulated_sequences/Deepfakes"
    pair = [render_scene((LEFT_X, 135, 230), (RIGHT_X, 135, 130))] * 8
    mask = np.zeros_like(pair[0])
    mask[110:170, RIGHT_X - 25 : RIGHT_X + 25] = 255
    write_video(tmp_path / "data/ffpp/original_sequences/youtube/c23/videos/000.mp4", pair)
    for name in ("000_001", "001_000", "002_003", "003_002", "004_005"):
        write_video(fakes / f"c23/videos/{name}.mp4", pair)
    write_video(fakes / "masks/videos/000_001.mp4", [mask] * 8)
    write_video(fakes / "masks/videos/001_000.mp4", [mask] * 3)
    (fakes / "masks/videos/003_002.mp4").write_text("damaged")
    write_video(fakes / "masks/videos/004_005.mp4", [cv2.resize(mask, (240, 136))] * 8, pixels="yuv444p")

    run_ffkit("extract", "--dataset", "ffpp", "--size", 64)
    store = Store("shards/ffpp")
    faces = {video.path.stem: store.read(video) for video in store.videos}
    for name, mask_count in (("000_001", 8), ("001_000", 3), ("004_005", 8)):
        assert (get_sides(faces[name].rows), len(faces[name].masks), faces[name].video.status) == (
            "R" * 8,
            mask_count,
            "ok",
        )
        expected = cv2.warpAffine(mask[..., 0], faces[name].rows["affine"][0], (64, 64))
        assert np.abs(faces[name].masks[0].astype(int) - expected).mean() < 6
    assert [len(faces[name].rows) for name in ("000", "002_003", "003_002")] == [8, 8, 8]
    assert faces["002_003"].video.status == "ok"
    assert "mask is unreadable" in faces["003_002"].video.reason
    assert FaceDataset("shards/ffpp", label="fake", masks=True)[0]["mask"][32, 32] > 250


def test_chunk_size_does_not_change_faces(tmp_path, monkeypatch):
    scenes = [render_scene((LEFT_X + 9 * n, 135, 200)) if n % 7 else render_scene() for n in range(19)]
    unchunked = extract_scenes(tmp_path, scenes).rows
    monkeypatch.setattr("ffkit.faces.detection.finder.CHUNK_PIXELS", 1)
    in_chunks = extract_scenes(tmp_path, scenes).rows
    assert in_chunks["frame"].tolist() == unchunked["frame"].tolist() == [n for n in range(19) if n % 7]
    assert np.allclose(in_chunks["frame_landmarks"], unchunked["frame_landmarks"], atol=0.01)
