"""Find shortcuts: properties of a video that predict its label but are not forgery artefacts."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import NormalDist

import numpy as np
from msgspec import Struct

from ffkit.core.records import FAKE, REAL
from ffkit.statistics.metrics import compute_auc
from ffkit.store import FACE_DTYPE, Store, StoredVideo

FLAGGED_AUC = 0.7
CONFIDENCE = 0.995
"""The level of each interval. The eleven features then have a combined false-positive rate of at most 5.5%."""
MAX_SAMPLED_VIDEOS = 300
"""The number of videos per class whose pixels are read."""
_MAX_BLACK_LEVEL = 20  # allows for compression noise, and for limited-range black (16) tagged as full range


class Shortcut(Struct, frozen=True):
    feature: str
    auc: float
    """From 0.5 (chance) to 1 (perfect separation), whichever class has the larger values."""
    interval: tuple[float, float]
    flagged: bool
    """Whether `auc` reaches `FLAGGED_AUC` and `interval` excludes 0.5."""
    real: str
    fake: str
    """The median or most common value of each class."""


def find_shortcuts(store: Store) -> list[Shortcut]:
    """Return the features in descending AUC. A feature that lacks videos of either class is omitted."""
    labelled = [video for video in store.videos if video.label is not None]
    readable = [video for video in labelled if video.status != "failed"]
    with_rate = [video for video in readable if video.bits_per_second]
    # Sorted by shard, so that each shard is opened once.
    with_faces = sorted((video for video in readable if video.face_count), key=lambda video: video.shard)
    # Read only each video's middle row, because a store can have millions of rows.
    middles = (
        store.shards.read_row(video.shard, video.first_row + video.face_count // 2) for video in with_faces
    )
    rows = np.frombuffer(b"".join(middles), FACE_DTYPE)
    sample = _sample_videos(with_faces)
    pixels = np.array(list(_measure_pixels(store, sample))).reshape(-1, 3)
    padding = _compute_padding(store, with_faces, rows)
    shortcuts = [
        _score_numeric("resolution", readable, [(v.width * v.height) ** 0.5 for v in readable], "{:,.0f} px"),
        _score_numeric("face size", with_faces, rows["box"][:, 2] - rows["box"][:, 0], "{:,.0f} px"),
        _score_numeric("length", readable, [v.frame_count for v in readable], "{:,.0f} frames"),
        _score_category("codec", readable, [v.codec for v in readable]),
        _score_numeric(
            "bit rate", with_rate, [v.bits_per_second / 1000 for v in with_rate], "{:,.0f} kbit/s"
        ),
        _score_numeric(
            "missing faces", labelled, [1 - compute_coverage(store, v) for v in labelled], "{:.0%}"
        ),
        _score_numeric("people", with_faces, [max(v.people, 1) for v in with_faces], "{:g}"),
        _score_numeric("crop outside the frame", with_faces, padding, "{:.0%}"),
        _score_numeric("black borders", sample, pixels[:, 2], "{:.0%}"),
        _score_numeric("brightness", sample, pixels[:, 0], "{:.0f}"),
        _score_numeric("sharpness", sample, pixels[:, 1], "{:.1f}"),
    ]
    return sorted(filter(None, shortcuts), key=lambda shortcut: -shortcut.auc)


def compute_coverage(store: Store, video: StoredVideo) -> float:
    """Return the fraction of sampled frames that have a face."""
    frames = video.face_count
    if frames and (video.people > 1 or store.settings.face == "all") and video.status == "partial":
        rows = store.read_rows(video)  # tracks can substitute different frames for one sampled frame
        frames = min(len(np.unique(rows[name])) for name in ("frame", "requested_frame"))
    return min(1, frames / video.sampled_frames) if video.sampled_frames else 0


def _compute_padding(store: Store, videos: Sequence[StoredVideo], rows: np.ndarray) -> np.ndarray:
    """Return the fraction of each crop that lies outside its frame, estimated on a grid."""
    if store.settings.precropped:  # an imported crop is its whole frame
        return np.zeros(len(rows))
    size, inverses = store.settings.size, np.linalg.inv(rows["affine"][:, :, :2])
    frame_sizes = np.array([(video.width, video.height) for video in videos], np.float32).reshape(-1, 2)
    origins = -np.einsum("nij,nj->ni", inverses, rows["affine"][:, :, 2]) + 0.5

    def sample_grid(indices: np.ndarray, steps: int) -> np.ndarray:
        axis = np.linspace(0.02 * size, 0.98 * size, steps, dtype=np.float32)
        grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
        points = grid @ inverses[indices].transpose(0, 2, 1) + origins[indices, None]
        return ((points < 0) | (points > frame_sizes[indices, None])).any(axis=2).mean(axis=1)

    fractions = sample_grid(np.arange(len(rows)), steps=2)  # the corners alone rule out most crops
    for indices in np.array_split(np.flatnonzero(fractions), 1 + len(rows) // 4096):
        fractions[indices] = sample_grid(indices, steps=25)
    return fractions


def _sample_videos(videos: Sequence[StoredVideo]) -> list[StoredVideo]:
    by_id = sorted(videos, key=lambda video: video.id)
    classes = ([video for video in by_id if video.label == label] for label in (REAL, FAKE))
    return [
        v for group in classes for v in random.Random(0).sample(group, min(len(group), MAX_SAMPLED_VIDEOS))
    ]


def _measure_pixels(store: Store, videos: Sequence[StoredVideo]) -> Iterator[np.ndarray]:
    """Yield the brightness, sharpness (both of the central half) and border fraction of each middle face."""
    margin = store.settings.size // 4
    for video in videos:
        faces = store.read(video, [video.face_count // 2])
        grey = faces.images[0][margin:-margin, margin:-margin] @ np.array([0.299, 0.587, 0.114], np.float32)
        laplacian = np.diff(grey, 2, axis=0)[:, 1:-1] + np.diff(grey, 2, axis=1)[1:-1]
        is_border = _find_black_borders(faces.images[0])
        if not store.settings.precropped:  # padding outside the frame is a separate feature
            (rows, columns), affine = np.nonzero(is_border), faces.rows["affine"][0]
            points = (np.column_stack([columns, rows]) - affine[:, 2]) @ np.linalg.inv(affine[:, :2]).T
            is_border[rows, columns] = ((points >= 0) & (points + 1 <= (video.width, video.height))).all(
                axis=1
            )
        # Rounding keeps floating-point noise from breaking ties.
        yield np.round([float(grey.mean()), float(np.abs(laplacian).mean()), is_border.mean()], 3)


def _find_black_borders(image: np.ndarray) -> np.ndarray:
    """Mark the black pixels that a horizontal or vertical run of black connects to an edge of `image`."""
    is_black = np.maximum.reduce([image[..., channel] for channel in range(3)]) <= _MAX_BLACK_LEVEL
    runs = (np.rot90(np.logical_and.accumulate(np.rot90(is_black, turns)), -turns) for turns in range(4))
    return np.logical_or.reduce(list(runs))


def _score_numeric(
    feature: str, videos: Sequence[StoredVideo], values: Sequence[float] | np.ndarray, template: str
) -> Shortcut | None:
    reals, fakes = _split_by_class(videos, np.asarray(values).tolist())
    if not reals or not fakes:
        return None
    return _create_shortcut(
        feature, [reals, fakes], [template.format(np.median(group)) for group in (reals, fakes)]
    )


def _score_category(feature: str, videos: Sequence[StoredVideo], values: list[str]) -> Shortcut | None:
    reals, fakes = map(Counter, _split_by_class(videos, values))
    if not reals or not fakes:
        return None
    fake_rates = _split_by_class(videos, [fakes[value] / (fakes[value] + reals[value]) for value in values])
    return _create_shortcut(feature, fake_rates, [counts.most_common(1)[0][0] for counts in (reals, fakes)])


def _split_by_class(videos: Sequence[StoredVideo], values: list) -> list[list]:
    pairs = list(zip(videos, values, strict=True))
    return [[value for video, value in pairs if video.label == label] for label in (REAL, FAKE)]


def _create_shortcut(feature: str, class_values: list[list[float]], typical_values: list[str]) -> Shortcut:
    reals, fakes = class_values
    strength = 0.5 + abs(compute_auc(reals, fakes) - 0.5)
    low, high = _compute_interval(strength, len(reals), len(fakes))
    return Shortcut(feature, strength, (low, high), strength >= FLAGGED_AUC and low > 0.5, *typical_values)


def _compute_interval(observed_auc: float, real_count: int, fake_count: int) -> tuple[float, float]:
    """Compute a confidence interval with Newcombe's form of the Hanley-McNeil variance.

    A bootstrap is unsuitable: if a few videos separate by chance, every resample has an AUC of 1.
    """
    aucs = np.linspace(0, 1, 2001)
    spread = ((real_count + fake_count) / 2 - 1) * ((1 - aucs) / (2 - aucs) + aucs / (1 + aucs))
    deviation = np.sqrt(aucs * (1 - aucs) * (1 + spread) / (real_count * fake_count))
    is_plausible = np.abs(aucs - observed_auc) <= NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * deviation
    plausible = [observed_auc, *aucs[is_plausible]]
    return float(min(plausible)), float(max(plausible))
