"""Reruns that must not lose faces, mix datasets or leave stale labels."""

import json
import shutil
from pathlib import Path

from ffkit import Store
from tests.faults import flip_byte
from tests.support import run_ffkit
from tests.videos import write_face_video

SMALL_OPTIONS = ("--frames", 2, "--size", 32)


def run_extract(root, *options, status=0):
    return run_ffkit(
        "extract", "--dataset", "folder", "--root", root, *SMALL_OPTIONS, *options, status=status
    )


def read_labels(store="shards/folder"):
    return {video.id: video.label for video in Store(store).videos}


def test_other_directory_is_not_merged_into_default_store():
    write_face_video(Path("first/real/1.mp4"))
    write_face_video(Path("second/real/1.mp4"), frames=5)
    run_extract("first")
    assert "another --out" in run_extract("second", status=2).stderr
    assert Store("shards/folder").videos[0].frame_count == 12


def test_dangling_link_keeps_stored_faces():
    Path("tree/real").mkdir(parents=True)
    Path("tree/real/a.mp4").symlink_to(write_face_video(Path("disk/a.mp4").absolute()))
    run_extract("tree")
    Path("disk").rename("unmounted")
    assert "faces are kept" in run_extract("tree").stderr
    assert Store("shards/folder").face_count == 2


def test_video_relabelled_in_copied_tree_leaves_no_duplicate():
    for start, name in enumerate(("real/a", "fake/b")):
        write_face_video(Path(f"tree/{name}.mp4"), start=start)
    run_extract("tree")
    shutil.copytree("tree", "copy")
    Path("copy/real/a.mp4").rename("copy/fake/a.mp4")
    run_extract("copy")
    assert read_labels() == {"fake/a.mp4": 1, "fake/b.mp4": 1}


def test_new_lists_update_unselected_methods():
    write_face_video(Path("data/ffpp/original_sequences/youtube/c23/videos/000.mp4"))
    for method in ("Deepfakes", "FaceSwap"):
        write_face_video(Path(f"data/ffpp/manipulated_sequences/{method}/c23/videos/000_001.mp4"))
    Path("data/ffpp/splits").mkdir()
    pairs = [["000", "001"], ["002", "003"], ["004", "005"]]
    for splits, options in (
        (("train", "val", "test"), ()),
        (("test", "val", "train"), ("--method", "Deepfakes")),
    ):
        for split, pair in zip(splits, pairs, strict=True):
            Path(f"data/ffpp/splits/{split}.json").write_text(json.dumps([pair]))
        run_ffkit("extract", "--dataset", "ffpp", *SMALL_OPTIONS, *options)
        assert [video.splits["official"] for video in Store("shards/ffpp").videos] == [splits[0]] * 3


def test_like_keeps_crop_and_videos_of_other_parents():
    for start, name in enumerate(("train/real/a", "test/real/b")):
        write_face_video(Path(f"tree/{name}.mp4"), start=start)
    for split in ("train", "test"):
        run_extract("tree", "--split", split, "--crop", "sbi", "--out", split)
        run_ffkit("extract", "--like", split, "--codec", "compact", "--out", "both")
    both = Store("both")
    assert (both.settings.crop, both.settings.size, len(both.videos)) == ("sbi", 32, 2)


def test_repair_does_not_restore_old_labels():
    for start, name in enumerate("ab"):
        write_face_video(Path(f"tree/{name}.mp4"), start=start)
    Path("tree/videos.csv").write_text("path,label\na.mp4,real\nb.mp4,real\n")
    run_extract("tree")
    with_faces = set(Path("shards/folder").glob("*.h5"))
    Path("tree/videos.csv").write_text("path,label\na.mp4,fake\n")
    run_extract("tree")
    for shard in set(Path("shards/folder").glob("*.h5")) - with_faces:
        flip_byte(shard, 100)
    run_ffkit("verify", "--repair")
    assert read_labels() == {"a.mp4": 1}
    Path("shards/folder/catalogue.jsonl.gz").unlink()
    assert read_labels() == {"a.mp4": 1}


def test_user_shard_files_are_not_a_store():
    write_face_video(Path("tree/real/a.mp4"))
    Path("mine").mkdir()
    Path("mine/shard-0001.h5").write_text("mine")
    assert "contains other files" in run_extract("tree", "--out", "mine", status=2).stderr
    assert "holds no shards" in run_ffkit("verify", "mine", "--repair", status=2).stderr
