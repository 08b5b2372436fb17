"""Determines which people in a fake are altered: from its mask, or else from its difference to the original."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from ffkit.core.errors import UnreadableVideoError
from ffkit.faces.alignment.rotation import Size
from ffkit.faces.detection.detections import get_box_sizes
from ffkit.faces.tracking.appearance import (
    INNER_FACE,
    THUMBNAIL_SIDE_PX,
    compute_thumbnail_affines,
    warp_thumbnail,
)
from ffkit.faces.tracking.policies import PeopleSelection
from ffkit.faces.tracking.tracks import SHORT_TRACK_FRAME_COUNT, Detection, Person, group_by_frame
from ffkit.media import Frame, Media, open_media, retry_on_reread
from ffkit.store import StoredVideo
from ffkit.store.format import NO_ALTERED_TRACK

from .masks import Mask

type Strengths = dict[Detection, float]
"""Alteration strength per measured face: altered from 1 up, unaltered below `_MAX_UNALTERED_STRENGTH`."""

_MAX_UNALTERED_STRENGTH = 0.7
_MIN_MASK_FRACTION = 0.15
_MIN_DIFFERENCE = 6.0
# Unaltered faces differ by up to twice the noise around them at CRF 40, and three times if unsynchronised.
_NOISE_FACTOR, _UNSYNCED_NOISE_FACTOR = 2.5, 4.0
_MIN_GROSS_DIFFERENCE, _BASELINE_FACTOR = 20.0, 6.0

_BACKGROUND = np.ones((THUMBNAIL_SIDE_PX, THUMBNAIL_SIDE_PX), bool)
_BACKGROUND[14:61, 12:52] = False


def find_altered_tracks(
    record: StoredVideo, choice: PeopleSelection, masks: Mapping[int, Mask]
) -> tuple[int, ...]:
    """Return `StoredVideo.altered` for the fake `record`, whose `masks` are by frame index.

    A single person counts as altered without evidence, unless the alteration is elsewhere (`NO_ALTERED_TRACK`).
    """
    people, all_people = choice.people, choice.people + choice.excluded_people
    if not people:
        return ()
    if not all(mask.is_empty for mask in masks.values()):
        strengths, is_anyone_altered = _measure_by_mask(all_people, masks), True
    elif record.original and (len(all_people) > 1 or people[0].is_ambiguous):
        strengths = _measure_by_original(all_people, record)
        shots = (shot for person in all_people for shot in person.shots)
        is_anyone_altered = any(_compute_median(shot.detections, strengths) >= 1 for shot in shots)
    else:
        return ()

    altered = tuple(track for track, person in enumerate(people) if _is_altered(person, strengths))
    if len(people) == 1 and not altered and is_anyone_altered and _is_partly_unaltered(people[0], strengths):
        return NO_ALTERED_TRACK
    return altered


def _is_altered(person: Person, strengths: Strengths) -> bool:
    """Require evidence in every shot, because a cut may switch to a similar-looking person."""
    shots = [shot for shot in person.shots if len(shot.detections) > SHORT_TRACK_FRAME_COUNT]
    is_altered = all(_compute_median(track.detections, strengths) >= 1 for track in (person, *shots))
    return is_altered and not _is_partly_unaltered(person, strengths)


def _is_partly_unaltered(person: Person, strengths: Strengths) -> bool:
    """Require one shot or three consecutive faces, because a mask or a swap can skip one or two frames."""
    values = [strengths[detection] for detection in person.detections if detection in strengths]
    window_maxima = [max(values[n : n + 3]) for n in range(len(values) - 2)]
    shots = [_compute_median(shot.detections, strengths) for shot in person.shots]
    return any(value < _MAX_UNALTERED_STRENGTH for value in window_maxima + shots)


def _compute_median(detections: Sequence[Detection], strengths: Strengths) -> float:
    """Return NaN if no detection was measured, so that every comparison is false."""
    values = [strengths[detection] for detection in detections if detection in strengths]
    return float(np.median(values)) if values else np.nan


def _measure_by_mask(all_people: Sequence[Person], masks: Mapping[int, Mask]) -> Strengths:
    """Only the inner face counts, as a neighbour's mask may reach into the box."""
    strengths = {}
    for detection in (detection for person in all_people for detection in person.detections):
        if detection.frame in masks:
            crop = masks[detection.frame].crop(
                detection.frame_size, _get_thumbnail_affine(detection), THUMBNAIL_SIDE_PX
            )
            strengths[detection] = float((crop[INNER_FACE] > 0).mean() / _MIN_MASK_FRACTION)
    return strengths


class _Difference(NamedTuple):
    """The difference between a face and the same region of the original, in grey levels after a blur."""

    raw: float
    """In the inner face."""
    face: float
    """`raw` without the colour shift that the background shares, since encoders differ in range and matrix."""
    noise: float
    """Like `face`, but in the hair and background, which show only compression and misalignment."""


