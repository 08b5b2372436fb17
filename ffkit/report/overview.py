"""Summary statistics of a store."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from ffkit.core.records import CLASS_NAMES, REAL, SCHEMES, SPLITS
from ffkit.datasets import Leakage, count_leakage
from ffkit.store import STATUSES, Settings, Store, StoredVideo
from ffkit.store.loaders.dataset import find_altered_faces, is_partly_altered

from .shortcuts import Shortcut, compute_coverage, find_shortcuts


class Coverage(Struct, frozen=True, kw_only=True):
    class_name: str
    method: str | None
    """None for the row that sums a class's several methods."""
    videos: int
    statuses: dict[str, int]
    faces: int
    frames_with_face: float
    """The fraction of sampled frames, averaged over the videos."""
    several_people: int
    """The number of videos with more than one person."""


class SchemeCounts(Struct, frozen=True, kw_only=True):
    scheme: str
    videos: dict[str, dict[str, int]]
    """By split and class."""
    leakage: Leakage


class Overview(Struct, frozen=True, kw_only=True):
    path: str
    datasets: list[str]
    settings: Settings
    videos: int
    faces: int
    pending: int
    shards: int
    bytes: int
    fingerprint: str
    interlaced: int
    """The number of interlaced videos, in which moving faces have combing artefacts."""
    altered_unknown: int
    """The number of fakes whose altered person is unknown. Training excludes them."""
    coverage: list[Coverage]
    splits: list[SchemeCounts]
    unavailable_schemes: list[str]
    """The schemes whose split lists were missing at extraction."""
    shortcuts: list[Shortcut]


def describe_store(store: Store) -> Overview:
    """Return the counts, splits, leakage and shortcuts of `store`, as `ffkit info` prints them."""
    available = [scheme for scheme in SCHEMES if all(scheme in video.splits for video in store.videos)]
    return Overview(
        path=str(store.path),
        datasets=sorted({video.dataset for video in store.videos}),
        settings=store.settings,
        videos=len(store.videos),
        faces=store.face_count,
        pending=len(store.pending),
        shards=len(store.shard_bytes),
        bytes=sum(store.shard_bytes.values()),
        fingerprint=store.fingerprint,
        interlaced=sum(video.interlaced for video in store.videos),
        altered_unknown=sum(
            not find_altered_faces(store, v).any()
            for v in store.videos
            if v.face_count and is_partly_altered(v)
        ),
        coverage=_build_coverage_table(store),
        splits=[_count_splits(store.videos, scheme) for scheme in available],
        unavailable_schemes=[scheme for scheme in SCHEMES if scheme not in available],
        shortcuts=find_shortcuts(store),
    )


def group_by_method(videos: Iterable[StoredVideo]) -> dict[tuple[str, str], list[StoredVideo]]:
    """Group videos by class name and method, in the order real, fake, unlabelled."""
    groups = defaultdict(list)
    for video in videos:
        groups[CLASS_NAMES[video.label], video.method].append(video)
    return {key: groups[key] for key in sorted(groups, key=lambda key: (key[0] != CLASS_NAMES[REAL], key))}


def _build_coverage_table(store: Store) -> list[Coverage]:
    groups = group_by_method(store.videos)
    table = []
    for label, class_name in CLASS_NAMES.items():
        rows = [
            _count_coverage(store, *key, videos) for key, videos in groups.items() if key[0] == class_name
        ]
        if len(rows) > 1:
            rows.insert(
                0, _count_coverage(store, class_name, None, [v for v in store.videos if v.label == label])
            )
        table += rows
    return table


def _count_coverage(
    store: Store, class_name: str, method: str | None, videos: Sequence[StoredVideo]
) -> Coverage:
    statuses = Counter(video.status for video in videos)
    return Coverage(
        class_name=class_name,
        method=method,
        videos=len(videos),
        statuses={status: statuses[status] for status in STATUSES},
        faces=sum(video.face_count for video in videos),
        frames_with_face=sum(compute_coverage(store, video) for video in videos) / len(videos),
        several_people=sum(video.people > 1 for video in videos),
    )


def _count_splits(videos: Sequence[StoredVideo], scheme: str) -> SchemeCounts:
    counts = Counter((video.splits[scheme], video.label) for video in videos)
    classes = {label: name for label, name in CLASS_NAMES.items() if label is not None}
    return SchemeCounts(
        scheme=scheme,
        videos={split: {name: counts[split, label] for label, name in classes.items()} for split in SPLITS},
        leakage=count_leakage(videos, scheme),
    )
