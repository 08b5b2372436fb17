"""The index file that `ffkit export` writes, through which an export is read back as a dataset."""

from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ffkit.core.errors import InputError
from ffkit.core.records import VideoRecord
from ffkit.datasets.textfiles import read_json

INDEX_FILENAME = "ffkit-videos.json"


class ExportIndex(Struct, frozen=True):
    videos: list[VideoRecord]
    """The store's records, with the exported files as their `images`."""


def read_export(root: Path) -> list[VideoRecord] | None:
    """Return None if `root` is not an export."""
    if not (root / INDEX_FILENAME).is_file():
        return None
    videos = read_json(root / INDEX_FILENAME, ExportIndex, limit_size=False).videos
    for video in videos:
        paths = (*video.images, video.mask or "", video.landmarks or "")
        if not video.images or any(path.startswith("/") or ".." in path.split("/") for path in paths):
            raise InputError(
                f"{root / INDEX_FILENAME} has an invalid file path for {video.id}. Export again."
            )
    if not videos:
        raise InputError(f"{root / INDEX_FILENAME} lists no video. Export again.")
    return [replace(video, root=str(root)) for video in videos]


def encode_index(videos: Iterable[VideoRecord]) -> bytes:
    return msgspec.json.encode(ExportIndex(list(videos)))
