"""Linking detections into tracks by position, and grouping tracks into people by appearance."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations, pairwise
from typing import NamedTuple

import cv2
import numpy as np

from ffkit.faces.alignment.rotation import UPRIGHT, Rotation
from ffkit.faces.detection.detections import BOX, CONFIDENCE, get_box_centres, get_box_sizes

from .appearance import Descriptors, FaceChange, measure_change, zoom_thumbnail

MIN_MASK_COVERAGE = 0.1
"""The fraction of its box that the mask must cover for a face to count as masked."""
SHORT_TRACK_FRAME_COUNT = 2
"""A track with at most this many sampled frames is short: its appearance is unreliable."""

_MAX_LINK_COST = 1.5
_COLOUR_WEIGHT_NEAR, _COLOUR_WEIGHT_FAR = 2.0, 8.0
_MAX_COMPARED_FACES, _MAX_CANDIDATES = 12, 8
# Appearance distances, where 1 is the threshold between people.
_AMBIGUOUS_DISTANCE, _MAX_TOLERANCE, _SHORT_SHOT_DISTANCE = 0.75, 1.25, 1.2
_ZOOMS = (0.94, 1.06)
_CUT_DISTANCE_RANGE = (0.9, 1.4)
_SHORT_SHOT_COLOURS = 0.55


@dataclass(eq=False)
class Detection:
    """One face in one frame."""

    frame: int
    frame_size: tuple[int, int]
    face: np.ndarray
    """A row as `ffkit.faces.detection.detections` describes."""
    requested_frame: int
    track: int = 0
    mask_coverage: float | None = None
    """The fraction of the box under the manipulation mask. None if the frame has no mask, or an empty one."""
    rotation: Rotation = UPRIGHT
    # The inputs of tracking; see `ffkit.faces.tracking.appearance`.
    thumbnail: np.ndarray = field(init=False)
    torso: np.ndarray = field(init=False)
    # The stored values. In a crowd, they are computed only for selected detections.
    affine: np.ndarray | None = None
    image: np.ndarray | None = None
    mask: np.ndarray | None = None
    mesh: np.ndarray | None = None
    frame_hash: np.ndarray | None = None
    seconds: float = np.nan

    @cached_property
    def upright_box(self) -> np.ndarray:
        """The box relative to the centre of the upright frame, which is unchanged when the camera turns."""
        box = self.rotation.to_upright(self.face[None], self.frame_size)[0, BOX]
        return box - np.array(self.rotation.get_upright_size(self.frame_size) * 2) / 2

    @cached_property
    def colours(self) -> np.ndarray:
        """An 8x8 image of the face, which distinguishes people who are close together or adjacent at a cut."""
        downscaled = cv2.resize(self.thumbnail[12:52, 12:52], (8, 8), interpolation=cv2.INTER_AREA)
        return downscaled.ravel() / np.float32(255)


@dataclass(eq=False)
class Track:
    """Detections of one person, in the order of their frames."""

    detections: list[Detection]

    @cached_property
    def rank(self) -> tuple[int, float]:
        """The sort key: the count of masked detections, then the total confidence, weighted slightly by size."""
        by_confidence = sorted(self.detections, key=lambda d: d.face[CONFIDENCE])
        confidences = {d.requested_frame: d.face[CONFIDENCE] for d in by_confidence}
        masked_count = sum(
            (detection.mask_coverage or 0) >= MIN_MASK_COVERAGE for detection in self.detections
        )
        return masked_count, float(sum(confidences.values()) * self.face_size**0.08)

    @cached_property
    def face_size(self) -> float:
        return float(np.median(get_box_sizes(np.stack([detection.face for detection in self.detections]))))

    @cached_property
    def frames(self) -> set[int]:
        return {detection.frame for detection in self.detections}

    @cached_property
    def colours(self) -> np.ndarray:
        return np.mean([detection.colours for detection in self.detections], axis=0)

    @cached_property
    def change(self) -> FaceChange:
        path = get_box_centres(np.stack([detection.face for detection in self.detections]))
        has_moved = bool(np.ptp(path, axis=0).max() > self.face_size / 8)
        return measure_change([d.thumbnail for d in self.detections], self.face_size, has_moved=has_moved)

    @property
    def is_still(self) -> bool:
        return self.change.is_still


@dataclass(eq=False)
class Person(Track):
    shots: list[Track]
    """The same detections, split wherever position or appearance jumps."""
    is_ambiguous: bool = False
    """Some shots were merged at a distance close to the threshold."""


def group_by_frame(detections: Iterable[Detection]) -> list[list[Detection]]:
    frames = defaultdict(list)
    for detection in sorted(detections, key=lambda detection: detection.frame):
        frames[detection.frame].append(detection)
    return list(frames.values())


def link_detections(detections: Iterable[Detection]) -> list[Track]:
    """Greedily assign each face to the track whose last detection is closest in position and colour."""
    tracks: list[list[Detection]] = []
    for faces in group_by_frame(detections):
        unmatched_faces, unmatched_tracks = set(range(len(faces))), set(range(len(tracks)))
        if tracks:
            costs = _compute_link_costs([track[-1] for track in tracks], faces)
            candidates = np.argwhere(costs < _MAX_LINK_COST)
            for track, face in candidates[np.argsort(costs[tuple(candidates.T)], kind="stable")].tolist():
                if track in unmatched_tracks and face in unmatched_faces:
                    tracks[track].append(faces[face])
                    unmatched_tracks.remove(track)
                    unmatched_faces.remove(face)
        tracks += [[faces[face]] for face in sorted(unmatched_faces)]
    return [Track(track) for track in tracks]


def _compute_link_costs(earlier: Sequence[Detection], later: Sequence[Detection]) -> np.ndarray:
    before, after = np.stack([d.upright_box for d in earlier]), np.stack([d.upright_box for d in later])
    displacement = _compute_displacement(before[:, None], after)
    colours = np.stack([d.colours for d in earlier])
    colour_distances = np.column_stack([np.abs(colours - d.colours).mean(axis=1) for d in later])
    # A face at the same position is probably the same person. Beyond a face's width, as at a cut, colour dominates.
    colour_weights = np.interp(displacement, (0.3, 0.6), (_COLOUR_WEIGHT_NEAR, _COLOUR_WEIGHT_FAR))
    return displacement + colour_weights * colour_distances


def _compute_displacement(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return a value from 0 for equal boxes to 1 for boxes at least one face width apart."""
    distance = np.linalg.norm(get_box_centres(before) - get_box_centres(after), axis=-1)
    growth = np.abs(np.log(get_box_sizes(before) / get_box_sizes(after)))
    return np.minimum(distance / np.maximum(get_box_sizes(before), get_box_sizes(after)) + growth / 3, 1)


