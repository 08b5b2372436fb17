"""The records that a layout reader produces, before splits are assigned."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ffkit.core.errors import InputError
from ffkit.core.records import Segments

from .textfiles import normalize_path
from .tree import remove_media_suffix


class Entry(Struct, frozen=True, kw_only=True, gc=False):
    """A video of the dataset, on disk or only listed. No field depends on the root or the compression."""

    key: str
    label: int | None
    method: str
    target: str
    source: str = ""
    group_known: bool = True
    in_paper: bool = True
    is_identified: bool = True
    """False if the name does not identify its footage: it may be a renamed test video."""
    clip: str = ""
    """For a still that is named like a frame, its video."""
    footage_dataset: str = ""
    """The dataset that `target` and `source` refer to, if that varies between videos."""
    segments: Segments = ()


class VideoFile(Struct, frozen=True, kw_only=True, gc=False):
    """An entry's files on disk. Paths are relative to `root`; `table` is the table that labels it."""

    entry: Entry
    root: str
    id: str
    compression: str
    mask: str | None
    table: str
    images: tuple[str, ...]
    landmarks: str | None


class MediaItem(NamedTuple):
    """A video file, a still, or a video that is stored as images."""

    id: str
    images: tuple[str, ...] = ()
    mask: str | None = None
    landmarks: str | None = None
    clip: str = ""

    def to_file(
        self, entry: Entry, root: Path, *, prefix: str = "", compression: str = "", table: str = ""
    ) -> VideoFile:
        """Attach the entry. `prefix` makes this item's paths relative to `root`."""
        video_id, images = prefix + self.id, tuple(prefix + image for image in self.images)
        for path in (video_id, *images):
            if not path.isascii() and path.encode(errors="replace").decode() != path:
                raise InputError(f"The file name {os.fsencode(root / path)!r} is not UTF-8. Rename it.")
        return VideoFile(
            entry=entry,
            root=str(root),
            id=video_id,
            compression=compression,
            mask=self.mask and prefix + self.mask,
            table=table,
            images=images,
            landmarks=self.landmarks and prefix + self.landmarks,
        )


@dataclass
class Inventory:
    root: Path
    files: list[VideoFile] = field(default_factory=list)
    listed: dict[Entry, str | None] = field(default_factory=dict)
    """The videos in the dataset's lists, each with its published split."""
    tables: dict[str, set[str]] = field(default_factory=dict)
    """For each table that was read, the `to_lookup_key` of each of its videos."""
    precropped: str = ""
    lists_missing: bool = False
    expected: dict[str, int] = field(default_factory=dict)
    """The video count per method in a complete download."""
    distortions: dict[str, tuple[tuple[str, int], ...]] = field(default_factory=dict)
    """By target, the (kind, level) steps that were applied to its fake."""
    originals: dict[str, str] = field(default_factory=dict)
    """By a fake's id, the id of its original, if the dataset's metadata names it."""
    paths: list[str] | None = None
    """Every file below `root`, if the layout reader listed them."""
    unlisted: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def to_lookup_key(path: str) -> str:
    """Normalise a path so that a file matches every spelling of it in a list."""
    return remove_media_suffix(normalize_path(path)).casefold()


def list_path_suffixes(path: str) -> list[str]:
    """For `a/b/c.mp4`, return the lookup keys `a/b/c`, `b/c` and `c`."""
    parts = to_lookup_key(path).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
