"""Paired differences, and `ffkit compare`."""

from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from ffkit.statistics.bootstrap import Bootstrap
from sfdt_model import compare, summarise, write_scores
from sfdt_model.scores import matching
from sfdt_model.scores.comparison import compute_differences
from tests.sfdt_model.scores.support import make_groups, make_videos, sample_logits, write_table
from tests.sfdt_model.support import run_ffkit_json
from tests.support import require_module, run_ffkit


@pytest.mark.parametrize("groups", [5, 12, 400])
def test_paired_test_matches_students_t(groups):
    stats, rng = require_module("scipy.stats"), np.random.default_rng(groups)
    gains = rng.normal(0.002, 0.02, groups)
    bootstrap = Bootstrap(np.zeros(groups, int), range(groups), 20_000)
    samples = bootstrap.draws[:, bootstrap.block_indices] @ gains / groups
    interval, p_value = bootstrap.compute_t_test(gains.mean(), samples)
    expected = stats.ttest_1samp(gains, 0)
    assert p_value == pytest.approx(expected.pvalue, abs=0.01)
    assert np.ptp(interval) == pytest.approx(np.ptp(expected.confidence_interval()), rel=0.02)


def test_paired_test_detects_gain_inside_unpaired_interval():
    scores = sample_logits(rng := np.random.default_rng(0), 100)
    a, b = make_groups(scores + 0.1 * sample_logits(rng, 100, gap=2)), make_groups(scores)
    assert summarise(a).video.intervals["auc"][0] < summarise(b).video.auc
    assert compute_differences([a], [b], "video")["auc"].p_value < 0.001
    assert compute_differences([a], [b], "video", other_variance=0.05**2)["auc"].p_value > 0.05
    assert compute_differences([a], [a], "video")["auc"].p_value == 1


def test_ap_difference_interval_contains_only_possible_values():
    labels = np.repeat([0, 1], [5, 100])
    a, b = (make_videos(scores[:5, None], scores[5:, None]) for scores in (labels, np.linspace(1, 0, 105)))
    result = compute_differences([a], [b], "video", other_variance=0.01)["ap"]
    worst_ap = np.mean(np.arange(1, 101) / np.arange(6, 106))
    assert (result.difference, result.interval[1]) == pytest.approx((1 - worst_ap, 1 - worst_ap))


def test_compare_matches_videos_across_path_formats():
    reference, rng = require_module("sklearn.metrics"), np.random.default_rng(0)
    a, b = (
        make_groups(sample_logits(rng, 12, gap)[:, [0, 1, 1]], methods=("swap", "reenact")) for gap in (3, 0)
    )
    write_scores("a.csv", a[3:])
    rows = [f"C:\\data\\{video.video[:-4]},{video.label},{100 * video.score}" for video in b[-2::-1]]
    Path("b.csv").write_text("\n".join(["path,label,score", *rows]))
    assert "--threshold" in run_ffkit("compare", "a.csv", "b.csv", status=2).stderr
    result = run_ffkit_json("compare", "a.csv", "b.csv", "--threshold", 0.5, "--threshold", 50)
    assert [result[key] for key in ("real_videos", "fake_videos", "only_in_a", "only_in_b")] == [11, 21, 1, 3]
    for part, methods in ((result, ("swap", "reenact")), (result["methods"]["swap"], ("swap",))):
        sides = ([video for video in side[3:-1] if video.method in ("real", *methods)] for side in (a, b))
        auc_a, auc_b = (reference.roc_auc_score([v.label for v in s], [v.score for v in s]) for s in sides)
        assert part["video"]["auc"]["difference"] == pytest.approx(auc_a - auc_b)
    reversed_result = compare("b.csv", "a.csv", thresholds=(50, None)).video["auc"]
    assert reversed_result.p_value == pytest.approx(result["video"]["auc"]["p_value"])

    write_scores("c.csv", [replace(video, video=f"other{video.video[-6:]}x") for video in a[::3]])
    assert "share no video" in run_ffkit("compare", "a.csv", "c.csv", status=2).stderr
    write_scores("d.csv", [replace(video, label=1 - video.label, digest="d") for video in a])
    assert "Conflicting labels" in run_ffkit("compare", "a.csv", "d.csv", status=2).stderr


@pytest.mark.parametrize("roots", [("", "/mnt/data/"), ("/mnt/data/", ""), ("/home/a/", "D:/sets/b/")])
def test_matching_is_linear_with_different_roots(roots, monkeypatch):
    """All videos share one file name, so comparing each pair of paths would take 300 x 300 calls."""
    is_subpath = Mock(wraps=matching._is_subpath)
    monkeypatch.setattr(matching, "_is_subpath", is_subpath)
    for path, root, order in zip(("a.csv", "b.csv"), roots, (1, -1), strict=True):
        rows = [(f"{root}{index}/video.mp4", index % 2, index / 300) for index in range(300)]
        write_table("path,label,score", rows[::order], path)
    result = compare("a.csv", "b.csv")
    assert (result.real_videos, result.fake_videos, result.video["auc"].interval) == (150, 150, (0, 0))
    assert is_subpath.call_count <= 2 * 300
