"""The largest difference in a rate between slices of a test set."""

from collections.abc import Mapping
from statistics import NormalDist

import numpy as np
from msgspec import Struct

from .bootstrap import SIGNIFICANCE


class RateGap(Struct, frozen=True, kw_only=True):
    gap: float
    interval: tuple[float, float]
    """A conservative 95% interval, which allows for the selection of the two extreme slices."""
    highest: str
    """The slice with the highest rate."""
    lowest: str


def compute_rate_gap(estimates: Mapping[str, tuple[float, tuple[float, float]]]) -> RateGap | None:
    """Compute the gap from each slice's rate and 95% interval. None for fewer than two slices."""
    if len(estimates) < 2:
        return None
    names = sorted(estimates, key=lambda name: estimates[name][0])
    rates, lows, highs = np.transpose([(estimates[name][0], *estimates[name][1]) for name in names])
    # Bonferroni's correction widens the intervals, so that all of them contain their rates at once.
    corrected_z, z = (NormalDist().inv_cdf(SIGNIFICANCE / 2 / count) for count in (len(names), 1))
    lows, highs = np.clip(rates + corrected_z / z * ([lows, highs] - rates), 0, 1)
    differences = (highs[:, None] - lows)[~np.eye(len(names), dtype=bool)]
    interval = max(0.0, float(lows.max() - highs.min())), float(differences.max())
    return RateGap(gap=float(rates[-1] - rates[0]), interval=interval, highest=names[-1], lowest=names[0])
