"""A fast path for limited-range 4:4:4 video, such as FaceForensics++.

Converting a whole frame costs more than face detection. Conversion is per pixel, so it can follow a crop or a warp.
"""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange

Region = tuple[int, int, int, int]
"""Left, top, right and bottom. Right and bottom are exclusive."""

# The weights of red and blue in luma, by FFmpeg's colour space tag. Untagged video is read as BT.601.
LUMA_WEIGHTS = {1: (0.2126, 0.0722), 2: (0.299, 0.114), 5: (0.299, 0.114), 6: (0.299, 0.114)}
_BLACK = (16, 128, 128)
_COEFFICIENT_STEP = 2.0**-13  # FFmpeg's coefficients are multiples of this


@dataclass(frozen=True)
class Yuv:
    planes: list[np.ndarray]
    rgb_matrix: np.ndarray
    """A 3x4 matrix."""

    @classmethod
    def from_frame(cls, frame: av.VideoFrame) -> Self | None:
        """Return None unless `frame` is limited-range yuv444p with a known colour space."""
        is_limited_444 = frame.format.name == "yuv444p" and frame.color_range != ColorRange.JPEG
        if is_limited_444 and frame.colorspace in LUMA_WEIGHTS:
            return cls(get_planes(frame), _build_rgb_matrix(frame.colorspace))
        return None

    def get_rgb_planes(self, region: Region) -> list[np.ndarray]:
        """Equal to FFmpeg's conversion in a third of its time. Illegal values clip, where FFmpeg overflows."""
        left, top, right, bottom = region
        # Copying loads uncached rows faster than the arithmetic does.
        y, u, v = (plane[top:bottom, left:right].copy() for plane in self.planes)
        (gain, _, red_v, red_0), (_, green_u, green_v, green_0), (_, blue_u, _, blue_0) = (
            self.rgb_matrix.tolist()
        )
        green_chroma = cv2.addWeighted(u, green_u, v, green_v, green_0, dtype=cv2.CV_32F)
        red = cv2.addWeighted(y, gain, v, red_v, red_0)
        green = cv2.addWeighted(y, gain, green_chroma, 1, 0, dtype=cv2.CV_8U)
        blue = cv2.addWeighted(y, gain, u, blue_u, blue_0)
        return [red, green, blue]

    def warp(self, affine: np.ndarray, size: tuple[int, int], interpolation: int) -> np.ndarray:
        """Warp, then convert to RGB. The result is within a few grey levels of converting first."""
        warp_plane = partial(cv2.warpAffine, M=affine, dsize=size, flags=interpolation)
        planes = [warp_plane(p, borderValue=black) for p, black in zip(self.planes, _BLACK, strict=True)]
        return cv2.transform(cv2.merge(planes), self.rgb_matrix)


def get_planes(frame: av.VideoFrame) -> list[np.ndarray]:
    """Return views of a planar frame's pixels."""
    dtype = np.dtype("u1" if frame.format.components[0].bits <= 8 else "u2")
    planes: Any = frame.planes
    return [np.ndarray((p.height, p.width), dtype, p, strides=(p.line_size, dtype.itemsize)) for p in planes]


def build_yuv_matrix(red: float, blue: float) -> np.ndarray:
    """Return the RGB-to-YUV matrix for the luma weights `red` and `blue`. Each output has a range of 1."""
    luma = np.array([red, 1 - red - blue, blue])
    return np.stack([luma, ((0, 0, 1) - luma) / (2 - 2 * blue), ((1, 0, 0) - luma) / (2 - 2 * red)])


@cache
def _build_rgb_matrix(colorspace: int) -> np.ndarray:
    yuv_matrix = build_yuv_matrix(*LUMA_WEIGHTS[colorspace])
    to_rgb = (
        np.round(np.linalg.inv(yuv_matrix * [[219], [224], [224]] / 255) / _COEFFICIENT_STEP)
        * _COEFFICIENT_STEP
    )
    # Adding half a step rounds ties up, as FFmpeg does.
    return np.column_stack([to_rgb, _COEFFICIENT_STEP / 2 - to_rgb @ _BLACK]).astype(np.float32)
