"""Regions of frames. Only the region that a face's crop samples is perturbed."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from ffkit.media.frame import Region

type Size = tuple[int, int]
"""Width and height."""


class Patch(NamedTuple):
    pixels: np.ndarray
    region: Region
    frame_size: Size

    @classmethod
    def from_image(cls, image: np.ndarray) -> Self:
        height, width = image.shape[:2]
        return cls(image, (0, 0, width, height), (width, height))

    def crop_region(self, region: Region) -> Self:
        """Return the sub-patch at `region`, which is in frame coordinates and lies within this patch."""
        (x, y, _, _), (left, top, right, bottom) = self.region, region
        return type(self)(self.pixels[top - y : bottom - y, left - x : right - x], region, self.frame_size)


def expand_region(region: Region, margin: int, frame_size: Size) -> Region:
    (left, top, right, bottom), (width, height) = region, frame_size
    left, top = max(left - margin, 0), max(top - margin, 0)
    return left, top, min(right + margin, width), min(bottom + margin, height)


def get_bounding_region(regions: Iterable[Region]) -> Region:
    lefts, tops, rights, bottoms = zip(*regions, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)