def group_people(tracks: Sequence[Track]) -> list[Person]:
    """Split `tracks` into shots at possible cuts, and group the shots that show one person."""
    shots: list[Track] = []
    continued_indices = set()
    for track in tracks:
        parts = _split_at_cuts(track)
        for i, (before, after) in enumerate(pairwise(parts), len(shots)):
            if _compute_displacement(before.detections[-1].upright_box, after.detections[0].upright_box) < 1:
                continued_indices.add(i)
        shots += parts

    person_by_shot = {shot: Person(shot.detections, [shot]) for shot in shots}
    for match in _find_matches(shots, continued_indices):
        first, second = person_by_shot[match.first], person_by_shot[match.second]
        is_short = min(len(first.frames), len(second.frames)) <= SHORT_TRACK_FRAME_COUNT
        is_match = match.distance < 1 or (is_short and match.is_weak_match)
        # Faces that share a frame are two people, however similar.
        if is_match and first.frames.isdisjoint(second.frames):
            is_ambiguous = not is_short and match.distance > _AMBIGUOUS_DISTANCE
            merged = Person(
                sorted(first.detections + second.detections, key=lambda detection: detection.frame),
                first.shots + second.shots,
                is_ambiguous=is_ambiguous or first.is_ambiguous or second.is_ambiguous,
            )
            person_by_shot.update(dict.fromkeys(merged.shots, merged))
    return list(dict.fromkeys(person_by_shot.values()))


