"""Videos with several people: the video's score is the highest per-person mean."""

import csv
from pathlib import Path

import numpy as np
import pytest

from tests.sfdt_model.support import QUICK_OPTIONS, make_marked_video, make_marked_videos, run_ffkit_json
from tests.stores import make_synthetic_video, write_store
from tests.support import require_module, run_ffkit

require_module("torch")

from sfdt_model import load_run, read_scores  # noqa: E402


def make_multi_person_video(name, label, split, people):
    """`people` flags the persons with the fake marker. Person n has 3 + n faces."""
    parts = [make_marked_video(f"{name}{n}", marked, split, faces=3 + n) for n, marked in enumerate(people)]
    images = np.concatenate([part.images for part in parts])
    video = make_synthetic_video(name, label=label, split=split, images=images, people=len(people))
    video.rows["track"] = np.repeat(range(len(parts)), [len(part.rows) for part in parts])
    video.rows["frame"] = np.concatenate([part.rows["frame"] for part in parts])
    video.rows["box"] += 300 * video.rows["track"][:, None] * np.array([1, 0, 1, 0])
    return video


def compute_person_means(run, video):
    scores, tracks = load_run(run, "cpu").score(video.images), video.rows["track"]
    return [scores[tracks == track].mean() for track in np.unique(tracks)]


def test_eval_and_score_use_top_person(run):
    videos = [
        make_multi_person_video("fake.mp4", 1, "test", [0, 1, 0]),
        make_multi_person_video("real.mp4", 0, "test", [0, 0]),
    ]
    result = run_ffkit_json("eval", run, write_store(Path("store"), videos), "--device", "cpu")
    path, means = Path(result["out"], "scores.csv"), [compute_person_means(run, video) for video in videos]
    assert [video.score for video in read_scores(path)] == pytest.approx(list(map(max, means)))
    assert result["frame"]["count"] == 4 + 3 + np.argmax(means[1])
    with path.open() as file:
        assert "".join(row["track"] for row in csv.DictReader(file)) == "000111122222" + "0001111"
    rescored = run_ffkit_json("score", path)
    assert rescored == {name: result[name] for name in rescored}


def test_validation_uses_top_person():
    val = [
        make_multi_person_video("fake.mp4", 1, "val", [0, 1, 0]),
        make_multi_person_video("real.mp4", 0, "val", [0]),
    ]
    store = write_store(Path("store"), make_marked_videos("train", 4) + val)
    best = run_ffkit_json("train", store, *QUICK_OPTIONS, "--epochs", 1, "--out", "run")["best"]
    fake, real = (load_run("run", "cpu").score(video.images) for video in val)
    top_scores = max(fake[:3], fake[3:7], fake[7:], key=np.mean)
    assert best["val_loss"] == pytest.approx(-(np.log(top_scores).mean() + np.log(1 - real).mean()) / 2)


def test_explain_shows_top_person(run):
    store = write_store(Path("store"), [make_multi_person_video("a.mp4", 1, "test", [1, 0, 0])])
    assert [(face["track"], face["frame"]) for face in run_ffkit_json("explain", run, store)["faces"]] == [
        (0, 10)
    ]


def test_training_reports_excluded_multi_person_fakes():
    unusable = [
        make_multi_person_video("two.mp4", 1, "train", [0, 1]),
        make_marked_video("faceless.mp4", 1, "train", faces=0),
    ]
    pair, val = make_marked_videos("train", 1), make_marked_videos("val", 1)
    log = run_ffkit(
        "train", write_store(Path("some"), pair + val + unusable), *QUICK_OPTIONS, "--epochs", 1
    ).stderr
    assert "8 training" in log and "Fake videos left out of training: 1." in log
    error = run_ffkit(
        "train", write_store(Path("all"), pair[:1] + val + unusable), *QUICK_OPTIONS, status=2
    ).stderr
    assert "several people" in error
