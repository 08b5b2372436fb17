"""Training datasets, overlap and output directories are identified by content, not by path."""

import json
import shutil
from pathlib import Path
from zlib import crc32

import numpy as np
import pytest
from msgspec.structs import replace

from ffkit.statistics.split_leakage import count_leakage
from tests.sfdt_model.scores.support import write_table
from tests.sfdt_model.support import QUICK_OPTIONS, make_marked_video, run_ffkit_json
from tests.stores import write_store
from tests.support import require_module, run_ffkit

require_module("torch")

SPLITS = {"a": "train", "b": "train", "c": "val", "d": "test"}


def make_videos(prefix, groups="abcd", **fields):
    """A real and a fake in each group. The official scheme would test on training videos."""
    return [
        make_marked_video(
            f"{group}{label}.mp4",
            label,
            None,
            splits={"grouped": SPLITS[group], "official": "test"},
            **{"target": f"folder-{prefix}/{group}"} | fields,
        )
        for group in groups
        for label in (0, 1)
    ]


def add_hashes(videos, noise=0):
    """The first letter of a video's name determines its footage. `noise` flips bits, as re-encoding does."""
    for faces in videos:
        hashes = np.random.default_rng(crc32(faces.video.id[0].encode())).integers(0, 256, (4, 32), np.uint8)
        hashes[:, 0] &= 0x7F
        hashes[:, 5] ^= noise
        faces.columns = {"frame_hash": hashes}
    return videos


def make_copies(groups="abcdef", **fields):
    """Renamed and re-encoded videos without groups, in splits that ffkit drew. Only those of `e` are in test."""
    videos = [
        make_marked_video(
            f"{group}-copy{label}.mp4",
            label,
            "test" if group == "e" else "train",
            target=f"folder-22222222/{group}{label}",
            **{"group_known": False, "drawn_among": ("train", "val", "test")} | fields,
        )
        for group in groups
        for label in (0, 1)
    ]
    return add_hashes(videos, noise=0xFF)


@pytest.fixture(scope="module")
def grouped_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("identity")
    store = write_store(directory / "store", add_hashes(make_videos("11111111")))
    run_ffkit(
        "train", store, *QUICK_OPTIONS, "--epochs", 1, "--scheme", "grouped", "--out", directory / "run"
    )
    return directory / "run"


@pytest.fixture
def run(grouped_run, monkeypatch):
    monkeypatch.setattr("sfdt_model.evaluation.evaluator.plot_roc", lambda *_: None)  # drawing is slow
    return shutil.copytree(grouped_run, "run")


@pytest.mark.parametrize("prefix", ["11111111", "22222222"])
def test_moved_directory_is_still_training_dataset(run, prefix):
    store = write_store(Path("moved"), make_videos(prefix, root="/elsewhere"))
    result = run_ffkit_json("eval", run, store)
    assert (result["scheme"], result["video"]["count"]) == ("grouped", 2)
    all_splits = run_ffkit_json("eval", run, store, "--split", "all")
    assert all_splits["overlap"] == {"trained_on": 6, "target_trained_on": 0, "left_out": 6, "unknown": 2}


def test_directory_with_few_training_videos_is_other_dataset(run):
    result = run_ffkit_json("eval", run, write_store(Path("few"), make_videos("22222222", "ad")))
    assert (result["scheme"], result["overlap"]["left_out"]) == ("official", 2)


def test_copy_of_training_video_marks_its_group_in_any_split(run):
    copy = make_marked_video("a0.mp4", 0, "train", target="folder-22222222/renamed")
    fake = make_marked_video("new.mp4", 1, "test", target="folder-22222222/renamed")
    result = run_ffkit_json(
        "eval", run, write_store(Path("other"), [copy, fake, *make_videos("22222222", "d")])
    )
    assert result["overlap"] == {"trained_on": 0, "target_trained_on": 1, "left_out": 1, "unknown": 2}


