import json
import os
import shutil
import subprocess
import sys
import wave

import cv2
import numpy as np
import pytest

from ffkit import FaceDataset, Store
from ffkit.store import RunDataset
from tests.support import run_ffkit
from tests.videos import decode_sequentially, render_scene, write_face_video, write_video

EXTRACT = ("extract", "--dataset", "celebdf", "--frames", 4)
REAL, OTHER_REAL, FAKE = (
    "Celeb-real/id0_0000.mp4",
    "YouTube-real/00001.mp4",
    "Celeb-synthesis/id0_id1_0000.mp4",
)


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "data/celebdf"
    write_face_video(root / REAL, pixels="yuv444p")
    write_face_video(root / OTHER_REAL, start=10)
    write_face_video(root / FAKE, start=20, codec="mpeg4")
    (root / "List_of_testing_videos.txt").write_text(f"1 {REAL}\n0 {FAKE}\n")
    return root


def get_shard_mtimes(store="shards/celebdf"):
    return {path.name: path.stat().st_mtime_ns for path in Store(store).path.glob("*.h5")}


def test_celebdf_store_holds_warped_frames(root):
    summary = json.loads(run_ffkit(*EXTRACT, "--json").stdout)
    assert summary["classes"]["real"] == {
        "videos": 2,
        "ok": 2,
        "partial": 0,
        "no_face": 0,
        "failed": 0,
        "faces": 8,
    }
    faces = FaceDataset("shards/celebdf", split="test")
    assert [(face["video"], face["label"], face["frame"]) for face in faces] == [
        (video, label, frame) for video, label in ((REAL, 0), (FAKE, 1)) for frame in (0, 3, 7, 11)
    ]
    template = np.array([(38.29, 51.70), (73.53, 51.50), (56.03, 71.74), (41.55, 92.37), (70.73, 92.20)])
    for face in faces:
        expected = cv2.warpAffine(
            decode_sequentially(root / face["video"])[face["frame"]], face["affine"], (256, 256)
        )
        assert np.abs(expected.astype(int) - face["image"]).max() <= 1
        assert np.abs(face["landmarks"] - (template / 112 + 0.15) / 1.3 * 256).max() < 14


def test_rerun_processes_only_new_or_changed_videos(root):
    run_ffkit(*EXTRACT, "--split", "test")
    run_ffkit(*EXTRACT)
    before, videos = get_shard_mtimes(), Store("shards/celebdf").videos
    assert "Videos to do" not in run_ffkit(*EXTRACT).stderr
    assert get_shard_mtimes() == before

    write_face_video(root / FAKE, frames=3)
    assert "Videos to do: 1." in run_ffkit(*EXTRACT).stderr
    after = Store("shards/celebdf").videos
    assert [video.face_count for video in after] == [4, 3, 4]
    assert (after[0], after[2]) == (videos[0], videos[2])


def test_copied_tree_and_new_lists_update_records_without_decoding(root, tmp_path):
    run_ffkit(*EXTRACT)
    copy = shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copy)
    (copy / "List_of_testing_videos.txt").write_text(f"1 {OTHER_REAL}\n")
    assert "Videos to do" not in run_ffkit(*EXTRACT, "--root", copy).stderr
    for _ in range(2):  # with the catalogue, then from the shards alone
        faces = FaceDataset("shards/celebdf", split="test")
        assert [(video.id, video.root) for video in faces.videos] == [(OTHER_REAL, str(copy))]
        assert faces[3]["frame"] == 11
        (tmp_path / "shards/celebdf/catalogue.jsonl.gz").unlink(missing_ok=True)


def test_video_moved_to_other_class_leaves_no_duplicate(tmp_path):
    command = ("extract", "--dataset", "folder", "--root", "tree", "--out", "store", "--frames", 2)
    write_face_video(tmp_path / "tree/fake/deleted.mp4", start=5)
    mislabelled = write_face_video(tmp_path / "tree/real/a.mp4")
    run_ffkit(*command)
    mislabelled.rename("tree/fake/a.mp4")
    (tmp_path / "tree/fake/deleted.mp4").unlink()
    run_ffkit(*command)
    assert [(v.id, v.label) for v in Store("store").videos] == [("fake/a.mp4", 1), ("fake/deleted.mp4", 1)]
    run_ffkit(*command, "--prune")
    assert [video.id for video in Store("store").videos] == ["fake/a.mp4"]


def test_unlisted_video_is_removed_from_store_and_copies(tmp_path):
    command = ("extract", "--dataset", "folder", "--root", "tree", "--out", "store", "--frames", 2)
    for start, name in enumerate("ab"):
        write_face_video(tmp_path / f"tree/{name}.mp4", start=start)
    for rows in ("a.mp4,real\nb.mp4,fake", "a.mp4,fake"):
        (tmp_path / "tree/videos.csv").write_text(f"path,label\n{rows}\n")
        run_ffkit(*command)
        run_ffkit("perturb", "store", "--kind", "blur", "--out", "blurred")
    for store in ("store", "blurred"):
        assert [(video.id, video.label) for video in Store(store).videos] == [("a.mp4", 1)]


def test_non_utf8_file_name_is_reported(tmp_path):
    write_face_video(tmp_path / "tree/real" / os.fsdecode(b"caf\xe9.mp4"))
    assert "UTF-8" in run_ffkit("extract", "--dataset", "folder", "--root", "tree", status=2).stderr


