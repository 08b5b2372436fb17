"""Appearance descriptors from thumbnails: whether two show one person, and whether a face is a still photo.

There is no face recognition model. Shape and colour suffice within one video, where clothes and light are constant.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from ffkit.faces.alignment.crops import PRESETS
from ffkit.faces.detection.engine import FrameLike

THUMBNAIL_SIDE_PX = 64
"""The side in pixels of a thumbnail, which is an `aligned` crop whatever the stored preset."""
INNER_FACE = np.s_[20:54, 19:45]
"""The part of a thumbnail from brows to chin."""

_HEAD, _SHAPE_CELLS = np.s_[4:56, 12:52], np.s_[3:30:2, 7:26:2]
_TORSO_SIZE = (24, 16)
_TO_TORSO = np.array([(0.25, 0, 4), (0, 0.25, -14), (0, 0, 1)])
_DIRECTIONS = np.array([np.cos(np.arange(8) * np.pi / 4), np.sin(np.arange(8) * np.pi / 4)], np.float32)
_MIRRORED_DIRECTIONS = (4 - np.arange(8)) % 8
_COLOUR_BINS = (10, 14, 14)
_COLOUR_STEPS, _MIDDLE_BINS = np.vstack([0.3, 0.08, 0.08]), np.vstack(_COLOUR_BINS) / 2

_SHAPE_THRESHOLD, _COLOUR_THRESHOLD = 0.53, 0.62

_EYES_TO_MOUTH = np.s_[18:54, 18:46]
_MAX_COMPARED_THUMBNAILS = 16
# A photo's largest change is a small fraction of its contrast, and somewhat larger if it moves.
_STATIC_CHANGE, _MOTION_FACTOR = 0.045, 1.8
# Heavy compression makes it larger, but never many times the median change.
_NOISY_CHANGE, _MAX_PEAK_TO_MEDIAN = 0.13, 2.35


def compute_thumbnail_affines(faces: np.ndarray) -> np.ndarray:
    return PRESETS["aligned"].compute_affines(faces, np.zeros((len(faces), 2)), THUMBNAIL_SIDE_PX)


def warp_thumbnail(frame: FrameLike, affine: np.ndarray, *, smooth: bool = True) -> np.ndarray:
    """Warp a thumbnail. `smooth` supersamples it, without which a large moving face aliases."""
    samples = int(np.clip(np.ceil(1 / np.hypot(*affine[0, :2])), 1, 3)) if smooth else 1
    if samples == 1:
        return frame.warp_thumbnail(affine, (THUMBNAIL_SIDE_PX, THUMBNAIL_SIDE_PX))
    image = frame.warp_thumbnail(
        affine * samples + [(0, 0, (samples - 1) / 2)], (THUMBNAIL_SIDE_PX * samples,) * 2
    )
    return cv2.resize(image, (THUMBNAIL_SIDE_PX, THUMBNAIL_SIDE_PX), interpolation=cv2.INTER_AREA)


def zoom_thumbnail(image: np.ndarray, factor: float) -> np.ndarray:
    """Simulate landmarks that were detected closer together or farther apart."""
    affine = cv2.getRotationMatrix2D((THUMBNAIL_SIDE_PX / 2, THUMBNAIL_SIDE_PX / 2 + 2), 0, factor)
    return cv2.warpAffine(
        image, affine, (THUMBNAIL_SIDE_PX, THUMBNAIL_SIDE_PX), borderMode=cv2.BORDER_REPLICATE
    )


def warp_torso(frame: FrameLike, affine: np.ndarray) -> np.ndarray:
    """Return a low-resolution image of the region below the chin, given the affine of the face's thumbnail."""
    return frame.warp_thumbnail(_TO_TORSO[:2] @ np.vstack([affine, (0, 0, 1)]), _TORSO_SIZE)


