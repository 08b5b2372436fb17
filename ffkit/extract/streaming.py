"""Extracts the faces of a video of any length in bounded memory: one window of samples at a time."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ffkit.core.face_detectors import YUNET
from ffkit.core.records import NO_CROP
from ffkit.faces.alignment.mesh import FaceMesh
from ffkit.faces.detection.devices import build_engine, load_graph
from ffkit.faces.detection.engine import Engine
from ffkit.faces.detection.models import Model
from ffkit.faces.quality import get_quality_problem
from ffkit.faces.tracking import appearance
from ffkit.faces.tracking.gallery import Gallery, Sighting
from ffkit.media import Media
from ffkit.media.sampling import FrameSequence, Sample, sample_by_time
from ffkit.store import Settings, StoredVideo, VideoFaces, stabilise_clip

from .landmarks import load_face_mesh
from .precropped import import_crops, is_face_crop
from .settings import resolve_face_detector
from .video_faces import find_faces

_WINDOW_PIXELS, _WINDOW_FRAMES, _MIN_WINDOW_SAMPLES = 48 << 20, 48, 6
_CONTEXT_SAMPLES = 2
"""The samples that a window shares with each neighbour, as a person must appear in three."""


class SampledFace(NamedTuple):
    track: int
    frame: int
    """For a clip, its middle frame."""
    start: float
    end: float
    box: list[int]
    is_confident: bool
    """Whether the face detector's confidence excludes a false detection."""
    problem: str
    """Why the face cannot be judged, or an empty string."""


class FaceWindow(NamedTuple):
    faces: list[SampledFace]
    crops: list[np.ndarray]
    """One crop or clip per face."""
    sample_count: int
    end: float


def load_face_detector(settings: Settings) -> Model:
    """Return the weights of the face detector that `settings` record."""
    return resolve_face_detector(replace(settings, detector=settings.detector or YUNET))[1]


@lru_cache(maxsize=4)
def _load_networks(settings: Settings, face_detector: Model | None) -> tuple[Engine, FaceMesh | None]:
    engine = build_engine(load_graph(face_detector or load_face_detector(settings)))
    return engine, load_face_mesh(settings) if settings.aligned_by_mesh else None