def test_different_settings_and_datasets_are_rejected(root):
    run_ffkit(*EXTRACT)
    before = get_shard_mtimes()
    assert "--size is 256 in the store, 128 requested" in run_ffkit(*EXTRACT, "--size", 128, status=2).stderr
    other = ("extract", "--dataset", "folder", "--root", root, "--frames", 4, "--out", "shards/celebdf")
    assert "holds celebdf, not folder" in run_ffkit(*other, status=2).stderr
    assert get_shard_mtimes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--crop", "round"), "Choose from: aligned, deepfakebench"),
        (("--face", "first"), "track, mask, largest, all"),
        (("--face", "mask"), "needs the dataset's masks"),
        (("--codec", "jpeg"), "raw, compact"),
        (("--size", 100_000), "from 16 to 1024"),
        (("--frames", 0), "at least 1"),
        (("--frames", 10**9), "the limit is"),
        (("--detector", "retina"), "buffalo_l"),
        (("--detector", __file__), "neither YuNet nor"),
        (("--part", "4/3"), "from 1 to N"),
        (("--out", "data"), "contains other files"),
        (("--out", __file__), "is a file"),
    ],
)
def test_invalid_options_are_rejected_before_writing(root, tmp_path, options, message):
    before = sorted(tmp_path.glob("[!.]*/**/*"))
    assert message in run_ffkit(*EXTRACT, *options, status=2).stderr
    assert sorted(tmp_path.glob("[!.]*/**/*")) == before


def test_cuda_without_gpu_fails_before_writing(root, tmp_path):
    command = [sys.executable, "-m", "ffkit", *map(str, EXTRACT), "--device", "cuda"]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert result.returncode == 2
    assert "no NVIDIA GPU is visible" in result.stderr
    assert not (tmp_path / "shards").exists()


def test_invalid_files_are_recorded_and_do_not_abort_the_job(tmp_path):
    directory = tmp_path / "tree/real"
    valid = write_face_video(directory / "a:b <é>.MP4")
    write_face_video(directory / "one frame.mp4", frames=1)
    write_video(directory / "nobody.mp4", [render_scene()] * 3)
    write_video(directory / "half.mp4", [render_scene((200, 135, 200))] * 20 + [render_scene()] * 20)
    truncated = write_face_video(directory / "cut.mkv", frames=60, g="5")
    truncated.write_bytes(truncated.read_bytes()[: truncated.stat().st_size // 2])
    (directory / "empty.mp4").touch()
    (directory / "text.mp4").write_text("Not a video.\n" * 500)
    (directory / "playlist.mp4").write_text(f"ffconcat version 1.0\nfile '{valid}'\n")
    (directory / "huge.mp4").write_bytes(b"YUV4MPEG2 W16000 H16000 F25:1 C420\nFRAME\n" + bytes(999))
    os.mkfifo(directory / "fifo.mp4")
    with wave.open(str(directory / "sound.mp4"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(8000))

    command = ("extract", "--dataset", "folder", "--root", "tree", "--out", "store", "--frames", 4)
    assert "Unreadable: real/empty.mp4: the file is empty" in run_ffkit(*command, status=3).stderr
    videos = {video.path.stem: video for video in Store("store").videos}
    assert {name: (video.status, video.face_count) for name, video in videos.items()} == {
        "a:b <é>": ("ok", 4),
        "one frame": ("ok", 1),
        "nobody": ("no_face", 0),
        "half": ("partial", 2),
        "cut": ("partial", 4),
        **dict.fromkeys(("empty", "text", "playlist", "huge", "fifo", "sound"), ("failed", 0)),
    }
    assert all(video.reason for video in videos.values() if video.status != "ok")
    assert "limit" in videos["huge"].reason
    before = get_shard_mtimes("store")
    run_ffkit(*command, status=3)
    assert get_shard_mtimes("store") == before
    assert not Store("store").pending


def test_like_needs_no_face_detector_and_equals_fresh_extraction(root, monkeypatch):
    new_crop = ("--crop", "sbi", "--size", 64, "--codec", "compact")
    run_ffkit(*EXTRACT)
    run_ffkit(*EXTRACT, *new_crop, "--out", "fresh")
    monkeypatch.delattr("ffkit.extract.extraction.load_graph")
    monkeypatch.delattr("ffkit.extract.resolution.load_graph")
    run_ffkit("extract", "--like", "shards/celebdf", *new_crop)
    assert Store("shards/celebdf-sbi-64").fingerprint == Store("fresh").fingerprint

    assert (
        "with --frames 4, so --frames 9 cannot apply"
        in run_ffkit("extract", "--like", "shards/celebdf", "--frames", 9, status=2).stderr
    )
    moved = root.rename("moved")
    assert "--root" in run_ffkit("extract", "--like", "shards/celebdf", "--out", "again", status=2).stderr
    run_ffkit(*EXTRACT, "--root", moved, "--like", "shards/celebdf", "--out", "again")
    assert Store("again").fingerprint == Store("shards/celebdf").fingerprint


def test_run_length_stores_clips(root):
    run_ffkit("extract", "--dataset", "celebdf", "--frames", 2, "--run-length", 3, "--size", 32)
    clips = RunDataset(FaceDataset("shards/celebdf", label="fake"))
    assert [clips[n]["frame"].tolist() for n in range(len(clips))] == [[0, 1, 2], [9, 10, 11]]
    assert (clips[0]["image"].shape, clips[0]["label"]) == ((3, 32, 32, 3), 1)


def test_help_imports_no_heavy_library():
    code = (
        "import sys; from ffkit.cli import main; main(['--help'], standalone_mode=False);"
        "print(sorted({'numpy', 'torch', 'av', 'cv2', 'h5py'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1] == "[]"