def test_unseen_directory_is_evaluated_whole_without_training_footage(run):
    store = write_store(Path("copies"), make_copies())
    result = run_ffkit_json("eval", run, store)
    assert result["overlap"] == {"trained_on": 0, "target_trained_on": 6, "left_out": 6}
    assert (result["split"], result["scheme"], result["video"]["count"]) == ("all", "drawn", 6)
    output = run_ffkit("eval", run, store, "--split", "test").output
    assert "1 real and 1 fake" in output and "nor on their footage" in output and "official" not in output
    pooled = write_store(Path("listed"), make_videos("33333333", "d", digest="new"))
    assert run_ffkit_json("eval", run, store, pooled, "--pool")["video"]["count"] == 8


def test_run_without_hashes_reports_unknown_overlap(run):
    seen = json.loads(Path(run, "seen.json").read_text())
    del seen["frame_hashes"]
    Path(run, "seen.json").write_text(json.dumps(seen))
    assert run_ffkit_json("eval", run, write_store(Path("copies"), make_copies()))["overlap"]["unknown"] == 12


def test_score_recognises_training_footage_in_other_store():
    training, copies = add_hashes(make_videos("11111111")), make_copies()
    write_table("video,label,score", [(faces.video.id, faces.video.label, 0.5) for faces in copies[:-1]])
    stores = write_store(Path("copies"), copies), write_store(Path("training"), training)
    result = run_ffkit_json("score", "scores.csv", stores[0], "--trained-on", f"{stores[1]}:train:grouped")
    assert result["overlap"] == {"trained_on": 0, "target_trained_on": 4, "left_out": 4}
    assert result["missing_test_videos"] == 1


def test_overlap_is_unknown_without_groups(run):
    videos = [
        make_marked_video(
            f"{n}.mp4", n % 2, "test" if n < 2 else "train", target=f"folder-3/{n}", group_known=False
        )
        for n in range(4)
    ]
    output = run_ffkit("eval", run, write_store(Path("loose"), videos)).stdout
    assert "is unknown for 2 videos" in output and "nor on their footage" not in output
    assert str(count_leakage(faces.video for faces in videos)).startswith("unknown for 2 of 2 test videos")


@pytest.mark.parametrize(("command", "expected"), [("eval", "folder-test"), ("explain", "folder")])
def test_stores_of_same_name_get_separate_outputs(run, command, expected, monkeypatch):
    monkeypatch.setattr("sfdt_model.explanations.explainer.draw_pictures", lambda *_: [])  # drawing is slow

    def get_output_name(store):
        result = run_ffkit_json(command, run, store)
        return Path(result["out"]).name if command == "eval" else Path(result["page"]).parent.name

    write_store(Path("one/folder"), make_videos("22222222", "d"))
    write_store(Path("two/folder"), make_videos("22222222", "d", faces=3))
    assert [get_output_name("one/folder"), get_output_name("two/folder"), get_output_name("one/folder")] == [
        expected,
        f"{expected}-2",
        expected,
    ]
    if command == "eval":
        assert get_output_name(shutil.move("two", "moved") + "/folder") == f"{expected}-2"
        shutil.rmtree("one")
        assert (
            get_output_name(write_store(Path("one/folder"), make_videos("33333333", "d"))) == f"{expected}-3"
        )


def test_groups_of_other_directory_leave_overlap_unknown(run):
    store = write_store(Path("other"), make_videos("22222222", digest="", group_known=True))
    assert run_ffkit_json("eval", run, store)["overlap"]["unknown"] == 8


def test_training_video_in_test_split_excludes_its_group(run):
    videos = make_videos("11111111")
    videos[0].video = replace(videos[0].video, splits={"grouped": "test"})
    videos[1].video = replace(videos[1].video, splits={"grouped": "test"}, digest="never seen")
    result = run_ffkit_json("eval", run, write_store(Path("resplit"), videos))
    assert (result["overlap"]["left_out"], result["video"]["count"]) == (2, 2)


def test_val_split_that_serves_as_test_is_reported(run):
    store = write_store(Path("ffiw"), [make_marked_video("source/val/0.mp4", 0, "test", dataset="ffiw")])
    assert "are the dataset's val split" in run_ffkit("eval", run, store).stdout
