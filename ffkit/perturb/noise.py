"""Fast Gaussian noise by table lookup.

Each value uses 16 new random bits to index 65,536 equiprobable quantiles. Values are therefore independent, but the
tails end at 4.3 standard deviations.
"""

from collections.abc import Sequence
from functools import cache
from statistics import NormalDist

import cv2
import numpy as np

_QUANTILE_COUNT = 1 << 16
_BAND_PIXELS = 1 << 13  # keeps the floating-point intermediates in the CPU cache


def add_gaussian_noise(pixels: np.ndarray, matrix: np.ndarray, seed: Sequence[int]) -> np.ndarray:
    """Add three standard normal values to each pixel, mixed by the 3x4 `matrix`, and clip."""
    rng, noisy = np.random.SFC64(seed), np.empty(pixels.shape, np.uint8)
    band_height = max(1, _BAND_PIXELS // pixels.shape[1])
    for top in range(0, len(pixels), band_height):
        band = pixels[top : top + band_height]
        indices = rng.random_raw(band.size // 4 + 1).view(np.uint16)[: band.size]
        normal = _build_quantiles().take(indices, mode="wrap").reshape(band.shape)  # no bounds check
        cv2.add(band, cv2.transform(normal, matrix), noisy[top : top + band_height], dtype=cv2.CV_8U)
    return noisy


@cache
def _build_quantiles() -> np.ndarray:
    probabilities = (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT
    return np.array(list(map(NormalDist().inv_cdf, probabilities.tolist())), np.float32)
