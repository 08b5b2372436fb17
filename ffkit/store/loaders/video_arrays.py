"""The per-video fields that loaders use, as arrays.

Decoding a million records takes seconds, so a large store caches these arrays in a file beside its catalogue. The
cache is used only if its checksum matches the catalogue, and can be deleted.
"""

import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Self

import msgspec
import numpy as np

from ffkit.store.format import StoredVideo

# These field names are also the keys of the cache file.
_ARRAY_FIELDS = ("ids", "face_counts", "first_rows", "shard_numbers", "kind_numbers")


@dataclass(frozen=True)
class VideoArrays:
    ids: np.ndarray
    """As UTF-8."""
    face_counts: np.ndarray
    first_rows: np.ndarray
    shard_numbers: np.ndarray
    kind_numbers: np.ndarray
    shards: list[str]
    kinds: list[StoredVideo]
    """One representative of each set of videos that are equal in every field that a selection can test."""

    @classmethod
    def from_videos(cls, videos: Sequence[StoredVideo]) -> Self:
        shards: dict[str, int] = {}
        kinds: dict[object, tuple[int, StoredVideo]] = {}

        def get_kind_index(video: StoredVideo) -> int:
            key = (
                video.label,
                video.method,
                video.may_show_unaltered_faces,
                bool(video.segments),
                *video.splits.items(),
            )
            return kinds.setdefault(key, (len(kinds), video))[0]

        return cls(
            ids=np.array([video.id.encode() for video in videos], np.bytes_),
            face_counts=np.array([video.face_count for video in videos], np.int32),
            first_rows=np.array([video.first_row for video in videos], np.int32),
            shard_numbers=np.array([shards.setdefault(v.shard, len(shards)) for v in videos], np.int32),
            kind_numbers=np.array(list(map(get_kind_index, videos)), np.int32),
            shards=list(shards),
            kinds=[video for _, video in kinds.values()],
        )

    def map_kinds(self, function: Callable[[StoredVideo], object], dtype: type) -> np.ndarray:
        """Evaluate `function` once per kind, and return its value for each video."""
        return np.array(list(map(function, self.kinds)), dtype)[self.kind_numbers]

    def take(self, indices: np.ndarray) -> Self:
        return replace(self, **{name: getattr(self, name)[indices] for name in _ARRAY_FIELDS})

    def save(self, file: BinaryIO, checksum: int, head: bytes) -> None:
        """`checksum` is the catalogue file's checksum, and `head` is its first line."""
        texts = {"head": head, "lists": msgspec.json.encode((self.shards, self.kinds))}
        arrays = {name: getattr(self, name) for name in _ARRAY_FIELDS}
        arrays |= {name: np.frombuffer(text, np.uint8) for name, text in texts.items()}
        np.savez(file, checksum=checksum, **arrays)

    @classmethod
    def load(cls, path: Path, checksum: int) -> tuple[Self, bytes] | None:
        """Return the arrays and the catalogue's first line, or None if the file is missing, corrupt or stale."""
        read_errors = (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile)
        with suppress(*read_errors), np.load(path, allow_pickle=False) as file:
            if file["checksum"] == checksum:
                lists = msgspec.json.decode(file["lists"].data, type=tuple[list[str], list[StoredVideo]])
                arrays = {name: file[name] for name in _ARRAY_FIELDS}
                return cls(**arrays, shards=lists[0], kinds=lists[1]), file["head"].tobytes()
        return None
