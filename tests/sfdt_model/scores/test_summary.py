"""Metrics and confidence intervals, against independent references."""

import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sfdt_model import VideoScores, compare, read_scores, summarise, write_scores
from tests.sfdt_model.scores.support import make_groups, make_videos, sample_logits, score_lists
from tests.sfdt_model.support import run_ffkit_json
from tests.support import require_module, run_ffkit


@given(score_lists, score_lists)
def test_metrics_match_scikit_learn_with_ties(reals, fakes):
    reference, optimize = require_module("sklearn.metrics"), require_module("scipy.optimize")
    videos = make_videos(reals, fakes)
    summary = summarise(videos, resamples=0)
    by_frame = [(video.label, score) for video in videos for score in video.scores]
    for metrics, pairs in ((summary.frame, by_frame), (summary.video, [(v.label, v.score) for v in videos])):
        labels, scores = map(np.array, zip(*pairs, strict=True))
        assert metrics.accuracy == pytest.approx(reference.accuracy_score(labels, scores >= 0.5))
        assert metrics.balanced_accuracy == pytest.approx(
            reference.balanced_accuracy_score(labels, scores >= 0.5)
        )
        assert metrics.auc == pytest.approx(reference.roc_auc_score(labels, scores))
        assert metrics.ap == pytest.approx(reference.average_precision_score(labels, scores))
        roc = reference.roc_curve(labels, scores)[:2]
        eer = optimize.bisect(lambda rate, roc=roc: 1 - rate - np.interp(rate, *roc), 0, 1)
        assert metrics.eer == pytest.approx(eer, abs=1e-9)
        fpr, tpr, _ = reference.roc_curve(labels, scores, drop_intermediate=False)
        assert metrics.tpr_at_1pct_fpr == pytest.approx(tpr[fpr <= 0.01].max())
        assert metrics.fpr == pytest.approx(1 - reference.recall_score(labels, scores >= 0.5, pos_label=0))


@pytest.mark.parametrize("decimals", [1, 6])
def test_low_fpr_and_calibration_metrics_match_scikit_learn(decimals):
    reference, calibration = require_module("sklearn.metrics"), require_module("sklearn.calibration")
    logits = sample_logits(np.random.default_rng(0), 700, gap=2)
    videos = [replace(video, scores=video.scores.round(decimals)) for video in make_groups(logits)]
    labels, scores = np.transpose([(video.label, video.score) for video in videos])
    metrics = summarise(videos).video
    fpr, tpr, _ = reference.roc_curve(labels, scores, drop_intermediate=False)
    assert metrics.tpr_at_1pct_fpr == pytest.approx(tpr[fpr <= 0.01].max())
    assert decimals == 1 or 0 < metrics.intervals["tpr_at_1pct_fpr"][0] < metrics.tpr_at_1pct_fpr
    fractions, means = calibration.calibration_curve(labels, scores, n_bins=10, strategy="uniform")
    _, counts = np.unique(np.digitize(scores, np.linspace(0, 1, 11)[1:-1], right=True), return_counts=True)
    assert metrics.ece == pytest.approx(np.average(np.abs(fractions - means), weights=counts))
    assert (
        summarise([replace(v, scores=100 * v.scores) for v in videos], threshold=50, resamples=0).video.ece
        is None
    )


def test_faceless_score_applies_to_video_metrics_only():
    write_scores("scores.csv", make_videos([[0.1], [0.6], []], [[0.4, 0.4], [0.9]]))
    default, result = (
        run_ffkit_json("score", "scores.csv", *options) for options in ((), ("--faceless-score", 0.5))
    )
    assert (default["video"]["auc"], result["video"]["auc"]) == pytest.approx((3 / 4, 4 / 6))
    assert (result["frame"], result["real_videos"], result["videos_without_face"]) == (default["frame"], 3, 1)


