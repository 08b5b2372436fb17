"""Detections as rows of 15 values: two box corners, five landmarks, and the confidence."""

from dataclasses import dataclass

import numpy as np

BOX, LANDMARKS, POINTS, CONFIDENCE = slice(0, 4), slice(4, 14), slice(0, 14), 14
NO_FACES = np.zeros((0, 15), np.float32)


@dataclass(frozen=True)
class ConfidenceThresholds:
    """Confidence thresholds of one face detector. Each network has a different scale."""

    low: float
    """Most false detections are below this."""
    real: float
    """Hands, toys and prints are below this, and real faces reach it in some frames."""
    upright: float
    """Sideways and upside-down faces are below this."""


YUNET_THRESHOLDS = ConfidenceThresholds(0.75, 0.86, 0.915)
SCRFD_THRESHOLDS = ConfidenceThresholds(0.55, 0.7, 0.84)


def get_box_centres(faces: np.ndarray) -> np.ndarray:
    return (faces[..., 0:2] + faces[..., 2:4]) / 2


def get_box_sizes(faces: np.ndarray) -> np.ndarray:
    """Return the longer side of each box."""
    return np.maximum(faces[..., 2] - faces[..., 0], faces[..., 3] - faces[..., 1]).clip(min=1)


def compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over union, with broadcasting."""
    sides = np.minimum(first[..., 2:4], second[..., 2:4]) - np.maximum(first[..., 0:2], second[..., 0:2])
    intersection = np.maximum(sides[..., 0], 0) * np.maximum(sides[..., 1], 0)
    return intersection / np.maximum(_get_box_areas(first) + _get_box_areas(second) - intersection, 1e-6)


def suppress_overlaps(faces: np.ndarray, max_iou: float = 0.3) -> np.ndarray:
    """Apply greedy non-maximum suppression. The result is sorted by descending confidence."""
    if len(faces) < 2:
        return faces
    remaining, kept = faces[np.argsort(-faces[:, CONFIDENCE], kind="stable")], []
    while len(remaining):
        kept.append(remaining[0].copy())  # a view would keep each round's array alive
        remaining = remaining[1:][compute_iou(remaining[0], remaining[1:]) <= max_iou]
    return np.stack(kept)


def to_frame_coordinates(faces: np.ndarray, affines: np.ndarray) -> np.ndarray:
    """Invert, for each face, the scale and translation that mapped its frame to the face detector's input."""
    result = faces.copy()
    points = (faces[:, POINTS].reshape(-1, 7, 2) - affines[:, None, :, 2]) / affines[:, None, :1, 0]
    result[:, POINTS] = points.reshape(-1, 14)
    return result


def build_scale_affines(scales: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    affines = np.zeros((len(scales), 2, 3))
    affines[:, 0, 0] = affines[:, 1, 1] = scales
    affines[:, :, 2] = shifts
    return affines


def _get_box_areas(faces: np.ndarray) -> np.ndarray:
    return (faces[..., 2] - faces[..., 0]) * (faces[..., 3] - faces[..., 1])
