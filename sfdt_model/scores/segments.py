"""Localisation in time: from one person's face scores to the intervals that are classified as fake.

Each sample contributes evidence: its log-odds above the threshold, clipped, times its duration. A segment is an
interval whose evidence exceeds a penalty. The penalty grows with the video's duration, because a longer video has
more chance peaks, up to a limit that two seconds of confident scores exceed.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

MAX_LOG_ODDS = 3.0
"""The limit of a sample's log-odds relative to the threshold, so that one outlier cannot form a segment."""
PENALTY_PER_LOG_SECOND, MIN_PENALTY, MAX_PENALTY = 0.8, 2.0, 4.5
_MAX_SAMPLE_SECONDS = 2.0
_MAX_ABSENCE_SECONDS = 1.0
"""A segment is split where the person is absent for longer."""
_FULL_COVERAGE = 0.8
"""A person who is visible for this fraction of the video is fake if their mean score reaches the threshold."""
_EPSILON = 1e-12


class Interval(NamedTuple):
    start: float
    end: float
    score: float
    """The mean of its face scores, and at least the threshold."""


def to_log_odds(scores: ArrayLike) -> np.ndarray:
    clipped = np.clip(np.asarray(scores, np.float64), _EPSILON, 1 - _EPSILON)
    return np.log(clipped / (1 - clipped))


def to_probability(log_odds: float) -> float:
    return math.exp(-np.logaddexp(0, -log_odds))


@dataclass(frozen=True)
class ScoreSeries:
    """One person's scores in order of time. Sample i represents the seconds from `starts[i]` to `ends[i]`."""

    starts: np.ndarray
    ends: np.ndarray
    scores: np.ndarray
    video_seconds: float
    """The duration for which the video shows any face."""

    @classmethod
    def from_timestamps(cls, seconds: ArrayLike, scores: ArrayLike, video_seconds: float = 0) -> Self:
        """Let each sample last until the next, and at most twice the median interval."""
        order = np.argsort(seconds, kind="stable")
        starts = np.asarray(seconds, np.float64)[order]
        typical = float(np.median(np.diff(starts))) if len(starts) > 1 else 0.0
        durations = np.minimum(np.diff(starts, append=starts[-1:] + typical), 2 * typical)
        total_seconds = max(video_seconds, float(durations.sum()))
        return cls(starts, starts + durations, np.asarray(scores, np.float64)[order], total_seconds)

    def find_segments(self, threshold: float) -> list[Interval]:
        """Return the disjoint intervals that maximise the total evidence minus one penalty each."""
        if not len(self.scores) or not self.has_segment(threshold):
            return []
        ranges = _find_best_ranges(self._compute_evidence(threshold), self._get_penalty())
        is_after_absence = np.append(False, self.starts[1:] - self.ends[:-1] > _MAX_ABSENCE_SECONDS)
        return [
            Interval(
                float(self.starts[part[0]]),
                float(self.ends[part[-1]]),
                max(float(self.scores[part].mean()), threshold),
            )
            for rows in ranges or [np.arange(len(self.scores))]
            for part in np.split(rows, np.flatnonzero(is_after_absence[rows[1:]]) + 1)
            if self.scores[part].max() >= threshold
        ]

    def has_segment(self, threshold: float) -> bool:
        totals = np.append(0, self._compute_evidence(threshold).cumsum())
        if (totals - np.minimum.accumulate(totals)).max() > self._get_penalty():
            return True
        # The whole of a video is no chance peak, so its penalty is 0.
        visible_seconds = (self.ends - self.starts).sum()
        coverage = visible_seconds / (_FULL_COVERAGE * self.video_seconds) if self.video_seconds else 1
        is_sufficient = max(totals[-1], 0) >= self._get_penalty() * (1 - coverage)
        return bool(is_sufficient and self.scores.mean() >= threshold)

    def compute_peak_score(self) -> float:
        """Return the highest threshold that gives a segment. For constant scores over a whole video, their mean."""
        mean = float(self.scores.mean())
        low, high = to_log_odds([0, 1]).tolist()
        for _ in range(32):
            middle = (low + high) / 2
            low, high = (middle, high) if self.has_segment(to_probability(middle)) else (low, middle)
        return max(to_probability(low), mean if self.has_segment(mean) else 0.0)

    def _compute_evidence(self, threshold: float) -> np.ndarray:
        log_odds = np.clip(to_log_odds(self.scores) - to_log_odds(threshold), -MAX_LOG_ODDS, MAX_LOG_ODDS)
        return log_odds * np.minimum(self.ends - self.starts, _MAX_SAMPLE_SECONDS)

    def _get_penalty(self) -> float:
        return min(max(PENALTY_PER_LOG_SECOND * math.log1p(self.video_seconds), MIN_PENALTY), MAX_PENALTY)


def find_segments(seconds: ArrayLike, scores: ArrayLike, threshold: float = 0.5) -> list[Interval]:
    """Find the intervals in which one person is classified as fake, as `ffkit predict` does.

    Args:
        seconds: The time of each face.
        scores: The score of each face, from 0 to 1.
        threshold: The score that separates real from fake.

    Returns:
        The `start`, `end` and `score` of each interval, in order of time.
    """
    return ScoreSeries.from_timestamps(seconds, scores).find_segments(threshold)


def _find_best_ranges(evidence: np.ndarray, penalty: float) -> list[np.ndarray]:
    """Run the Viterbi algorithm over the states real and fake, and return the indices of each fake range."""
    # `advantages[i]` is the best total that ends at i in the fake state, minus the best that ends in the real state.
    advantages, advantage = [], -penalty
    for value in evidence.tolist():
        advantage = min(max(advantage, -penalty), 0) + value
        advantages.append(advantage)
    is_fake = np.zeros(len(evidence) + 1, bool)
    for index in reversed(range(len(evidence))):
        is_fake[index] = advantages[index] > (-penalty if is_fake[index + 1] else 0)
    edges = np.flatnonzero(np.diff(is_fake, prepend=False)).reshape(-1, 2)
    return [np.arange(start, stop) for start, stop in edges]
