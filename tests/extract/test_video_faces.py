"""Rotated and dark videos."""

from itertools import groupby
from operator import itemgetter

import av
import cv2
import numpy as np
import pytest

from ffkit.core.records import FAKE, VideoRecord
from ffkit.extract import extract, make_settings
from ffkit.extract.pairs import extract_pairs
from ffkit.extract.video_faces import recrop_faces
from ffkit.faces.alignment.crops import PRESETS
from ffkit.faces.detection.devices import load_graph
from ffkit.faces.detection.models import find_model
from ffkit.media import Video
from ffkit.perturb import perturb_store
from ffkit.video import sample_frames
from tests.extract.scenes import find_faces_in, get_sides, load_speaker
from tests.support import CLIPS, needs_shared, require_module
from tests.videos import decode_sequentially, render_scene, write_video

pytestmark = needs_shared


def write_rotated_video(directory, quarter_turns):
    scenes = [
        np.rot90(render_scene((150, 135, 250, face)), quarter_turns) for face in load_speaker("bbaf2n")[::3]
    ]
    return write_video(directory / f"{quarter_turns}.mp4", scenes, crf="0", pixels="yuv444p")


def write_dark_video(directory):
    noise = np.random.default_rng(0)
    frames = sample_frames(CLIPS / "intel_asl_book.mkv", 8).frames
    scenes = [(frame * 0.06 + noise.normal(0, 1.5, (*frame.shape[:2], 1))).clip(min=0) for frame in frames]
    return write_video(directory / "dark.mp4", np.uint8(scenes), crf="20")


def compute_mean_difference(first, second):
    return np.abs(np.int16(first) - second).mean()


@pytest.mark.parametrize(
    ("quarter_turns", "crop", "policy"),
    [(1, "aligned", "auto"), (2, "ffpp", "people"), (3, "sbi", "largest"), (2, "deepfakebench", "all")],
)
def test_rotated_video_gives_upright_crops(tmp_path, quarter_turns, crop, policy):
    upright, path = write_rotated_video(tmp_path, 0), write_rotated_video(tmp_path, quarter_turns)
    faces = find_faces_in(path, policy, crop=crop)
    assert (faces.video.status, len(faces.rows)) == ("ok", 4)
    assert compute_mean_difference(faces.images, find_faces_in(upright, policy, crop=crop).images) < 1

    # Stored coordinates refer to the unrotated frames, so any preset can crop them again.
    for row, image, frame in zip(faces.rows, faces.images, decode_sequentially(path), strict=True):
        assert compute_mean_difference(cv2.warpAffine(frame, row["affine"], (32, 32)), image) < 0.1
        assert (row["box"][:2] < row["frame_landmarks"]).all()
        assert (row["frame_landmarks"] < row["box"][2:]).all()
    for other in PRESETS:
        with Video(path) as video:
            recropped = recrop_faces(faces.rows, faces.video, video, make_settings(crop=other, size=32))
        assert (
            compute_mean_difference(recropped.images, find_faces_in(upright, policy, crop=other).images) < 1
        )


def write_turning_video(path, scenes, quarter_turns, *, is_tagged=False):
    """Write a raw H.264 stream whose scenes are rotated by their `quarter_turns`, optionally with a display matrix."""
    content = b""
    for turns, group in groupby(zip(quarter_turns, scenes, strict=True), itemgetter(0)):
        images = [np.rot90(scene, turns) for _, scene in group]
        write_video(path, images, crf="12", container="h264")
        if not is_tagged or not turns:
            content += path.read_bytes()
            continue
        with av.open(path) as container:
            description = f"h264_metadata=display_orientation=insert:rotate={-90 * turns}"
            tagger = av.BitStreamFilterContext(description, container.streams.video[0])
            content += b"".join(bytes(p) for packet in container.demux() for p in tagger.filter(packet))
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("turns", "width", "policy", "is_tagged"),
    [
        ("00001111", 480, "people", False),
        ("22222000", 480, "people", False),
        ("00000002", 270, "track", False),
        ("00332200", 270, "largest", False),
        ("00001111", 480, "track", True),
    ],
)
def test_turning_camera_gives_upright_crops_of_one_person(tmp_path, turns, width, policy, is_tagged):
    scenes = [render_scene((135, 135, 250, face), width=width) for face in load_speaker("bbaf2n")[:8]]
    path = write_turning_video(tmp_path / "a.h264", scenes, map(int, turns), is_tagged=is_tagged)
    faces = find_faces_in(path, policy, crop="ffpp")
    assert (faces.video.status, faces.video.people, faces.rows["frame"].tolist()) == ("ok", 1, [*range(8)])
    upright_axes = faces.rows["affine"][:, 0, :2] @ (1, 1j) / (-1j) ** np.array([*map(int, turns)])
    assert np.abs(np.angle(upright_axes)).max() < 1e-6
    assert np.abs(upright_axes) == pytest.approx(0.19, rel=0.08)  # 32 px for 1.3 times a 128 px box
    for row, image, frame in zip(faces.rows, faces.images, sample_frames(path).frames, strict=True):
        assert compute_mean_difference(cv2.warpAffine(frame, row["affine"], (32, 32)), image) < 0.1
    with Video(path) as video:
        recropped = recrop_faces(faces.rows, faces.video, video, make_settings(crop="ffpp", size=32))
    assert np.array_equal(recropped.images, faces.images)


