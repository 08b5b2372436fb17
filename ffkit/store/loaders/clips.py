"""Clips: grouping consecutive faces, and removing the jitter of per-frame alignment."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ffkit.core.errors import InputError

type Sample = dict[str, Any]

ALIGNMENTS = ("frame", "smooth", "fixed")
POINT_KEYS = ("landmarks", "mesh", "landmarks68")
"""The sample keys that hold points in crop coordinates."""
_PER_CLIP_KEYS = ("label", "video", "track")
_SMOOTHING_FRAMES = 3  # the standard deviation of the Gaussian filter


def find_clip_starts(rows: np.ndarray, length: int) -> list[int]:
    """Return the index of each clip's first face in `rows`. A clip is `length` consecutive frames of one track."""
    breaks = np.flatnonzero((np.diff(rows["frame"]) != 1) | (np.diff(rows["track"]) != 0)) + 1
    segments = np.split(np.arange(len(rows)), breaks)
    return [
        int(start) for segment in segments for start in segment[: len(segment) // length * length : length]
    ]


def stack_frames(faces: Sequence[Sample]) -> Sample:
    if not all(np.array_equal(face.get("label", 0), faces[0].get("label", 0)) for face in faces):
        raise InputError("`transform` returned different labels within one clip. Omit `SelfBlend`'s `seed`.")
    return {
        key: first if key in _PER_CLIP_KEYS else np.stack([face[key] for face in faces])
        for key, first in faces[0].items()
    }


def split_frames(clip: Sample) -> list[Sample]:
    return [
        {key: value if key in _PER_CLIP_KEYS else value[frame] for key, value in clip.items()}
        for frame in range(len(clip["image"]))
    ]


def stabilise_clip(faces: Sequence[Sample], alignment: str) -> Sequence[Sample]:
    """Resample a clip's crops to remove the jitter of aligning each frame by its own landmarks.

    Args:
        faces: Samples with at least `image` and `affine`.
        alignment: `frame` changes nothing, `smooth` filters the alignment over time, and `fixed` uses its mean.

    Returns:
        The samples, with their images, masks and points warped consistently.
    """
    if alignment == "frame":
        return faces
    # Average the crop-to-frame affines, whose mean gives each crop pixel's mean position in the frame.
    inverses = np.linalg.inv(np.array([[*face["affine"], (0, 0, 1)] for face in faces], float))
    distances = np.subtract.outer(np.arange(len(faces)), np.arange(len(faces))) * (alignment == "smooth")
    weights = np.exp(-((distances / _SMOOTHING_FRAMES) ** 2) / 2)
    smoothed = np.einsum("ts,sij->tij", weights / weights.sum(axis=1, keepdims=True), inverses)
    corrections = np.linalg.inv(smoothed) @ inverses
    return [_warp_sample(face, affine[:2]) for face, affine in zip(faces, corrections, strict=True)]


def _warp_sample(face: Sample, affine: np.ndarray) -> Sample:
    import cv2  # reading without realignment must not import OpenCV

    warped = {**face, "affine": (affine @ [*face["affine"], (0, 0, 1)]).astype(np.float32)}
    size = face["image"].shape[1::-1]
    # Lanczos blurs least, so the sharpness reveals least about the size of the correction.
    for key, flags in (("image", cv2.INTER_LANCZOS4), ("mask", cv2.INTER_NEAREST)):
        if key in face:
            warped[key] = cv2.warpAffine(
                face[key], affine, size, flags=flags, borderMode=cv2.BORDER_REPLICATE
            )
    for key in face.keys() & POINT_KEYS:
        warped[key] = (face[key] @ affine[:, :2].T + affine[:, 2]).astype(np.float32)
    return warped
