"""A store keeps its records and faces when a rerun omits options or files change."""

import json
import re
import shutil
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from ffkit import FaceDataset, Store
from ffkit.core.errors import InputError
from ffkit.datasets import scan_dataset
from ffkit.extract import extract
from tests.support import run_ffkit
from tests.videos import render_scene, write_face_video, write_video

SMALL_OPTIONS = ("--frames", 2, "--size", 32, "--workers", 1)
DATASET_OPTIONS = ("--dataset", "folder", "--root", "tree")
REALS, FAKES = "original_sequences/youtube/c23/videos", "manipulated_sequences/Deepfakes/c23/videos"


def run_extract(*options, status=0):
    return run_ffkit("extract", "--out", "store", *SMALL_OPTIONS, *options, status=status)


@pytest.fixture(scope="module")
def write_videos(tmp_path_factory):
    """A function that writes videos that differ in their bytes. The first number in a name selects the footage."""
    directory = tmp_path_factory.mktemp("clips")

    @cache
    def encode_scene(scene):
        return write_face_video(directory / f"{scene}.mp4", frames=2, scene=scene).read_bytes()

    def write(*paths):
        for path in map(Path, paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            name = str(path).encode()
            clip = encode_scene(int(re.search(r"\d+", path.name)[0]))
            path.write_bytes(clip + (8 + len(name)).to_bytes(4) + b"free" + name)

    return write


def read_splits(store="store"):
    return {video.id: video.splits for video in Store(store).videos}


def read_pixels(store="store"):
    faces = FaceDataset(store, masks=True)
    return [(face["video"], face["image"].tobytes(), face["mask"].tobytes()) for face in faces]


def make_paths(label, numbers):
    return [f"tree/{label}/{label[0]}{number}.mp4" for number in numbers]


def test_splits_persist_without_seed_and_with_added_videos(write_videos):
    write_videos(*make_paths("real", range(8)), *make_paths("fake", range(8)))
    run_extract(*DATASET_OPTIONS, "--split-seed", 5)
    before = read_splits()
    assert before != {video.id: video.splits for video in scan_dataset("folder", "tree").videos}
    assert "Videos to do" not in run_ffkit("extract", "--out", "store").stderr
    write_videos(*make_paths("real", range(8, 14)))
    run_extract(*DATASET_OPTIONS)
    write_videos(*make_paths("fake", range(8, 14)))
    extract(scan_dataset("folder", "tree").videos, "store")
    assert read_splits().items() > before.items()
    assert (
        "--split-seed is 5 in the store, 6 requested"
        in run_extract(*DATASET_OPTIONS, "--split-seed", 6, status=2).stderr
    )


def test_split_option_selects_by_stored_splits(write_videos):
    write_videos(*make_paths("real", range(10)))
    run_extract(*DATASET_OPTIONS)
    write_videos(*make_paths("real", range(10, 30)))
    video_count = json.loads(run_extract(*DATASET_OPTIONS, "--split", "test", "--json").stdout)["classes"][
        "real"
    ]["videos"]
    assert video_count == len(FaceDataset("store", "test").videos)
    assert all(
        video_splits["official"] == "test"
        for name, video_splits in read_splits().items()
        if int(name[6:-4]) >= 10
    )


def test_splits_and_masks_persist_after_their_files_are_deleted(write_videos):
    write_videos(*(f"tree/{REALS}/00{number}.mp4" for number in range(3)), f"tree/{FAKES}/000_001.mp4")
    mask = write_video(Path(f"tree/{FAKES}/000_001.mp4".replace("c23", "masks")), [render_scene() * 2] * 2)
    Path("lists").mkdir()
    for split, pair in {"train": ["002", "003"], "val": ["004", "005"], "test": ["000", "001"]}.items():
        Path(f"lists/{split}.json").write_text(json.dumps([pair]))
    ffpp = ("--dataset", "ffpp", "--root", "tree")
    run_extract(*ffpp, "--splits", "lists")
    before = read_splits(), read_pixels(), Store("store").fingerprint
    assert FaceDataset("store", "test", masks=True)[0]["mask"].any()
    for change in (lambda: None, lambda: mask.write_bytes(b""), mask.unlink, lambda: shutil.rmtree("lists")):
        change()
        run_extract(*ffpp)
        assert (read_splits(), read_pixels(), Store("store").fingerprint) == before
    write_videos(f"tree/{REALS}/003.mp4")
    assert "no longer in" in run_extract(*ffpp).stderr
    assert len(FaceDataset("store", "train").videos) == 1


@pytest.mark.parametrize(("name", "fraction"), [("a.mp4", 0), ("a.mp4", 0.5), ("a.mkv", 0.6), ("a.ts", 0.6)])
def test_truncated_file_keeps_stored_faces(name, fraction):
    video = write_face_video(Path("tree/real", name), frames=40, g="5")
    original = video.read_bytes()
    run_extract(*DATASET_OPTIONS)
    before, shard_count = read_pixels(), len(Store("store").shard_bytes)
    video.write_bytes(original[: int(fraction * len(original)) // 188 * 188])
    for _ in range(2):
        assert "Its stored faces are kept" in run_extract(*DATASET_OPTIONS).stderr
        assert (read_pixels(), len(Store("store").shard_bytes)) == (before, shard_count + 1)
    assert name in run_ffkit("perturb", "store", "--kind", "blur", status=3).stderr
    video.write_bytes(original)
    assert run_extract(*DATASET_OPTIONS).stderr == ""


def test_prune_accepts_defective_file_after_it_was_reported():
    video = write_face_video(Path("tree/real/a.mp4"))
    run_extract(*DATASET_OPTIONS)
    video.write_bytes(b"")
    run_extract(*DATASET_OPTIONS, "--prune")
    assert Store("store").face_count == 2
    run_extract(*DATASET_OPTIONS, "--prune", status=3)
    assert Store("store").face_count == 0


def test_two_tables_update_one_store(write_videos):
    write_videos(*(f"d/{name}.mp4" for name in "abcd"))

    def extract_table(table, names, *options):
        Path(f"d/{table}.csv").write_text(
            "path,label,split\n" + "".join(f"{n}.mp4,real,{table}\n" for n in names)
        )
        run_extract("--dataset", "folder", "--root", f"d/{table}.csv", *options)
        return "".join(video.id[0] for video in Store("store").videos)

    assert extract_table("train", "abc") == "abc"
    assert extract_table("test", "d") == "abcd"
    assert extract_table("train", "ab") == "abd"
    run_extract("--dataset", "folder", "--root", "d")  # no table: the labels stay
    assert [video.label for video in Store("store").videos] == [0, 0, None, 0]
    assert extract_table("test", "d", "--prune") == "d"


@pytest.mark.parametrize("other", ["end_to_end_level_1", "reenact_postprocess"])
def test_deeperforensics_sets_are_not_merged(write_videos, other):
    write_videos(
        f"ffpp/{REALS}/000.mp4",
        *(f"df/manipulated_videos/{name}/000_M101.mp4" for name in ("end_to_end", other)),
    )
    meta = Path(f"df/lists/manipulated_videos_distortions_meta/manipulated_videos_{other}_meta.txt")
    meta.parent.mkdir(parents=True)
    meta.write_text(f"manipulated_videos/{other}/000_M101.mp4 GB:1")
    deeper = ("--dataset", "deeperforensics", "--root", "df")
    run_extract(*deeper, "--set", other)
    before = read_pixels()
    assert f"holds {other}, not end_to_end" in run_extract(*deeper, "--set", "end_to_end", status=2).stderr
    run_extract(*deeper)
    assert read_pixels() == before


def test_copies_inherit_corrected_label(write_videos):
    write_videos("tree/a.mp4", "tree/b.mp4")
    Path("tree/videos.csv").write_text("path,label,split\na.mp4,real,test\nb.mp4,real,test\n")
    run_extract(*DATASET_OPTIONS)
    run_ffkit("perturb", "store", "--kind", "blur", "--out", "blurred")
    run_ffkit("extract", "--like", "store", "--size", 16, "--out", "small")
    Path("tree/videos.csv").write_text("path,label,split\na.mp4,fake,test\nb.mp4,real,train\n")
    run_extract(*DATASET_OPTIONS)
    Path("store").rename("renamed")
    for copy in ("blurred", "small"):
        assert [(video.id, video.label) for video in FaceDataset(copy, "test").videos] == [("a.mp4", 1)]
    shutil.rmtree("renamed")
    assert len(FaceDataset("blurred")) == 4


def test_copies_of_moved_video_are_stale_until_recreated(write_videos):
    write_videos("tree/real/a.mp4", "tree/fake/b.mp4")
    run_extract(*DATASET_OPTIONS)
    commands = {"blurred": ("perturb", "store", "--kind", "blur"), "small": ("extract", "--like", "store")}
    for copy, command in commands.items():
        run_ffkit(*command, "--out", copy)
    before = read_splits()["real/a.mp4"]
    Path("tree/real/a.mp4").rename("tree/fake/a.mp4")
    run_extract(*DATASET_OPTIONS)
    assert read_splits()["fake/a.mp4"] == before
    for copy, command in commands.items():
        with pytest.raises(InputError, match=f"{copy} is stale.*real/a.mp4"):
            FaceDataset(copy)
        run_ffkit(*command, "--out", copy)
        assert FaceDataset(copy).labels.tolist() == [1] * 4


def test_moved_directory_is_same_dataset(write_videos):
    write_videos(*make_paths("real", range(3)))
    run_extract(*DATASET_OPTIONS)
    before = Store("store").fingerprint
    Path("tree").rename("moved")
    run_extract("--dataset", "folder", "--root", "moved")
    run_ffkit("extract", "--dataset", "folder", "--root", "moved", "--out", "fresh", *SMALL_OPTIONS)
    assert Store("store").fingerprint == Store("fresh").fingerprint == before
    write_videos("moved/real/new.mp4")
    run_extract()
    assert len({video.target.partition("/")[0] for video in Store("store").videos}) == 1


@pytest.mark.parametrize("by_table", [False, True])
def test_groups_stay_in_one_split_as_videos_are_added_and_deleted(write_videos, by_table):
    rng, paths = np.random.default_rng(0), {}
    for step in range(4):
        for path in [path for path in paths if rng.random() < 0.5]:
            Path("tree", path).unlink(missing_ok=True)
        new = {
            f"fake/{group}_{step}.mp4" if step else f"real/{group}.mp4": group for group in range(8 + step)
        }
        write_videos(*(f"tree/{path}" for path in new), f"tree/real/{8 + step}.mp4")
        paths |= new | {f"real/{8 + step}.mp4": 8 + step}
        if by_table:
            rows = (f"{path},{path[:4]},person {group}\n" for path, group in paths.items())
            Path("tree/videos.csv").write_text("path,label,group\n" + "".join(rows))
        before = read_splits() if step else {}
        run_extract(*DATASET_OPTIONS)
        assert read_splits().items() > before.items()
    splits_by_group = defaultdict(set)
    for name, video_splits in read_splits().items():
        splits_by_group[paths[name]].add((video_splits["official"], video_splits["grouped"]))
    assert {len(video_splits) for video_splits in splits_by_group.values()} == {1}
    assert len(set().union(*splits_by_group.values())) == 3


def test_adding_groups_removes_no_video_from_training(write_videos):
    write_videos(*make_paths("real", range(10)))
    run_extract(*DATASET_OPTIONS)
    trained = {video.id for video in FaceDataset("store", "train").videos}
    rows = (f"real/r{number}.mp4,real,{number % 5}\n" for number in range(10))
    Path("tree/videos.csv").write_text("path,label,group\n" + "".join(rows))
    assert "join the rest of their group" in run_extract(*DATASET_OPTIONS).stderr
    assert trained < {video.id for video in FaceDataset("store", "train").videos}
    assert all(
        read_splits()[f"real/r{n}.mp4"]["official"] == read_splits()[f"real/r{n + 5}.mp4"]["official"]
        for n in range(5)
    )


def test_prune_frees_space_of_superseded_faces(write_videos):
    write_videos(*make_paths("real", range(9)))
    run_extract(*DATASET_OPTIONS)
    write_face_video(Path("tree/real/r0.mp4"), start=9)
    Path("tree/real/r1.mp4").unlink()
    run_extract(*DATASET_OPTIONS)
    assert "with 20 faces" in run_ffkit("verify", "store").stdout
    expected = [face for face in read_pixels() if face[0] != "real/r1.mp4"]
    old_files = {path: path.read_bytes() for path in Path("store").glob("shard-*")}
    run_extract(*DATASET_OPTIONS, "--prune")
    assert "with 16 faces" in run_ffkit("verify", "store").stdout
    assert read_pixels() == expected
    Path("store/catalogue.jsonl.gz").unlink()
    assert read_pixels() == expected
    for path, content in old_files.items():  # as if it had been killed before it deleted them
        path.write_bytes(content)
    assert read_pixels() == expected


def test_partial_copy_is_rejected_and_partial_move_is_accepted(write_videos):
    write_videos("tree/real/a.mp4", "tree/real/b.mp4", "tree/fake/c.mp4")
    run_extract(*DATASET_OPTIONS)
    shutil.copytree("tree/real", "reals/real")
    assert (
        "lacks some, such as fake/c.mp4"
        in run_extract("--dataset", "folder", "--root", "reals", status=2).stderr
    )
    shutil.rmtree("tree")
    run_extract("--dataset", "folder", "--root", "reals")
    run_extract()
    assert len(Store("store").videos) == 3


def test_duplicate_files_get_same_splits_after_interrupted_job(write_videos):
    write_videos("tree/real/0.mp4")
    for number in range(1, 12):
        shutil.copy("tree/real/0.mp4", f"tree/real/{number}.mp4")
    run_ffkit("extract", "--out", "uninterrupted", *DATASET_OPTIONS, *SMALL_OPTIONS)
    run_extract(*DATASET_OPTIONS, "--per-class", 1)
    run_extract(*DATASET_OPTIONS)
    assert read_splits() == read_splits("uninterrupted")


def test_faces_of_deleted_batch_stay_until_pruned(write_videos):
    for batch in range(2):
        shutil.rmtree("tree", ignore_errors=True)
        write_videos(f"tree/{batch}.mp4")
        Path("tree/videos.csv").write_text(f"path,label\n{batch}.mp4,real\n")
        run_extract(*DATASET_OPTIONS)
    run_extract()
    assert [(video.id, video.face_count) for video in Store("store").videos] == [("0.mp4", 2), ("1.mp4", 2)]
    run_extract("--prune")
    assert [video.id for video in Store("store").videos] == ["1.mp4"]
