"""Reads one store video by video, and locates stores by name."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from ffkit.core.errors import InputError
from ffkit.core.fingerprints import compute_fingerprint
from ffkit.core.records import REAL
from ffkit.statistics.footage import Footage
from ffkit.system.files import StrPath, expand_user_path

from .catalogue import list_shard_names, load_catalogue, load_head, read_lazy_catalogue, sync_with_shards
from .format import Parent, Settings, StoredVideo, VideoFaces
from .loaders.video_arrays import VideoArrays
from .parents import inherit_listings

if TYPE_CHECKING:
    import pandas

STORES_DIRECTORY = Path("shards")


class Store:
    """A store's settings, videos and faces. For training, use `FaceDataset`, which yields single faces.

    Args:
        path: The store's directory.
        verify: Verify the checksum of everything that is read.
    """

    def __init__(self, path: StrPath, *, verify: bool = True):
        self.path = expand_user_path(path)
        lazy = read_lazy_catalogue(self.path)
        # The saved arrays are outdated if parents supply the labels, or if shards are newer than the catalogue.
        if lazy and not lazy.head.origin.parents and lazy.head.shards.keys() == list_shard_names(self.path):
            catalogue, self._lazy_catalogue = sync_with_shards(self.path, lazy.head), lazy
            self.arrays = lazy.arrays
        else:
            catalogue = load_catalogue(self.path)
            inherit_listings(self.path, catalogue)
            self.videos = catalogue.list_videos()
        self.settings, self.origin = catalogue.settings, catalogue.origin
        if self.settings.twins:  # a pair store has the records of fakes, but real pixels
            self.videos = [replace(video, label=REAL, method="real") for video in self.videos]
        self.pending = sorted(catalogue.pending)
        """Ids of the videos that an unfinished job has not stored yet."""
        self.shard_bytes = {name: shard.file_bytes for name, shard in catalogue.shards.items()}
        self.shards = catalogue.open_shards(self.path, verify=verify)

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r}, {len(self.arrays.ids):,} videos, {self.face_count:,} faces)"

    @cached_property
    def videos(self) -> list[StoredVideo]:
        """The records, sorted by id. A large store decodes them on first access."""
        return self._lazy_catalogue.decode_videos()

    @cached_property
    def arrays(self) -> VideoArrays:
        return VideoArrays.from_videos(self.videos)

    @cached_property
    def face_count(self) -> int:
        return int(self.arrays.face_counts.sum())

    @cached_property
    def fingerprint(self) -> str:
        return compute_faces_fingerprint([self.settings], self.videos)

    @cached_property
    def is_complete(self) -> bool:
        """Whether the last job on this store has finished."""
        return not self.pending and not any(video.is_ungrouped for video in self.videos)

    def check_complete(self) -> None:
        """Raise `InputError`, with the command that finishes the store, unless `is_complete`."""
        if self.is_complete:
            return
        problem = f"{len(self.pending):,} videos are missing" if self.pending else "its splits are not final"
        path = quote(str(self.path))
        command = f"`ffkit extract --out {path}`. If the videos are gone, add `--drop-pending`"
        if self.origin.parents:
            parent = quote(os.path.relpath(self.path.resolve() / self.origin.parents[-1].paths[0]))
            command = f"`ffkit extract --like {parent} --out {path}`"
            if variant := self.settings.perturbation:
                options = (
                    f"--kind {variant.kind} --level {variant.level} --on {variant.on} --seed {variant.seed}"
                )
                command = f"`ffkit perturb {parent} {options} --codec {self.settings.codec} --out {path}`"
            if not self.pending:
                command = f"`ffkit extract --out {parent}`"
        raise InputError(
            f"{self.path} is unfinished: {problem}. Finish it with the command that created it, or with {command}."
        )

    def read_rows(self, video: StoredVideo) -> np.ndarray:
        """Read the `FACE_DTYPE` rows of a video's faces, without pixels."""
        return self.shards.read_rows(video)

    def read(self, video: StoredVideo, indices: Sequence[int] | None = None) -> VideoFaces:
        """Read a video's faces with their pixels and columns: all, or those at `indices` within the video."""
        return self.shards.read(video, indices)

    def read_footage(self, videos: Iterable[StoredVideo]) -> Footage:
        """Read the frame hashes of `videos`, for the functions of `ffkit.statistics.footage`."""
        return Footage.from_videos(map(self.shards.read_frame_hashes, videos))

    def to_pandas(self) -> "tuple[pandas.DataFrame, pandas.DataFrame]":
        """Return a table of videos and a table of faces, without pixels, joined by the column `video`."""
        from .tables import build_face_table, build_video_table

        return build_video_table(self.videos), build_face_table(self.videos, self.shards)

    def has_column(self, name: str) -> bool:
        """Return whether every face has the column `name`."""
        shard_indices = np.unique(self.arrays.shard_numbers[self.arrays.face_counts > 0])
        return all(name in self.shards.list_columns(self.arrays.shards[index]) for index in shard_indices)

    def to_parent(self, copy_directory: Path) -> Parent:
        path = self.path.resolve()
        return Parent(self.origin.identity, (os.path.relpath(path, copy_directory.resolve()), str(path)))


def compute_faces_fingerprint(settings: Sequence[Settings], videos: Sequence[StoredVideo]) -> str:
    """Hash the faces, labels and splits. The store's path and its division into shards have no effect."""
    content = [
        (v.id, v.label, v.method, target, v.splits, v.face_count, v.faces_crc, *v.altered, *v.segments)
        for v in videos
        for target in [v.former_target or v.target]
    ]
    return compute_fingerprint(settings, content)


def get_store_directory(dataset: str, variant: str = "") -> Path:
    return STORES_DIRECTORY / "-".join(filter(None, (dataset, variant)))


def find_default_store() -> Path:
    """Return the only store under `shards/`, ignoring perturbed copies."""
    directories = sorted(STORES_DIRECTORY.glob("*/"))
    stores = [path for path in directories if (head := load_head(path)) and not head.settings.perturbation]
    if not stores:
        raise InputError(
            f"There is no store under {STORES_DIRECTORY}/. Name one, or create one with `ffkit extract`."
        )
    if len(stores) > 1:
        raise InputError(f"There are several stores. Name one: {', '.join(map(str, stores))}.")
    return stores[0]