def is_on_chest(point: np.ndarray, face: np.ndarray) -> bool:
    x, y = compute_thumbnail_affines(face[None])[0] @ (*point, 1) / THUMBNAIL_SIDE_PX
    return bool(0 < x < 1 and 1 < y < 2.5)


@dataclass(frozen=True)
class Descriptors:
    """Appearance descriptors, one row per face. All are unit vectors, but a torso outside the frame is zero."""

    shape: np.ndarray
    head_colours: np.ndarray
    torso_colours: np.ndarray

    @classmethod
    def from_thumbnails(cls, thumbnails: Sequence[np.ndarray], torsos: Sequence[np.ndarray]) -> Self:
        rows = []
        for head, body in zip(thumbnails, torsos, strict=True):
            gain = np.float32(128 / max(head[INNER_FACE].mean(), 1))  # exposure does not indicate identity
            colours = map(_compute_colour_histogram, (head[_HEAD] * gain, body * gain))
            rows.append((_compute_gradient_histograms(head * gain), *colours))
        return cls(*map(np.stack, zip(*rows, strict=True)))

    def __getitem__(self, rows: slice) -> "Descriptors":
        return Descriptors(self.shape[rows], self.head_colours[rows], self.torso_colours[rows])

    def compute_distances(self, other: "Descriptors") -> np.ndarray:
        """Return the pairwise distances, which are below 1 for faces of one person.

        A similar shape compensates for a change of light or background, and similar colours for a head turn.
        """
        shape_distances = _compute_distances(self.shape, other.shape)
        shape_distances += _compute_distances(self.head_colours, other.head_colours) / 4
        colour_distances = self.compute_colour_distances(other) + shape_distances / 2
        return np.minimum(shape_distances / _SHAPE_THRESHOLD, colour_distances / _COLOUR_THRESHOLD)

    def compute_colour_distances(self, other: "Descriptors") -> np.ndarray:
        """Return the pairwise distances of head and torso colours: 0 if equal, about 1.4 if disjoint."""
        head = _compute_distances(self.head_colours, other.head_colours)
        has_torsos = np.outer(self.torso_colours.any(axis=1), other.torso_colours.any(axis=1))
        body = np.where(has_torsos, _compute_distances(self.torso_colours, other.torso_colours), 1.7 * head)
        return np.sqrt((head**2 + body**2) / 2)


class FaceChange(NamedTuple):
    """How much a face changes beyond the motion of a planar photo, as fractions of its contrast."""

    peak: float
    """The standard deviation over time, at the pixels that change most."""
    sustained: float
    """Like `peak`, but robust to a change in a minority of the frames, such as an occlusion."""
    is_still: bool
    """Whether compression alone explains the change."""


def measure_change(
    thumbnails: Sequence[np.ndarray], face_size: float, *, has_moved: bool = False
) -> FaceChange:
    """Compare the `thumbnails` of one face. With fewer than three, the face counts as live.

    Compression changes a photo slightly and uniformly. A live face changes more, or locally at the eyes and mouth.
    """
    if len(thumbnails) < 3:
        return FaceChange(np.inf, np.inf, is_still=False)
    indices = np.linspace(0, len(thumbnails) - 1, min(len(thumbnails), _MAX_COMPARED_THUMBNAILS), dtype=int)
    blur = max(0.8, 76 / face_size)  # two of the frame's pixels
    greys = [cv2.cvtColor(thumbnails[i], cv2.COLOR_RGB2GRAY).astype(np.float32) for i in indices]
    greys = [cv2.GaussianBlur(grey, (0, 0), blur) for grey in greys]
    template = np.median(np.stack(greys), axis=0)[_EYES_TO_MOUTH].copy()
    aligned = np.stack([_align_to_template(template, grey) for grey in greys])

    # Regress out light and focus, which change the whole face uniformly.
    median = np.median(aligned, axis=0)
    terms = [median, cv2.Laplacian(median, -1), *np.indices(median.shape), np.ones_like(median)]
    regressors, pixels = np.dstack(terms).reshape(median.size, -1), aligned.reshape(len(aligned), -1).T
    residuals = pixels - regressors @ np.linalg.lstsq(regressors, pixels, rcond=None)[0]
    changes, deviations = residuals.std(axis=1), np.abs(residuals - np.median(residuals, axis=1)[:, None])
    sustained = np.quantile(np.quantile(deviations, 0.6, axis=1), 0.99)
    peak, median_change, contrast = np.quantile(changes, 0.99), np.median(changes), max(median.std(), 1e-3)
    is_static = peak < min(1, _STATIC_CHANGE * contrast) * (_MOTION_FACTOR if has_moved else 1)
    is_uniform = peak < min(_NOISY_CHANGE * contrast, _MAX_PEAK_TO_MEDIAN * (median_change + 0.1))
    return FaceChange(float(peak / contrast), float(sustained / contrast), bool(is_static or is_uniform))