def test_small_face_is_followed_after_turn(tmp_path):
    scenes = [
        render_scene((900, 300, 76, face), width=1280, height=720) for face in load_speaker("lrwp9a")[:5]
    ]
    rows = find_faces_in(write_turning_video(tmp_path / "a.h264", scenes, [0, 0, 0, 1, 1]), "track").rows
    assert np.angle(rows["affine"][:, 0, :2] @ (1, 1j), deg=True) == pytest.approx(
        [0, 0, 0, -90, -90], abs=20
    )


def test_two_people_keep_their_tracks_when_turn_swaps_their_positions(tmp_path):
    pairs = zip(load_speaker("lbax4n")[::2], load_speaker("brbk7n")[::2], strict=True)
    scenes = [render_scene((120, 135, 220, left), (360, 135, 220, right)) for left, right in pairs]
    path = write_turning_video(tmp_path / "a.h264", scenes, [0, 0, 0, 2, 2, 2])
    assert get_sides(find_faces_in(path, "track").rows) in ("LLLRRR", "RRRLLL")
    assert get_sides(find_faces_in(path, "people").rows) in ("LLLRRRRRRLLL", "RRRLLLLLLRRR")


def test_pairs_and_perturbations_follow_turning_camera(tmp_path):
    scenes = [render_scene((150, 135, 250, face)) for face in load_speaker("bbaf2n")[::3]]
    for name in ("real", "fake"):
        write_turning_video(tmp_path / f"{name}.h264", scenes, [0, 0, 1, 1])
    fake = VideoRecord(id="fake.h264", root=str(tmp_path), dataset="d", label=FAKE, original="real.h264")
    store = extract([fake], "store", make_settings(size=64))
    expected_images = store.read(store.videos[0]).images
    pairs = extract_pairs(store)
    assert np.array_equal(pairs.read(pairs.videos[0]).images, expected_images)
    for copy in perturb_store("store", [("blur", 1), ("compression", 1)]).values():
        assert 0 < compute_mean_difference(copy.read(copy.videos[0]).images, expected_images) < 8


def test_inverted_face_beside_upright_face_causes_no_rotation(tmp_path):
    faces = load_speaker("bbaf2n")[::3]
    scenes = [render_scene((120, 135, 200, face), (360, 135, 240, face[::-1, ::-1])) for face in faces]
    rows = find_faces_in(write_video(tmp_path / "a.mp4", scenes), "auto", crop="ffpp").rows
    assert (rows["box"][:, 0] < 220).all()
    assert (rows["affine"][:, 0, 0] > 0).all()


def test_dark_video_gives_every_face_with_unchanged_pixels(tmp_path):
    path = write_dark_video(tmp_path)
    faces, bright = find_faces_in(path), find_faces_in(CLIPS / "intel_asl_book.mkv", frames=8)
    assert (faces.video.people, len(faces.rows)) == (1, 8)
    assert np.abs(faces.rows["frame_landmarks"] - bright.rows["frame_landmarks"]).mean() < 5
    for row, image, frame in zip(faces.rows, faces.images, decode_sequentially(path), strict=True):
        assert compute_mean_difference(cv2.warpAffine(frame, row["affine"], (32, 32)), image) < 0.1


def test_torch_engine_matches_on_rotated_and_dark_video(tmp_path):
    require_module("torch")
    from ffkit.faces.detection.torch_engine import TorchEngine

    engine = TorchEngine(load_graph(find_model()), "cpu")
    for path in (write_rotated_video(tmp_path, 1), write_dark_video(tmp_path)):
        expected, actual = find_faces_in(path, frames=4), find_faces_in(path, engine=engine, frames=4)
        assert len(actual.rows) == 4
        assert np.abs(actual.rows["frame_landmarks"] - expected.rows["frame_landmarks"]).max() < 1
