"""Detecting frames that are sideways or upside down, throughout a video or after the camera has turned.

The frames are never rotated. The rotation is composed into the affines of the face detector and the crops, so
stored coordinates refer to the frame as a player displays it.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, groupby
from typing import Any, Self

import numpy as np

from ffkit.faces.detection.detections import (
    CONFIDENCE,
    LANDMARKS,
    POINTS,
    ConfidenceThresholds,
    get_box_sizes,
)

type Size = tuple[int, int]
"""Width and height."""

_PROBE_INTERVAL = 8
_MIN_SUPPORT_RATIO = 1.1
_MIN_CONFIDENCE_DROP = 0.03
_SWITCH_COST = 0.04
"""The total confidence that a change of rotation between two samples must gain."""
_MAX_ROLL_DEGREES = 60
_SMALL_FACE_FRACTION = 0.05
"""A face below this fraction of the frame's longer side requires a thorough search."""


@dataclass(frozen=True)
class Rotation:
    """The anticlockwise quarter turns that make a video upright, as `np.rot90` counts them."""

    turns: int = 0

    @classmethod
    def from_faces(cls, faces: np.ndarray) -> Self:
        """Return the rotation that puts the mouths of `faces` below the eyes."""
        return cls(round(_compute_roll_degrees(faces) / 90) % 4)

    def get_upright_size(self, size: Size) -> Size:
        return size[::-1] if self.turns % 2 else size

    def to_upright(self, faces: np.ndarray, size: Size) -> np.ndarray:
        """Transform detections from a frame of `size` to the upright frame."""
        if not self.turns:
            return faces
        matrix = self._build_matrix(size)
        points = faces[:, POINTS].reshape(-1, 7, 2) @ matrix[:2, :2].T + matrix[:2, 2]
        points[:, :2].sort(axis=1)  # the box's corners may be swapped
        result = faces.copy()
        result[:, POINTS] = points.reshape(-1, 14)
        return result

    def to_frame(self, faces: np.ndarray, size: Size) -> np.ndarray:
        """Apply the inverse of `to_upright`."""
        return Rotation(-self.turns % 4).to_upright(faces, self.get_upright_size(size))

    def compose_affines(self, affines: np.ndarray, sizes: list[Size]) -> np.ndarray:
        """Convert `affines` from upright input coordinates to those of the original frames."""
        return affines @ np.stack([self._build_matrix(size) for size in sizes]) if self.turns else affines

    def _build_matrix(self, size: Size) -> np.ndarray:
        matrix = np.eye(3)
        for turn in range(self.turns):
            matrix = np.array([(0, 1, 0), (-1, 0, size[turn % 2] - 1), (0, 0, 1)]) @ matrix
        return matrix


UPRIGHT = Rotation()


def _compute_roll_degrees(faces: np.ndarray) -> float:
    points = faces[:, LANDMARKS].reshape(-1, 5, 2) @ np.array([1, 1j])
    return float(np.angle((points[:, 3:] - points[:, :2]).sum() / 1j, deg=True))


def infer_rotations(faces_by_frame: Sequence[np.ndarray]) -> list[Rotation]:
    """Recover each frame's rotation from stored landmarks. A tilted head does not change the rotation."""
    rotations = [Rotation.from_faces(faces) for faces in faces_by_frame]
    majority = max(rotations, key=Counter(rotations).__getitem__, default=UPRIGHT)
    return [
        majority
        if abs(_compute_roll_degrees(majority.to_upright(faces, (0, 0)))) < _MAX_ROLL_DEGREES
        else rotation
        for faces, rotation in zip(faces_by_frame, rotations, strict=True)
    ]


