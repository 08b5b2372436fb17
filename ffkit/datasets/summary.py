"""Compare a scan's video counts with the dataset's expected counts."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct, field

from ffkit.core.records import CLASS_NAMES, SCHEMES, SPLITS, VideoRecord
from ffkit.statistics.split_leakage import Leakage, count_leakage

from .scanner import Scan


class MethodCount(Struct, kw_only=True):
    class_name: str
    method: str
    actual: int = field(name="found")
    expected: int | None
    actual_in_split: dict[str, int] = field(name="found_in_split")
    expected_in_split: dict[str, int]
    masks: int


class ScanSummary(Struct, kw_only=True):
    """`selected`, `empty` and `store_bytes` describe the selected videos, and the other fields the whole scan."""

    dataset: str
    root: str
    scheme: str
    counts: list[MethodCount]
    selected: int
    missing: list[str]
    empty: list[str]
    unlisted: list[str]
    skipped: list[str]
    leakage: list[Leakage]
    store_bytes: int
    reading: str
    notes: list[str]


def summarize_scan(
    scan: Scan, videos: Sequence[VideoRecord], *, scheme: str = "official", frames: int = 32, size: int = 256
) -> ScanSummary:
    """Count a scan's videos by method and split, and estimate the store's size.

    Args:
        scan: The result of `scan_dataset`.
        videos: The videos that are selected for extraction.
        scheme: The split scheme to count by.
        frames: Sampled frames per video.
        size: The side of a crop, in pixels.

    Returns:
        The report that `ffkit scan` prints.
    """
    channel_count = sum((4 if video.mask else 3) * video.get_max_face_count(frames) for video in videos)
    return ScanSummary(
        dataset=scan.name,
        root=str(scan.root),
        scheme=scheme,
        counts=list(_count_methods(scan, scheme)),
        selected=len(videos),
        missing=scan.missing,
        empty=[video.id for video in videos if _is_empty(video)],
        unlisted=scan.unlisted,
        skipped=scan.skipped,
        leakage=[count_leakage(scan.videos, s) for s in SCHEMES if any(s in v.splits for v in scan.videos)],
        store_bytes=channel_count * size**2,
        reading=scan.image_description,
        notes=scan.notes,
    )


def _count_methods(scan: Scan, scheme: str) -> Iterator[MethodCount]:
    classes = {method: "real" if method == "real" else "fake" for method in scan.expected}
    classes |= {video.method: CLASS_NAMES[video.label] for video in scan.videos}
    split_counts = Counter((video.method, video.splits.get(scheme)) for video in scan.videos)
    mask_counts = Counter(video.method for video in scan.videos if video.mask)
    for method in sorted(classes, key=lambda method: (classes[method] != "real", method)):
        published = {
            split: count for (name, split), count in scan.expected_in_split.items() if name == method
        }
        if "val" not in published:  # val is then drawn from train, whose published count no longer applies
            published.pop("train", None)
        yield MethodCount(
            class_name=classes[method],
            method=method,
            actual=sum(split_counts[method, split] for split in (*SPLITS, None)),
            expected=scan.expected.get(method),
            actual_in_split={split: split_counts[method, split] for split in SPLITS},
            expected_in_split=published if scheme == "official" else {},
            masks=mask_counts[method],
        )


def _is_empty(video: VideoRecord) -> bool:
    try:
        return video.files[0].stat().st_size == 0
    except OSError:  # a broken symbolic link
        return True