def _compute_descriptors(detections: Sequence[Detection], zoom: float = 1) -> Descriptors:
    thumbnails = [d.thumbnail if zoom == 1 else zoom_thumbnail(d.thumbnail, zoom) for d in detections]
    return Descriptors.from_thumbnails(thumbnails, [d.torso for d in detections])


def _split_at_cuts(track: Track) -> list[Track]:
    """Split at each jump in appearance, with a threshold that grows with the track's frame-to-frame variation."""
    if len(track.detections) == 1:
        return [track]
    descriptors = (_compute_descriptors([detection]) for detection in track.detections)
    distances = np.array([before.compute_distances(after).item() for before, after in pairwise(descriptors)])
    is_cut = distances > np.clip(2 * np.quantile(distances, 0.4), *_CUT_DISTANCE_RANGE)
    bounds = [0, *(np.flatnonzero(is_cut) + 1).tolist(), len(track.detections)]
    return [Track(track.detections[start:end]) for start, end in pairwise(bounds)]


class _Match(NamedTuple):
    first: Track
    second: Track
    distance: float
    """The distance between their most similar faces."""
    is_continuation: bool
    """`second` directly follows `first` at the same position."""
    is_weak_match: bool
    """Sufficient for a short shot, which often shows a turned or occluded face."""


def _find_matches(shots: Sequence[Track], continued_indices: set[int]) -> list[_Match]:
    """Return pairs of shots in merge order: by distance, but continuations first, to keep similar people apart."""
    if not any(first.frames.isdisjoint(second.frames) for first, second in combinations(shots, 2)):
        return []
    samples = [shot.detections[:: -(-len(shot.detections) // _MAX_COMPARED_FACES)] for shot in shots]
    starts = np.cumsum([0, *map(len, samples)])
    all_descriptors = _compute_descriptors([detection for sample in samples for detection in sample])
    by_shot = [all_descriptors[start:end] for start, end in pairwise(starts)]
    # A person who varies greatly within a shot may differ more between shots.
    spreads = [0.4 + np.quantile(faces.compute_distances(faces), 0.75) for faces in by_shot]
    tolerances, matches = np.clip(spreads, 1, _MAX_TOLERANCE), []
    for i, shot in enumerate(shots):
        # A face detector's landmarks spread differently as a face changes size, which zooms the thumbnail.
        variants = [by_shot[i], *(_compute_descriptors(samples[i][::2], zoom) for zoom in _ZOOMS)]
        face_distances = np.concatenate([variant.compute_distances(all_descriptors) for variant in variants])
        distances = np.minimum.reduceat(face_distances.min(axis=0), starts[:-1])
        distances /= np.maximum(tolerances[i], tolerances)
        nearest = np.argsort(distances, kind="stable")[: np.count_nonzero(distances < _SHORT_SHOT_DISTANCE)]
        candidates = [j for j in nearest.tolist() if shot.frames.isdisjoint(shots[j].frames)]
        matches += [_Match(shot, shots[j], distances[j], False, True) for j in candidates[:_MAX_CANDIDATES]]
        if i in continued_indices:
            is_weak_match = by_shot[i].compute_colour_distances(by_shot[i + 1]).min() < _SHORT_SHOT_COLOURS
            matches.append(_Match(shot, shots[i + 1], distances[i + 1], True, is_weak_match))
    return sorted(matches, key=lambda m: (not (m.is_continuation and m.distance < 1), m.distance))