class RotationEstimator:
    """Estimates each frame's rotation: a face detector also detects a rotated face, but with lower confidence.

    Some frames are probed under the other rotations: until the video has shown clearly upright faces, and wherever
    the confidence drops. The caller then searches all frames under each of `candidates`, for `select_rotations`.
    """

    def __init__(self, thresholds: ConfidenceThresholds, probe: Callable[..., float]):
        self._thresholds, self._probe = thresholds, probe
        self._unrotated_confidences: dict[int, float] = {}
        self._has_small_face = False
        self.candidates: list[Rotation] = []

    def add_frames(self, frames: Sequence[Any], faces_by_frame: Sequence[np.ndarray]) -> None:
        """Add the next frames, with their detections from the unrotated search."""
        start = len(self._unrotated_confidences)
        confidences = [float(faces[0, CONFIDENCE]) if len(faces) else 0.0 for faces in faces_by_frame]
        self._unrotated_confidences.update(zip((frame.index for frame in frames), confidences, strict=True))
        best = int(np.argmax(confidences))
        if confidences[best] >= self._thresholds.real:
            face_fraction = get_box_sizes(faces_by_frame[best][0]) / max(
                frames[best].width, frames[best].height
            )
            self._has_small_face = bool(face_fraction < _SMALL_FACE_FRACTION)
        history = np.array(list(self._unrotated_confidences.values()))
        is_upright = bool(np.sum(history >= self._thresholds.upright) > np.count_nonzero(history) / 4)
        is_low = np.array(confidences) < history.max() - _MIN_CONFIDENCE_DROP
        runs = (run for is_run_low, run in groupby(range(len(frames)), is_low.__getitem__) if is_run_low)
        indices = {batch[len(batch) // 2] for run in runs for batch in batched(run, _PROBE_INTERVAL)}
        if not is_upright:
            indices.add(best)  # for a face that is visible only briefly
            indices.update(range(-start % _PROBE_INTERVAL, len(frames), _PROBE_INTERVAL))
        for i in sorted(indices):
            self._probe_frame(
                frames[i], faces_by_frame[i], is_thorough=self._has_small_face or not is_upright
            )
        if self.candidates:  # the camera may turn again, for fewer samples than the probe interval
            for i in sorted(set(range(len(frames))) - indices):
                self._probe_frame(frames[i], faces_by_frame[i], is_thorough=False)

    def select_rotations(self, confidences: Mapping[Rotation, Mapping[int, float]]) -> dict[int, Rotation]:
        """Return the rotation by frame index that maximises the total support, by the Viterbi algorithm.

        `confidences` has the top confidence by frame index under each of `candidates`, where a face was detected.
        """
        tables = {UPRIGHT: self._unrotated_confidences, **confidences}
        rotations, totals, predecessors = list(tables), np.zeros(len(tables)), []
        for index in self._unrotated_confidences:
            transitions = totals - _SWITCH_COST * (1 - np.eye(len(tables)))
            predecessors.append(transitions.argmax(axis=1))
            support = [self._compute_support(tables[r].get(index, 0), r) for r in rotations]
            totals = transitions.max(axis=1) + support
        state, selected = totals.argmax(), {}
        for index, previous in zip(reversed(self._unrotated_confidences), predecessors[::-1], strict=True):
            selected[index], state = rotations[state], previous[state]
        return selected

    def _probe_frame(self, frame: Any, faces: np.ndarray, *, is_thorough: bool) -> None:
        confidences = {UPRIGHT: self._unrotated_confidences[frame.index]}
        confidences |= {
            r: self._probe(frame, faces, r, is_thorough=is_thorough) for r in map(Rotation, (1, 2, 3))
        }
        best = max(confidences, key=lambda rotation: self._compute_support(confidences[rotation], rotation))
        if confidences[best] >= self._thresholds.real and best not in (UPRIGHT, *self.candidates):
            self.candidates.append(best)

    def _compute_support(self, confidence: float, rotation: Rotation) -> float:
        return max(0, confidence - self._thresholds.low) * (_MIN_SUPPORT_RATIO if rotation == UPRIGHT else 1)
