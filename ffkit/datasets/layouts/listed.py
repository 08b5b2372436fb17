"""Datasets whose metadata files list every video: LAV-DF, AV-Deepfake1M and Deepfake-Eval-2024.

A label describes the picture, so a video in which only the audio is altered is real.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ffkit.core.errors import InputError
from ffkit.core.records import FAKE, REAL, SPLITS, Segments
from ffkit.datasets import tree
from ffkit.datasets.inventory import Entry, Inventory, MediaItem, to_lookup_key
from ffkit.datasets.labels import LABELS, SPLIT_NAMES
from ffkit.datasets.manifest import Manifest
from ffkit.datasets.roots import unwrap_root
from ffkit.datasets.textfiles import normalize_path, read_json
from ffkit.datasets.video_table import read_cells

_LABEL_COLUMN, _SPLIT_COLUMN = "video ground truth", "finetuning set"


class _Video(NamedTuple):
    location: str
    path: str
    label: int | None
    split: str
    target: str = ""
    original: str = ""
    frame_count: int = 0
    segments: Segments | None = None
    """None if the dataset has no segments."""


class _LavdfRecord(Struct, gc=False):
    file: str
    split: str
    modify_video: bool
    fake_periods: Segments
    original: str | None = None
    video_frames: int = 0


class _AvDeepfakeRecord(Struct, gc=False):
    file: str
    modify_type: Literal["real", "audio_modified", "visual_modified", "both_modified"]
    visual_fake_segments: Segments
    original: str | None = None
    video_frames: int = 0


def _read_lavdf(path: Path) -> Iterator[_Video]:
    for record in read_json(path, list[_LavdfRecord], limit_size=False):
        yield _Video(
            location=f"{path}, {record.file}",
            path=record.file,
            label=FAKE if record.modify_video else REAL,
            split=record.split,
            target=to_lookup_key(record.original or record.file),
            original=record.original or "",
            frame_count=record.video_frames,
            segments=record.fake_periods,
        )


def _read_avdeepfake1m(path: Path) -> Iterator[_Video]:
    split = path.name.partition("_")[0]
    for record in read_json(path, list[_AvDeepfakeRecord], limit_size=False):
        yield _Video(
            location=f"{path}, {record.file}",
            path=f"{split}/{record.file}",
            label=FAKE if record.modify_type in ("visual_modified", "both_modified") else REAL,
            split=split,
            target=normalize_path(record.file).rsplit("/", 2)[0],  # the video that the clip was cut from
            original=f"{split}/{record.original}",
            frame_count=record.video_frames,
            segments=record.visual_fake_segments,
        )


def _read_deepfakeeval(path: Path) -> Iterator[_Video]:
    for location, cells in read_cells(path, "Filename and Video Ground Truth", label_column=_LABEL_COLUMN):
        if (label := cells.get(_LABEL_COLUMN, "").lower()) not in (*LABELS, "unknown"):
            raise InputError(f"{location}: the label {label!r} is not Real, Fake or Unknown. Correct it.")
        yield _Video(
            location,
            f"video-data/{cells.get('filename', '')}",
            LABELS.get(label),
            cells.get(_SPLIT_COLUMN, ""),
        )


class _Layout(NamedTuple):
    tables: tuple[str, ...]
    read_table: Callable[[Path], Iterator[_Video]]
    has_table_per_split: bool = False
    """Otherwise the tables are alternatives, in order of preference."""


LAYOUTS = {
    "lavdf": _Layout(("metadata.min.json", "metadata.json"), _read_lavdf),
    "avdeepfake1m": _Layout(tuple(f"{split}_metadata.json" for split in SPLITS), _read_avdeepfake1m, True),
    "deepfakeeval": _Layout(
        ("video-metadata-publish-with-links.csv", "video-metadata-publish.csv"), _read_deepfakeeval
    ),
}


def has_dataset(root: Path, layout: str) -> bool:
    tables = _find_tables(root, LAYOUTS[layout])
    # DFDC also has a `metadata.json`, but no split directories next to it.
    return bool(tables) and (
        layout != "lavdf" or any((root / name).is_dir() for name in ("train", "dev", "test"))
    )


def _find_tables(root: Path, layout: _Layout) -> list[str]:
    return [name for name in layout.tables if (root / name).is_file()][
        : None if layout.has_table_per_split else 1
    ]


def read_inventory(manifest: Manifest, root: Path) -> Inventory:
    layout = LAYOUTS[manifest.layout]
    inventory = Inventory(root := unwrap_root(root, lambda path: bool(_find_tables(path, layout)), manifest))
    videos: dict[str, tuple[_Video, Entry, str]] = {}
    for table in _find_tables(root, layout):
        for video in layout.read_table(root / table):
            entry = _create_entry(video, manifest.title)
            first, first_entry, _ = videos.setdefault(entry.key, (video, entry, table))
            if (first_entry, first.split) != (entry, video.split):
                videos[entry.key] = video, replace(entry, label=None, method="", segments=()), table
            inventory.tables.setdefault(table, set()).add(entry.key)
    for video, entry, _ in videos.values():
        inventory.listed[entry] = None if entry.label is None else SPLIT_NAMES[video.split.lower()]
    inventory.paths = list(tree.walk_files(root)) if videos else []
    # An archive may have been unpacked into a directory of its name, as in `train/train/`.
    keys = {
        path: to_lookup_key(re.sub(r"^([^/]+/)\1", r"\1", path))
        for path in filter(tree.is_video, inventory.paths)
    }
    ids = {key: path for path, key in keys.items()}
    for path, key in keys.items():
        if key not in videos:
            inventory.unlisted.append(path)
            continue
        video, entry, table = videos[key]
        inventory.files.append(MediaItem(path).to_file(entry, root, table=table))
        inventory.tables[table].add(to_lookup_key(path))
        # A replacement of another length shifts the frames, so that they no longer pair with the original's.
        original_key = to_lookup_key(video.original)
        is_listed = entry.label == FAKE and original_key in ids and original_key in videos
        if is_listed and videos[original_key][0].frame_count == video.frame_count:
            inventory.originals[path] = ids[original_key]
    if not inventory.files:
        raise InputError(
            f"Expected {' or '.join(layout.tables)} in {root}, and the videos that it lists. Found no such video, "
            f"only {tree.describe_contents(root)}. Check `root` and `dataset`."
        )
    if unknown := [file.id for file in inventory.files if file.entry.label is None]:
        inventory.notes.append(
            f"{len(unknown):,} videos have an unknown label, conflicting rows or invalid segments, and are in no "
            f"split: {tree.join_truncated(unknown, 3)}."
        )
    return inventory


def _create_entry(video: _Video, fake_method: str) -> Entry:
    if video.split.lower() not in SPLIT_NAMES:
        raise InputError(f"{video.location}: unknown split {video.split!r}. Restore the published file.")
    label, segments = video.label, tuple(sorted(video.segments or ())) if video.label == FAKE else ()
    if label == FAKE and video.segments is not None and not (segments and all(a <= b for a, b in segments)):
        label, segments = None, ()  # as a fake without segments, all its frames would count as altered
    key = to_lookup_key(video.path)
    return Entry(
        key=key,
        label=label,
        method={REAL: "real", FAKE: fake_method, None: ""}[label],
        target=video.target or key,
        group_known=bool(video.target),
        segments=segments,
    )
