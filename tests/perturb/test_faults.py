import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from ffkit import FaceDataset
from ffkit.core.errors import FfkitError, InputError
from ffkit.perturb import PerturbFaces, stream_perturbed
from ffkit.store import Store
from ffkit.store.layout import read_header
from tests.faults import flip_byte, mount_small_disk, start_ffkit, wait_until
from tests.perturb.checks import read_contents, read_images, take_snapshot
from tests.perturb.conftest import EXTRACT
from tests.stores import make_synthetic_video, write_store
from tests.support import run_ffkit
from tests.videos import write_face_video

BLUR = ("perturb", "--kind", "blur", "--workers", 1)
ON_CROP = ("perturb", "clean", "--on", "crop", "--workers", 1)


def write_clean_store(video_count=4, **options):
    return write_store(
        Path("clean"), [make_synthetic_video(f"{n}.mp4", **options) for n in range(video_count)]
    )


def is_complete(store, kind):
    expected = [face["image"] for face in FaceDataset("clean", transform=PerturbFaces(kind))]
    return not Store(store).pending and np.array_equal(read_images(store), expected)


def test_killed_job_resumes():
    write_clean_store(60, faces=8, size=128)
    command = (*ON_CROP, "--kind", "noise,blur", "--out", "out")
    with start_ffkit(*command) as process:
        wait_until(lambda: any(Path("out").glob("*/shard-*.h5")))
        process.send_signal(signal.SIGKILL)
        process.communicate(timeout=30)  # a worker left behind would hold the pipe open
    assert Store("out/clean-blur-3-crop").pending
    kept = set(Path("out").glob("*/shard-*.h5"))
    run_ffkit(*command)
    assert all(is_complete(f"out/clean-{kind}-3-crop", kind) for kind in ("noise", "blur"))
    assert kept < set(Path("out").glob("*/shard-*.h5"))
    assert not list(Path("out").rglob("*.ffkit-tmp"))


def test_full_disk_is_reported_and_fails_no_video():
    write_clean_store(12, size=64)
    command = (*ON_CROP, "--kind", "noise", "--out", "disk/out")
    with mount_small_disk(Path("disk").absolute(), 400) as enlarge:
        errors = run_ffkit(*command, status=1).stderr
        assert "GB free" in errors
        assert "No space left" in errors
        assert {video.status for video in Store("disk/out").videos} == {"ok"}
        run_ffkit("verify", "disk/out")
        enlarge()
        run_ffkit(*command)
        assert is_complete("disk/out", "noise")


def test_full_disk_for_spilled_crops_is_reported(monkeypatch):
    faces = FaceDataset(write_clean_store(1, size=128))
    monkeypatch.setattr("ffkit.perturb.crop_buffers.MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("tempfile.tempdir", "disk")
    with mount_small_disk(Path("disk").absolute(), 64), pytest.raises(FfkitError, match="No space left"):
        list(stream_perturbed(faces, [("blur", 1)], on="crop"))


def test_damaged_source_shard_is_reported():
    (shard,) = write_clean_store().glob("*.h5")
    flip_byte(shard, read_header(shard)[1].images.start + 10)
    assert shard.name in run_ffkit(*ON_CROP, "--kind", "blur", "--out", "out", status=1).stderr
    assert Store("out").videos == []


def test_damaged_copy_is_repaired():
    write_clean_store()
    command = (*ON_CROP, "--kind", "noise", "--out", "out")
    run_ffkit(*command)
    shard = next(Path("out").glob("*.h5"))
    os.truncate(shard, 100)
    assert shard.name in run_ffkit(*command, status=1).stderr
    run_ffkit("verify", "out", "--repair")
    assert "Videos to do: 1." in run_ffkit(*command).stderr
    assert is_complete("out", "noise")


def test_different_settings_are_rejected():
    write_clean_store()
    command = (*ON_CROP, "--kind", "noise", "--out", "out")
    run_ffkit(*command)
    before = take_snapshot("out")
    assert "--level is 3 in the store, 4 requested" in run_ffkit(*command, "--level", 4, status=2).stderr
    assert "--seed is 0 in the store, 1 requested" in run_ffkit(*command, "--seed", 1, status=2).stderr
    assert "is a store" in run_ffkit(*command, "--level", "1,2", status=2).stderr
    assert take_snapshot("out") == before


@pytest.mark.parametrize("levels", ["1", "1,2"])
@pytest.mark.parametrize("out", ["clean", "clean/inside", "link", "mine/notes.txt"])
def test_out_cannot_overwrite_source_or_file(out, levels):
    Path("link").symlink_to(write_clean_store())
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    before = take_snapshot(".")
    error = run_ffkit(*ON_CROP, "--kind", "blur", "--level", levels, "--out", out, status=2).stderr
    assert ("a file" if out == "mine/notes.txt" else "must lie outside") in error
    assert take_snapshot(".") == before


def test_user_directory_cannot_be_a_store_but_can_contain_stores():
    write_clean_store(1)
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    assert "notes.txt" in run_ffkit(*ON_CROP, "--kind", "blur", "--out", "mine", status=2).stderr
    run_ffkit(*ON_CROP, "--kind", "blur,pixel", "--out", "mine")
    assert Path("mine/notes.txt").read_text() == "mine"


def test_moved_videos_are_found_with_root(store_copy):
    (expected,) = [
        perturbed["blur", 3]
        for perturbed in stream_perturbed(FaceDataset(store_copy, label=1), [("blur", 3)])
    ]
    shutil.copytree("videos", "elsewhere/videos", copy_function=shutil.copy)
    shutil.rmtree("videos")
    errors = run_ffkit(*BLUR, status=2).stderr
    assert all(text in errors for text in ("has moved", "--root", "--on crop"))
    assert list(Path("shards").iterdir()) == [store_copy]
    with pytest.raises(InputError, match="has moved"):
        stream_perturbed(FaceDataset(store_copy), [("blur", 3)])
    assert len(list(stream_perturbed(FaceDataset(store_copy), [("blur", 3)], root="elsewhere"))) == 3

    run_ffkit(*BLUR, "--root", "elsewhere/videos")
    assert np.array_equal(read_images("shards/folder-blur-3")[:3], expected.images)
    assert "Videos to do" not in run_ffkit(*BLUR).stderr  # finished videos need no file


def test_change_with_same_size_and_mtime_is_detected(store_copy):
    video = Path("videos/real/a.mp4")
    status = video.stat()
    flip_byte(video, status.st_size // 2)
    os.utime(video, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "a.mp4 has changed" in run_ffkit(*BLUR, status=2).stderr


def test_copy_is_updated_from_parent(store_copy):
    run_ffkit(*BLUR)
    write_face_video(Path("videos/real/a.mp4"), 5, start=30)
    write_face_video(Path("videos/fake/new.mp4"), 4, start=10)
    Path("videos/fake/empty.mp4").touch()
    errors = run_ffkit(*BLUR, "--out", "fresh", status=2).stderr
    assert all(text in errors for text in ("a.mp4 has changed", "--root", "--on crop"))

    run_ffkit(*EXTRACT, "--root", "videos", status=3)
    errors = run_ffkit(*BLUR, status=3).stderr
    assert "Videos to do: 3." in errors
    assert "fake/empty.mp4: the file is empty" in errors
    run_ffkit(*BLUR, "--out", "fresh", status=3)
    assert read_contents("shards/folder-blur-3") == read_contents("fresh")
    assert Store("fresh").face_count == 9
