"""Confidence intervals and p-values from a cluster bootstrap.

A real video and its fakes are not independent, and nor are a video's faces, so whole groups are resampled.
"""

from functools import cache, lru_cache
from math import sqrt
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from ffkit.core.records import REAL

RESAMPLE_COUNT = 1000
SIGNIFICANCE = 0.05
MIN_GROUPS_PER_CLASS = 5
"""The minimum number of groups per class for a confidence interval."""
_MAX_BLOCK_COUNT = 1000


class Bootstrap:
    """A seeded, stratified resampling of video groups.

    The strata are groups of reals, of fakes and of both, so every sample has both classes. A large stratum is pooled
    at random into blocks, which gives the same variance at a lower cost.

    Args:
        labels: Each video's label.
        groups: Each video's group.
        resamples: The number of bootstrap samples.
    """

    def __init__(self, labels: np.ndarray, groups: ArrayLike, resamples: int = RESAMPLE_COUNT):
        # Groups are numbered by first occurrence, so that the samples do not depend on their names.
        _, first_indices, inverse = np.unique(groups, return_index=True, return_inverse=True)
        group_indices = first_indices.argsort().argsort()[inverse]
        has_label = np.zeros((len(first_indices), 2), bool)
        has_label[group_indices, labels] = True
        self.group_count = int(min(count for count in has_label.sum(axis=0) if count))
        """Of the class with fewer groups."""
        self.real_group_count = int(has_label[:, REAL].sum())
        self.has_intervals = resamples > 0 and self.group_count >= MIN_GROUPS_PER_CLASS

        rng, strata = np.random.default_rng(0), has_label @ (1, 2)
        block_indices = np.zeros(len(has_label), np.int64)
        self.draws = np.zeros((resamples, 0), np.float32)
        """How many times each sample (row) draws each block (column)."""
        for stratum in np.unique(strata):
            members = rng.permutation(np.flatnonzero(strata == stratum))
            count = min(len(members), _MAX_BLOCK_COUNT)
            block_indices[members] = self.draws.shape[1] + np.arange(len(members)) % count
            self.draws = np.hstack([self.draws, _draw_blocks(count, resamples, seed=int(stratum))])
        self.block_indices = block_indices[group_indices]

    def compute_interval(
        self,
        value: float,
        samples: np.ndarray,
        baseline: float = 0.5,
        minimum: float = 0,
        alpha: float = SIGNIFICANCE,
    ) -> tuple[float, float]:
        """Compute Hesterberg's expanded percentile interval. The plain one is too narrow for few groups.

        Resampling cannot draw an unobserved error, so a perfect score would have a zero-width interval. The interval
        therefore also covers a share of groups that went unobserved with probability `alpha` (the rule of three) and
        is scored at `baseline`. It is clipped to the metric's range, from `minimum` to 1.
        """
        count = self.group_count
        tail = NormalDist().cdf(-sqrt(count / (count - 1)) * _compute_critical_t(count - 1))
        percentiles = np.quantile(samples, (tail, 1 - tail))
        # Samples are biased against the estimate as the estimate is against the true value, notably for AP.
        corrected = percentiles - 2 * (samples.mean() - value)
        bounds = [*percentiles, *corrected, value + (1 - alpha ** (1 / count)) * (baseline - value)]
        return float(min(value, max(minimum, min(bounds)))), float(max(value, min(1, max(bounds))))

    def compute_t_test(
        self,
        difference: float,
        samples: np.ndarray,
        other_variance: float = 0,
        bounds: tuple[float, float] = (-1, 1),
    ) -> tuple[tuple[float, float], float]:
        """Return a difference's interval and two-sided p-value, by Student's t on the bootstrap standard error.

        The interval is clipped to `bounds`, the range of possible differences.
        """
        degrees_of_freedom = self.group_count - 1
        standard_error = sqrt(self.group_count / degrees_of_freedom * samples.var() + other_variance)
        margin = _compute_critical_t(degrees_of_freedom) * standard_error
        if standard_error > 1e-12:
            p_value = float(np.interp(abs(difference) / standard_error, *_tabulate_t(degrees_of_freedom)))
        else:  # the difference is equal in all groups, so use the sign test
            p_value = 1.0 if abs(difference) < 1e-12 else 2.0**-degrees_of_freedom
        low, high = np.clip((difference - margin, difference + margin), *bounds).tolist()
        return (min(difference, low), max(difference, high)), p_value


@lru_cache(4)
def _draw_blocks(block_count: int, resamples: int, seed: int) -> np.ndarray:
    """Return how many times each sample draws each block. Cached, because every method has the same reals."""
    probabilities = np.full(block_count, 1 / block_count)
    return np.random.default_rng(seed).multinomial(block_count, probabilities, resamples).astype(np.float32)


def _tabulate_t(degrees_of_freedom: int) -> tuple[np.ndarray, np.ndarray]:
    """Return values of Student's t and their two-sided p-values, without depending on SciPy."""
    edges = np.r_[0, np.geomspace(1e-3, 1e4, 8000)]
    density = (1 + ((edges[1:] + edges[:-1]) / 2) ** 2 / degrees_of_freedom) ** (
        -(degrees_of_freedom + 1) / 2
    )
    tails = np.cumsum((density * np.diff(edges))[::-1])[::-1]
    return edges[:-1], tails / tails[0]


@cache
def _compute_critical_t(degrees_of_freedom: int) -> float:
    values, p_values = _tabulate_t(degrees_of_freedom)
    return float(np.interp(-SIGNIFICANCE, -p_values, values))