def test_intervals_resample_videos_and_match_normal_approximation():
    is_correct = np.arange(200) % 5 > 0
    copied_faces = make_videos(
        [[0.9 - 0.8 * correct] * 30 for correct in is_correct],
        [[0.1 + 0.8 * correct] * 30 for correct in is_correct],
    )
    summary = summarise(copied_faces)
    margin = 1.96 * np.sqrt(0.8 * 0.2 / 400)
    assert summary.frame.intervals["accuracy"] == pytest.approx((0.8 - margin, 0.8 + margin), abs=0.006)
    assert summary.frame.intervals["auc"] == pytest.approx(summary.video.intervals["auc"])


def test_duplicated_fakes_do_not_narrow_interval():
    scores = sample_logits(np.random.default_rng(0), 100)
    copies = scores[:, [0, 1, 1, 1, 1]]
    base_width, grouped_width, ungrouped_width = (
        np.ptp(summarise(videos).video.intervals["auc"])
        for videos in (
            make_groups(scores),
            make_groups(copies, methods="abcd"),
            make_groups(copies, methods="abcd", grouped=False),
        )
    )
    assert grouped_width == pytest.approx(base_width, rel=0.12) and ungrouped_width < 0.9 * base_width


def test_auc_interval_matches_delong():
    scores = sample_logits(np.random.default_rng(0), 3000)
    reals, fakes = scores[:, 0, 0], scores[:, 1, 0]
    wins = fakes[:, None] > reals
    error = np.sqrt((wins.mean(axis=0).var() + wins.mean(axis=1).var()) / 3000)
    expected = wins.mean() - 1.96 * error, wins.mean() + 1.96 * error
    assert summarise(make_groups(scores)).video.intervals["auc"] == pytest.approx(expected, abs=0.3 * error)


def test_too_few_groups_give_no_interval():
    write_scores("few.csv", make_groups(sample_logits(np.random.default_rng(0), 4, faces=32)))
    assert run_ffkit_json("score", "few.csv")["frame"]["intervals"] == {}
    assert "requires 5 groups" in run_ffkit("score", "few.csv").stdout
    assert compare("few.csv", "few.csv").video["auc"].p_value is None


def test_perfect_score_has_nonzero_interval_width():
    lower_bounds = [
        summarise(make_groups(sample_logits(np.random.default_rng(0), n, gap=20))).video.intervals["auc"][0]
        for n in (5, 300)
    ]
    assert lower_bounds[0] < 0.8 and lower_bounds[1] == pytest.approx(1 - 3 / 300 / 2, abs=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_printed_estimate_is_inside_printed_interval(seed):
    write_scores(
        "s.csv", make_groups(sample_logits(np.random.default_rng(seed), 5 + seed, gap=seed * 2, faces=3))
    )
    cells = re.findall(r"([\d.]+) \(([\d.]+)-([\d.]+)\)", run_ffkit("score", "s.csv").stdout)
    assert len(cells) == 12 and all(float(low) <= float(value) <= float(high) for value, low, high in cells)


people_scores = st.lists(
    st.lists(st.sampled_from([0, 0.25, 0.5, 0.75, 1]), min_size=1, max_size=3), min_size=1, max_size=3
)


@given(st.lists(people_scores, min_size=2, max_size=5))
def test_metrics_use_top_person_in_any_row_order(videos):
    scored = [
        VideoScores(
            video=str(number),
            label=number % 2,
            frames=[frame for person in people for frame in range(len(person))],
            tracks=[track for track, person in enumerate(people) for _ in person],
            scores=np.concatenate(people).astype(float),
        )
        for number, people in enumerate(videos)
    ]
    summary, top_scores = summarise(scored, resamples=5), [max(map(np.mean, people)) for people in videos]
    wins = [(fake > real) + (fake == real) / 2 for real in top_scores[::2] for fake in top_scores[1::2]]
    assert summary.video.auc == pytest.approx(np.mean(wins))

    write_scores("scores.csv", scored)
    header, *rows = Path("scores.csv").read_text().splitlines()
    random.Random(0).shuffle(rows)
    Path("scores.csv").write_text("\n".join([header, *rows]))
    assert summarise(read_scores("scores.csv"), resamples=5) == summary
