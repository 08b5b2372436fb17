"""An engine warps frames and runs the face detector. Search, tracking and crop geometry are independent of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from ffkit.faces.alignment.rotation import UPRIGHT, Rotation, Size

from .detections import SCRFD_THRESHOLDS, YUNET_THRESHOLDS, to_frame_coordinates
from .network import FaceDetector, Network

_DARK_LEVEL = 48
"""An image whose mean is below this grey level is brightened."""
_MAX_GAIN, _NOISY_GAIN = 32.0, 3.0


class FrameLike(Protocol):
    """The interface that this package requires of a decoded frame."""

    index: int
    width: int
    height: int

    @property
    def yuv(self) -> Any: ...
    def get_rgb(self) -> np.ndarray: ...
    def crop(self, affine: np.ndarray, size: int) -> np.ndarray: ...
    def warp_thumbnail(self, affine: np.ndarray, size: Size) -> np.ndarray: ...


class Engine:
    """The CPU engine, which warps with OpenCV."""

    pixels_per_call = 80_000
    """The batch size in pixels. A larger batch would exceed the CPU cache."""

    def __init__(self, detector: FaceDetector | None):
        self._detector = detector
        is_scrfd = isinstance(detector, Network) and not detector.graph.is_yunet
        self.thresholds = SCRFD_THRESHOLDS if is_scrfd else YUNET_THRESHOLDS

    @contextmanager
    def hold_frames(self, frames: Sequence[FrameLike]) -> Iterator[None]:
        """Keep `frames` available to `detect_faces` and `crop_frames` within the block."""
        yield

    def detect_faces(
        self, frames: Sequence[FrameLike], affines: np.ndarray, size: Size, rotation: Rotation = UPRIGHT
    ) -> tuple[np.ndarray, np.ndarray]:
        """Detect in one warp of `size` per frame and affine. Return each candidate's warp index, and the candidates.

        The affines and the candidates are in the coordinates of the frames after `rotation`.
        """
        assert self._detector is not None
        warps = rotation.compose_affines(affines, [(frame.width, frame.height) for frame in frames])
        batch_size = max(1, self.pixels_per_call // (size[0] * size[1]))
        results = []
        for start in range(0, len(frames), batch_size):
            batch = slice(start, start + batch_size)
            images = self._warp_frames(frames[batch], warps[batch], size)
            _brighten_images(images)
            indices, faces = self._detector.detect_candidates(images)
            results.append((indices + start, faces))
        indices, faces = map(np.concatenate, zip(*results, strict=True))
        return indices, to_frame_coordinates(faces, affines[indices])

    def crop_frames(self, frames: Sequence[FrameLike], affines: np.ndarray, size: int) -> list[np.ndarray]:
        return [frame.crop(affine, size) for frame, affine in zip(frames, affines, strict=True)]

    def _warp_frames(self, frames: Sequence[FrameLike], affines: np.ndarray, size: Size) -> Any:
        return np.stack(
            [frame.warp_thumbnail(affine, size) for frame, affine in zip(frames, affines, strict=True)]
        )


def _brighten_images(images: Any) -> None:
    """Brighten the dark images of a NumPy array or a tensor, in place."""
    samples = images[:, 4::8, 4::8, 1].reshape(len(images), -1)
    # Pure black is padding or a letterbox, and does not indicate the exposure.
    totals, counts = samples.sum(1).tolist(), (samples > 0).sum(1).tolist()
    for index, (total, count) in enumerate(zip(totals, counts, strict=True)):
        if total < _DARK_LEVEL * count:
            gain = min((_DARK_LEVEL * count / total) ** 1.5, _MAX_GAIN)
            image = images[index] * np.float32(gain)
            if gain > _NOISY_GAIN:  # amplified sensor noise would hide the face
                image[1:-1] = (image[:-2] + image[1:-1] + image[2:]) / 3
                image[:, 1:-1] = (image[:, :-2] + image[:, 1:-1] + image[:, 2:]) / 3
            # The curve flattens toward white, so a lit face in a dark room keeps its features.
            images[index] = image / (image * ((1 - 1 / gain) / 255) + 1) + 0.5
