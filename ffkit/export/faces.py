"""The faces that every format exports, with safe and unique names."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from ffkit.core.errors import InputError
from ffkit.datasets.tree import remove_media_suffix
from ffkit.store import Store, StoredVideo
from ffkit.store.loaders.dataset import binarise_mask, find_altered_faces, is_partly_altered

from .output_files import OutputFile, create_png_file

NO_SPLIT = "no_split"


class StoredFace(NamedTuple):
    store: Store
    video: StoredVideo
    face_index: int
    """Among the faces of `video`."""
    frame: int
    track: int
    track_suffix: str
    """Distinguishes the people of a video in file names. Empty if there is only one."""
    has_stored_mask: bool

    def read_row(self) -> bytearray:
        return self.store.shards.read_row(self.video.shard, self.video.first_row + self.face_index)

    def read_image(self) -> np.ndarray:
        return self.store.shards.read_image(self.video.shard, self.read_row())

    def read_mask(self) -> np.ndarray:
        """Return the binary mask, or zeros if none is stored."""
        mask = self.store.shards.read_mask(self.video.shard, self.read_row())
        return binarise_mask(mask, self.store.settings.size)

    def list_pngs(self, image_name: str, mask_name: str) -> Iterator[OutputFile]:
        yield create_png_file(image_name, self.read_image, face_count=1)
        if self.has_stored_mask:
            yield create_png_file(mask_name, self.read_mask)


def is_filtered(video: StoredVideo) -> bool:
    return video.split == "train" and is_partly_altered(video)


def list_faces(store: Store, video: StoredVideo) -> list[StoredFace]:
    """List the faces of `video`. For a fake in the training split, only the altered faces are included."""
    rows = store.read_rows(video)
    is_included = find_altered_faces(store, video) if is_filtered(video) else np.ones(len(rows), bool)
    has_tracks = store.settings.face == "all" or rows["track"].any()
    return [
        StoredFace(store, video, index, frame, track, f"_track{track}" if has_tracks else "", mask_bytes > 0)
        for index, (frame, track, mask_bytes) in enumerate(rows[["frame", "track", "mask_bytes"]].tolist())
        if is_included[index]
    ]


def get_relative_stem(video: StoredVideo) -> PurePosixPath:
    """Return the video's id without its suffix. An id that would escape the output directory is an error."""
    path = PurePosixPath(video.id)
    if path.is_absolute() or not path.name or {".", ".."} & {*path.parts, path.stem}:
        raise InputError(f"The video id {video.id!r} is not a safe relative path. Extract the store again.")
    return path.with_name(remove_media_suffix(path.name) if video.images else path.stem)


def deduplicate_names(names: Sequence[str], videos: Sequence[StoredVideo]) -> list[str]:
    """Append a hash of the video's id to names that collide, such as the stems of `a.mp4` and `A.avi`."""
    counts = Counter(name.casefold() for name in names)
    return [
        f"{name}_{hashlib.sha256(video.id.encode()).hexdigest()[:8]}" if counts[name.casefold()] > 1 else name
        for name, video in zip(names, videos, strict=True)
    ]
