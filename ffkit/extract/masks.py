"""Manipulation masks: videos that mark the altered pixels of each frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from ffkit.core.errors import UnreadableVideoError
from ffkit.core.image_names import is_image
from ffkit.core.records import VideoRecord
from ffkit.faces.alignment.rotation import Size
from ffkit.faces.detection.detections import BOX, NO_FACES
from ffkit.media import Frame, Media, open_media, retry_on_reread
from ffkit.media.frame import Region, warp_region
from ffkit.store.loaders.dataset import MASK_NOISE_LEVEL


@dataclass(frozen=True)
class Mask:
    """One frame's mask of 0 and 255, cropped to its nonzero region, because a video's masks are all in memory."""

    pixels: np.ndarray
    region: Region
    size: Size

    @classmethod
    def from_frame(cls, frame: Frame, *, is_image: bool = False) -> "Mask":
        grey = frame.get_grey()
        # A lossless mask may hold 0 and 1. In a video, such levels are noise.
        grey = _binarise(grey, 0 if is_image and grey.max() == 1 else MASK_NOISE_LEVEL)
        x, y, width, height = cv2.boundingRect(grey)
        width, height = max(width, 1), max(height, 1)
        pixels = grey[y : y + height, x : x + width].copy()
        return cls(pixels, (x, y, x + width, y + height), grey.shape[::-1])

    @cached_property
    def is_empty(self) -> bool:
        return not self.pixels.any()

    def resize(self, size: int) -> np.ndarray:
        """Stretch the whole frame's mask to a square."""
        left, top, right, bottom = self.region
        width, height = self.size
        pixels = cv2.copyMakeBorder(
            self.pixels, top, height - bottom, left, width - right, cv2.BORDER_CONSTANT
        )
        return _binarise(cv2.resize(pixels, (size, size)))

    def get_search_box(self, frame_size: Size) -> np.ndarray:
        """Return the mask's bounding box, as a hint for the face finder."""
        x, y, width, height = cv2.boundingRect(self.pixels)
        if not width:
            return NO_FACES
        corners = np.array([(x, y), (x + width, y + height)]) + self.region[:2]
        box = np.zeros((1, NO_FACES.shape[1]), np.float32)
        box[0, BOX] = (corners / self._get_scale(frame_size)).ravel()
        return box

    def get_coverage(self, frame_size: Size, face: np.ndarray) -> float | None:
        """Return the masked fraction of the face's box, or None if the mask is empty."""
        if self.is_empty:
            return None
        box = face[BOX].reshape(2, 2) * self._get_scale(frame_size)
        corners = (box - self.region[:2]).round().astype(int)
        left, top, right, bottom = corners.clip(min=0).ravel()
        return np.count_nonzero(self.pixels[top:bottom, left:right]) / max(
            1, np.prod(corners[1] - corners[0])
        )

    def crop(self, frame_size: Size, affine: np.ndarray, size: int) -> np.ndarray:
        return _binarise(
            warp_region(self.pixels, self.region, affine / (*self._get_scale(frame_size), 1), size)
        )

    def _get_scale(self, frame_size: Size) -> np.ndarray:
        return np.divide(self.size, frame_size)


def _binarise(grey: np.ndarray, threshold: int = 127) -> np.ndarray:
    return cv2.threshold(grey, threshold, 255, cv2.THRESH_BINARY)[1]


class MaskReader:
    """Reads a video's masks by frame index. A missing, short or unreadable mask sets `problem` and raises nothing."""

    def __init__(self, record: VideoRecord):
        self._files = [Path(record.root, name) for name in record.mask_names]
        self.problem = ""

    def read(self, indices: Sequence[int]) -> dict[int, Mask]:
        if len(self._files) > 1:  # a mask for each image, or for some of them
            indices = [index for index in indices if self._files[index].exists()]
        if not self._files:
            return {}
        try:
            with open_media(self._files) as media:
                masks = _read_masks(media, indices, is_image(self._files[0].name))
        except UnreadableVideoError as error:
            self.problem = f"its mask is unreadable: {error.reason}"
            return {}
        if media.metadata.damage:  # a later read of other frames may not detect it
            self.problem = f"its mask is damaged: {media.metadata.damage}"
        return masks


@retry_on_reread
def _read_masks(media: Media, indices: Sequence[int], is_image: bool) -> dict[int, Mask]:
    return {frame.index: Mask.from_frame(frame, is_image=is_image) for frame in media.get_frames_at(indices)}