def _measure_by_original(all_people: Sequence[Person], fake: StoredVideo) -> Strengths:
    try:
        with open_media(_get_original_files(fake)) as original:
            differences = _compare_with_original([d for p in all_people for d in p.detections], original)
    except UnreadableVideoError:
        return {}
    if original.metadata.damage:
        return {}

    # A moving person who is equal in both videos proves that they are synchronised. A much larger difference in
    # another person is then an alteration, even of the whole head, which leaves no unaltered background.
    raw = {detection: difference.raw for detection, difference in differences.items()}
    medians = {person: _compute_median(person.detections, raw) for person in all_people}
    moving = (medians[person] for person in all_people if not person.is_still)
    baseline = next((median for median in moving if median < _MIN_DIFFERENCE), np.inf)
    gross_threshold = max(_MIN_GROSS_DIFFERENCE, _BASELINE_FACTOR * baseline)
    is_synchronised = baseline < np.inf or original.metadata.frame_count == fake.frame_count
    noise_factor = _NOISE_FACTOR if is_synchronised else _UNSYNCED_NOISE_FACTOR

    strengths = {}
    for person in all_people:
        measured = {d: differences[d] for d in person.detections if d in differences}
        # Inter-frame coding leaves a residue of an alteration in later frames.
        residue = np.quantile([difference.face for difference in measured.values()] or [0], 0.75) / 3
        for detection, difference in measured.items():
            threshold = max(_MIN_DIFFERENCE, noise_factor * difference.noise, float(residue))
            strengths[detection] = max(difference.face / threshold, difference.raw / gross_threshold)
    return strengths


def _get_original_files(fake: StoredVideo) -> list[Path]:
    """A directory of frames is assumed to use the fake's file names."""
    names = fake.map_image_paths(fake.original or "") if fake.images else [fake.original or ""]
    return [Path(fake.root, name) for name in names]


@retry_on_reread
def _compare_with_original(detections: Sequence[Detection], original: Media) -> dict[Detection, _Difference]:
    faces_by_frame = {faces[0].frame: faces for faces in group_by_frame(detections)}
    differences, transforms = {}, {}
    for frame in original.get_frames_at(faces_by_frame):
        faces = faces_by_frame[frame.index]
        frame_sizes = (frame.width, frame.height), faces[0].frame_size
        if frame_sizes not in transforms:
            candidates = _list_frame_transforms(*frame_sizes)
            errors = [np.mean([_compute_difference(d, frame, p).noise for d in faces]) for p in candidates]
            transforms[frame_sizes] = candidates[np.argmin(errors)]
        differences.update({d: _compute_difference(d, frame, transforms[frame_sizes]) for d in faces})
    return differences


def _list_frame_transforms(original: Size, fake: Size) -> list[np.ndarray]:
    """List the possible maps from the original's frame to the fake's: stretched, or scaled and cropped or padded."""
    stretch = np.divide(fake, original)
    parameters = set()
    for scale in (stretch, np.full(2, stretch[0]), np.full(2, stretch[1]), np.ones(2)):
        margin = fake - scale * original
        for shift in (0 * margin, np.floor(margin / 2), margin):
            parameters.add((*scale, *(shift + (scale - 1) / 2).round(3)))
    return [np.array([(sx, 0, x), (0, sy, y), (0, 0, 1)]) for sx, sy, x, y in sorted(parameters)]


def _compute_difference(detection: Detection, original: Frame, transform: np.ndarray) -> _Difference:
    fake = detection.thumbnail.astype(np.float32)
    real = warp_thumbnail(original, _get_thumbnail_affine(detection) @ transform).astype(np.float32)
    in_both = np.asarray(fake.any(axis=2) & real.any(axis=2), np.uint8)  # outside a frame, all is black
    inside = cv2.erode(in_both, np.ones((3, 3))).view(bool)
    background = inside & _BACKGROUND
    if np.count_nonzero(background) < THUMBNAIL_SIDE_PX:
        return _Difference(0, 0, 255)

    def compute_magnitudes(difference: np.ndarray) -> np.ndarray:
        """Compression noise is fine-grained, so a blur removes most of it."""
        blur = max(1.5, 100 / float(get_box_sizes(detection.face)))
        return np.abs(cv2.GaussianBlur(difference * inside[..., None], (0, 0), blur)).max(axis=2)

    # A ridge regression from the original's colours to their change.
    terms = np.dstack([real, np.full((THUMBNAIL_SIDE_PX, THUMBNAIL_SIDE_PX), 128, np.float32)])
    samples = terms[background]
    gram = samples.T @ samples + 4 * len(samples) * np.eye(4)
    change = np.linalg.solve(gram, samples.T @ (fake - real)[background])
    raw, corrected = compute_magnitudes(fake - real), compute_magnitudes(fake - real - terms @ change)
    parts = raw[INNER_FACE], corrected[INNER_FACE], corrected[background]
    return _Difference(*(float(np.quantile(part, 0.95)) for part in parts))


def _get_thumbnail_affine(detection: Detection) -> np.ndarray:
    return compute_thumbnail_affines(detection.face[None])[0]