@dataclass(frozen=True)
class FaceStream:
    """Crops every person like a store with `settings`, whose `frames` and `face` it ignores. Thread-safe."""

    settings: Settings
    face_detector: Model | None = None
    """By default, the one that `settings` record."""
    clip_length: int = 0
    """0 for single frames."""
    clip_alignment: str = "smooth"

    def iterate_windows(self, media: Media, rate: float, *, is_images: bool) -> Iterator[FaceWindow]:
        """Yield the faces of `rate` samples per second, in order of time. Can raise `RereadRequired`."""
        samples = sample_by_time(media, rate, self.clip_length or 1)
        windows = _split_into_windows(samples, 0 if self.clip_length else _CONTEXT_SAMPLES)
        # Unlike a loop, this holds no reference to a window's frames while the next is decoded.
        return itertools.starmap(
            partial(self._process_window, gallery=Gallery(), is_images=is_images), windows
        )

    def _process_window(
        self, window: Sequence[Sample], core: range, *, gallery: Gallery, is_images: bool
    ) -> FaceWindow:
        # A sample that lasts long is repeated, so that two seconds on screen count as a person at any rate.
        repeats = [1 if self.clip_length else min(3, math.ceil(1.5 * (s.end - s.start))) or 1 for s in window]
        sample_indices = np.repeat(np.arange(len(window)), repeats)
        frames = FrameSequence([frame for index in sample_indices for frame in window[index].frames])
        video_faces = self._find_faces(frames, is_images=is_images)
        people = [
            _group_rows(video_faces.rows, track, sample_indices, self.clip_length or 1)
            for track in np.unique(video_faces.rows["track"])
        ]
        return self._build_window(window, core, frames, video_faces, people, gallery)

    def _find_faces(self, frames: FrameSequence, *, is_images: bool) -> VideoFaces:
        engine, mesh = _load_networks(self.settings, self.face_detector)
        length, record = self.clip_length or 1, StoredVideo(id="", root="", dataset="")
        settings = replace(
            self.settings, frames=len(frames.frames) // length, run_length=length, face="people"
        )
        # The preset of imported crops is unknown. A square around the face is the most common one.
        crop = "ffpp" if settings.crop == NO_CROP else settings.crop
        faces = find_faces(record, frames, replace(settings, crop=crop), engine, mesh)
        if settings.precropped or settings.crop == NO_CROP:
            (width, height), boxes = frames.metadata.size, faces.rows["box"]
            is_square_image = is_images and width == height
            if is_face_crop(np.median(boxes, axis=0), width, height) if len(boxes) else is_square_image:
                return import_crops(record, frames, settings, engine)
        return faces

    def _build_window(
        self,
        window: Sequence[Sample],
        core: range,
        frames: FrameSequence,
        video_faces: VideoFaces,
        people: Sequence[dict[int, np.ndarray]],
        gallery: Gallery,
    ) -> FaceWindow:
        """Each of `people` maps an index in `window` to the rows of that sample."""
        thresholds = _load_networks(self.settings, self.face_detector)[0].thresholds
        people = [person for person in people if any(index in core for index in person)]
        sightings = [
            [
                _create_sighting(window[i], frames, video_faces.rows[rows[len(rows) // 2]])
                for i, rows in p.items()
            ]
            for p in people
        ]
        faces, crops = [], []
        for track, person, seen in zip(gallery.assign_tracks(sightings), people, sightings, strict=True):
            for (index, rows), sighting in zip(person.items(), seen, strict=True):
                if index not in core:
                    continue
                sample, confidence = window[index], video_faces.rows["score"][rows].max()
                # An imported crop has confidence 0 if no face was detected, and then no thumbnail to measure.
                problem = get_quality_problem(sighting.box, sighting.thumbnail) if confidence else ""
                box = [round(edge) for edge in sighting.box.tolist()]
                is_confident = bool(confidence >= thresholds.real)
                faces.append(
                    SampledFace(track, sighting.frame, sample.start, sample.end, box, is_confident, problem)
                )
                crops.append(self._get_crop(video_faces, rows))
        return FaceWindow(faces, crops, len(core), window[core[-1]].end)

    def _get_crop(self, faces: VideoFaces, rows: np.ndarray) -> np.ndarray:
        if not self.clip_length:
            return faces.images[rows[0]]
        clip = [{"image": faces.images[row], "affine": faces.rows["affine"][row]} for row in rows]
        return np.stack([face["image"] for face in stabilise_clip(clip, self.clip_alignment)])


def _split_into_windows(samples: Iterable[Sample], context: int) -> Iterator[tuple[list[Sample], range]]:
    """Yield windows that overlap by `context` samples on each side, with the indices that only they report."""
    window: list[Sample] = []
    start = 0
    for sample in samples:
        frame, length = sample.frames[0], len(sample.frames)
        capacity = min(_WINDOW_FRAMES, _WINDOW_PIXELS // (frame.width * frame.height)) // length
        if len(window) >= max(capacity, _MIN_WINDOW_SAMPLES if context else 1):
            yield window, range(start, len(window) - context)
            window, start = window[len(window) - 2 * context :], context
        window.append(sample)
    if window:
        yield window, range(start, len(window))


def _group_rows(
    rows: np.ndarray, track: int, sample_indices: np.ndarray, length: int
) -> dict[int, np.ndarray]:
    """Map each sample that shows `track` in all its `length` frames to those rows."""
    indices = np.flatnonzero((rows["track"] == track) & (rows["frame"] == rows["requested_frame"]))
    groups = itertools.groupby(indices.tolist(), lambda row: rows["frame"][row] // length)
    clips = ((int(sample_indices[position]), np.array(list(group))) for position, group in groups)
    return {index: clip for index, clip in clips if len(clip) == length}


def _create_sighting(sample: Sample, frames: FrameSequence, row: np.void) -> Sighting:
    face = np.concatenate([row["box"], row["frame_landmarks"].ravel(), [row["score"]]])
    affine = appearance.compute_thumbnail_affines(face[None])[0] if row["score"] else np.eye(2, 3)
    frame, index = frames.frames[row["frame"]], sample.frames[len(sample.frames) // 2].index
    thumbnail, torso = appearance.warp_thumbnail(frame, affine), appearance.warp_torso(frame, affine)
    return Sighting(index, row["box"], thumbnail, torso)
