"""Re-identifying people across the windows of a long video, in bounded memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ffkit.faces.detection.detections import compute_iou

from .appearance import Descriptors

_MAX_PEOPLE = 64
"""The number of most recently seen people who can be recognised."""
_FACES_PER_WINDOW, _WINDOWS_PER_PERSON = 4, 4
_MIN_SHARED_IOU = 0.5


class Sighting(NamedTuple):
    frame: int
    box: np.ndarray
    thumbnail: np.ndarray
    torso: np.ndarray


class _Entry(NamedTuple):
    boxes: dict[int, np.ndarray]
    """By frame, from the last window that showed the person."""
    descriptors: list[Descriptors]


class Gallery:
    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._track_count = 0

    def assign_tracks(self, people: Sequence[Sequence[Sighting]]) -> list[int]:
        """Return the track number of each person of the next window. No two get the same number."""
        entries = [_create_entry(person) for person in people]
        matches = sorted(
            (distance, index, track)
            for index, entry in enumerate(entries)
            for track, known in self._entries.items()
            if (distance := _compute_distance(known, entry)) < 1
        )
        tracks: dict[int, int] = {}
        for _, index, track in matches:
            if index not in tracks and track not in tracks.values():
                tracks[index] = track
        for index, entry in enumerate(entries):
            if index in tracks:
                entry.descriptors.extend(
                    self._entries.pop(tracks[index]).descriptors[: _WINDOWS_PER_PERSON - 1]
                )
            else:
                tracks[index] = self._track_count
                self._track_count += 1
            self._entries[tracks[index]] = entry
        self._entries = dict(list(self._entries.items())[-_MAX_PEOPLE:])
        return [tracks[index] for index in range(len(people))]


def _create_entry(person: Sequence[Sighting]) -> _Entry:
    selected = person[:: -(-len(person) // _FACES_PER_WINDOW)]
    descriptors = Descriptors.from_thumbnails([s.thumbnail for s in selected], [s.torso for s in selected])
    return _Entry({sighting.frame: sighting.box for sighting in person}, [descriptors])


def _compute_distance(known: _Entry, new: _Entry) -> float:
    """Return a value below 1 for one person. A frame that both windows contain decides by position."""
    if shared := known.boxes.keys() & new.boxes.keys():
        iou = np.median([compute_iou(known.boxes[frame], new.boxes[frame]) for frame in shared])
        return 0.0 if iou >= _MIN_SHARED_IOU else np.inf
    return min(float(faces.compute_distances(new.descriptors[0]).min()) for faces in known.descriptors)
