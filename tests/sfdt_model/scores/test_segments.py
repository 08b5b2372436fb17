import itertools

import numpy as np
import pytest

from sfdt_model.scores.segments import MIN_PENALTY, ScoreSeries, find_segments


def test_two_seconds_are_found_in_an_hour_of_outliers():
    seconds = np.arange(4 * 3600) / 4
    scores = np.where(np.random.default_rng(0).random(len(seconds)) < 0.05, 0.999, 0.02)
    assert find_segments(seconds, scores) == []
    scores[5996:6012] = [0.02] * 4 + [0.98] * 8 + [0.02] * 4
    assert find_segments(seconds, scores) == [(1500, 1502, pytest.approx(0.98))]


def test_segments_equal_an_exhaustive_search():
    labellings = np.array(list(itertools.product((0, 1), repeat=10)))
    penalties = MIN_PENALTY * (np.diff(labellings, prepend=0) == 1).sum(axis=1)
    for log_odds in np.random.default_rng(0).uniform(-3, 3, (30, 10)):
        if (best := labellings[np.argmax(labellings @ log_odds - penalties)]).any():
            segments = find_segments(range(10), 1 / (1 + np.exp(-log_odds)))
            assert [any(start <= t < end for start, end, _ in segments) for t in range(10)] == best.tolist()


def test_peak_score_is_the_highest_threshold_with_a_segment():
    series = ScoreSeries.from_timestamps(np.arange(80) / 4, np.repeat([0.1, 0.9, 0.3, 0.2], 20))
    peak = series.compute_peak_score()
    assert series.find_segments(peak) and not series.find_segments(peak + 1e-6)
    assert ScoreSeries.from_timestamps([0, 0.25], [0.5, 0.6]).compute_peak_score() == 0.55


def test_segment_excludes_an_absence():
    seconds = np.concatenate([np.arange(8), np.arange(40, 48)]) / 4
    assert [segment[:2] for segment in find_segments(seconds, [0.99] * 16)] == [(0, 2.25), (10, 12)]