def _align_to_template(template: np.ndarray, grey: np.ndarray) -> np.ndarray:
    """Warp the face in `grey` by the homography that best fits `template`."""
    rows, columns = _EYES_TO_MOUTH
    warp: Any = np.array([(1, 0, columns.start), (0, 1, rows.start), (0, 0, 1)], np.float32)
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-5)
    try:
        warp = cv2.findTransformECC(
            template, grey, warp, cv2.MOTION_HOMOGRAPHY, criteria, np.ones_like(grey, np.uint8), 1
        )[1]
    except cv2.error:  # ECC did not converge
        return grey[_EYES_TO_MOUTH]
    return cv2.warpPerspective(grey, warp, template.shape[::-1], flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)


def _compute_gradient_histograms(head: np.ndarray) -> np.ndarray:
    """Sum the gradient histograms of the face and its mirror image, so that left and right profiles match."""
    grey = np.log(
        cv2.resize(head, (THUMBNAIL_SIDE_PX // 2,) * 2, interpolation=cv2.INTER_AREA).mean(axis=2) + 12
    )
    dy, dx = np.gradient(grey)
    projections = (np.dstack([dx, dy]) @ _DIRECTIONS).clip(min=0)
    energy = cv2.GaussianBlur(projections**2 / (np.hypot(dx, dy)[..., None] + 1e-6), (0, 0), 1)
    cells = (energy + energy[:, ::-1, _MIRRORED_DIRECTIONS])[_SHAPE_CELLS]
    normalised = np.sqrt(cells / (cells.sum(axis=2, keepdims=True) + 0.06)).ravel()
    centred = normalised - normalised.mean()
    return centred / max(float(np.linalg.norm(centred)), 1e-6)


def _compute_colour_histogram(image: np.ndarray) -> np.ndarray:
    """Return the root of a smoothed histogram of brightness and two colour ratios, for pixels in the frame."""
    planes = image.reshape(-1, 3).T.copy()  # NumPy is slow along an axis of three
    is_inside = planes.any(axis=0)
    if np.count_nonzero(is_inside) < 0.2 * is_inside.size:
        return np.zeros(prod(_COLOUR_BINS), np.float32)
    red, green, blue = np.log((planes + 16) / 144)
    values = np.array([(red + green + blue) / 3 + 0.6, red - green, blue - green])
    bins = (values / _COLOUR_STEPS + _MIDDLE_BINS).astype(int)
    flat = np.ravel_multi_index(tuple(bins), _COLOUR_BINS, mode="clip")[is_inside]
    counts = np.bincount(flat, minlength=prod(_COLOUR_BINS)).astype(np.float32).reshape(_COLOUR_BINS)
    smoothed = cv2.GaussianBlur(counts, (3, 3), 0.6).reshape(-1, _COLOUR_BINS[2])
    smoothed = cv2.GaussianBlur(smoothed, (3, 1), 0.6)
    return np.sqrt(smoothed / smoothed.sum()).ravel()


def _compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.sqrt((2 - 2 * first @ second.T).clip(min=0))
