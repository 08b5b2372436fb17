"""The pixel operation of each perturbation kind, with the strengths of DeeperForensics-1.0."""

import io
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from ffkit.media.frame import Region

from .noise import add_gaussian_noise
from .patch import Patch, Size, expand_region

_RED, _GREEN, _BLUE = _LUMA = (0.299, 0.587, 0.114)
_RGB_FROM_YCBCR = np.array(
    [
        [1, 0, 2 * (1 - _RED)],
        [1, -2 * (1 - _BLUE) * _BLUE / _GREEN, -2 * (1 - _RED) * _RED / _GREEN],
        [1, 2 * (1 - _BLUE), 0],
    ]
) * (255 / 219, 255 / 224, 255 / 224)
"""Converts limited-range YCbCr differences to RGB differences."""

_TRUNCATION_OFFSET = -0.49  # an offset that turns OpenCV's rounding into the reference's truncation
_BLOCK_SIDE, _BLOCK_GREY = 8, 128
_JPEG_BLOCK_SIDE = 16


class Effect(ABC):
    def get_input_region(self, region: Region, frame_size: Size) -> Region:
        """Return the input region that `apply` requires to reproduce the whole-frame result within `region`."""
        return region

    @abstractmethod
    def apply(self, patch: Patch, seed: int) -> np.ndarray:
        """Return the perturbed pixels, without modifying `patch`."""


@dataclass(frozen=True)
class Saturation(Effect):
    factor: float

    def apply(self, patch: Patch, seed: int) -> np.ndarray:
        matrix = self.factor * np.eye(3) + (1 - self.factor) * np.array(_LUMA)
        return cv2.transform(patch.pixels, np.column_stack([matrix, [_TRUNCATION_OFFSET] * 3]))


@dataclass(frozen=True)
class Contrast(Effect):
    factor: float

    def apply(self, patch: Patch, seed: int) -> np.ndarray:
        return cv2.convertScaleAbs(patch.pixels, alpha=self.factor, beta=_TRUNCATION_OFFSET)


@dataclass(frozen=True)
class Noise(Effect):
    variance: float

    def apply(self, patch: Patch, seed: int) -> np.ndarray:
        matrix = np.column_stack([255 * math.sqrt(self.variance) * _RGB_FROM_YCBCR, [_TRUNCATION_OFFSET] * 3])
        # The seed includes the region, so that two faces in one frame get independent noise.
        return add_gaussian_noise(patch.pixels, matrix, [seed, *patch.region])


@dataclass(frozen=True)
class Blur(Effect):
    side_px: int

    def get_input_region(self, region: Region, frame_size: Size) -> Region:
        return expand_region(region, self.side_px // 2, frame_size)

    def apply(self, patch: Patch, seed: int) -> np.ndarray:
        return cv2.GaussianBlur(patch.pixels, (self.side_px, self.side_px), self.side_px / 6)


@dataclass(frozen=True)
class Pixelation(Effect):
    factor: int

    def get_input_region(self, region: Region, frame_size: Size) -> Region:
        """Expand to the pixels where the coarse and full grids align, so that sampling equals the frame's."""
        steps = (length // math.gcd(length, self._downscale(length)) for length in frame_size)
        return _align_region(expand_region(region, self.factor, frame_size), *steps)

    def apply(self, patch: Patch, seed: int) -> np.ndarray:
        size = patch.pixels.shape[1::-1]
        lengths = zip(size, patch.frame_size, strict=True)
        coarse_size = [length * self._downscale(total) // total for length, total in lengths]
        return cv2.resize(cv2.resize(patch.pixels, coarse_size), size)

    def _downscale(self, length: int) -> int:
        return max(1, length // self.factor)


@dataclass(frozen=True)
class Blocks(Effect):
    count: int

    def apply(self, patch: Patch, seed: int) -> np.ndarray:
        # Frames under 256 px get blocks too. Otherwise a lack of blocks could correlate with the label.
        count = self.count * max(1, min(patch.frame_size) // 256)
        limits = [max(1, length - _BLOCK_SIDE + 1) for length in patch.frame_size]
        starts = np.random.default_rng(seed).integers(0, limits, (count, 2)) - patch.region[:2]
        pixels = patch.pixels.copy()
        for left, top, right, bottom in np.hstack([starts, starts + _BLOCK_SIDE]).clip(min=0).tolist():
            pixels[top:bottom, left:right] = _BLOCK_GREY
        return pixels


@dataclass(frozen=True)
class Jpeg(Effect):
    quality: int

    def get_input_region(self, region: Region, frame_size: Size) -> Region:
        """Expand to the frame's block grid, with a margin because decoding interpolates chroma across blocks."""
        aligned = _align_region(expand_region(region, 2, frame_size), _JPEG_BLOCK_SIDE, _JPEG_BLOCK_SIDE)
        return expand_region(aligned, 0, frame_size)

    def apply(self, patch: Patch, seed: int) -> np.ndarray:
        file = io.BytesIO()
        Image.fromarray(patch.pixels).save(file, "JPEG", quality=self.quality, subsampling="4:2:0")
        return np.array(Image.open(file))


def _align_region(region: Region, step_x: int, step_y: int) -> Region:
    left, top, right, bottom = region
    return left - left % step_x, top - top % step_y, right + -right % step_x, bottom + -bottom % step_y


EFFECTS: dict[str, list[Effect]] = {
    "saturation": [Saturation(factor) for factor in (0.4, 0.3, 0.2, 0.1, 0)],
    "contrast": [Contrast(factor) for factor in (0.85, 0.725, 0.6, 0.475, 0.35)],
    "noise": [Noise(variance) for variance in (0.001, 0.002, 0.005, 0.01, 0.05)],
    "blur": [Blur(side_px) for side_px in (7, 9, 13, 17, 21)],
    "pixel": [Pixelation(factor) for factor in (2, 3, 4, 5, 6)],
    "block": [Blocks(count) for count in (16, 32, 48, 64, 80)],
    "jpeg": [Jpeg(quality) for quality in (90, 70, 50, 30, 10)],
}
"""The effects of each kind, at levels 1 to 5."""
