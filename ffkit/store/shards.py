"""Reads faces from shards and verifies their checksums."""

import os
import resource
import struct
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from ffkit.store import compact

from .format import COLUMN_DTYPES, FACE_DTYPE, Settings, StoredVideo, VideoFaces
from .layout import Layout, compute_column_crcs, get_column_path, get_entry_dtype, make_damage_error

ROW_BYTES = FACE_DTYPE.itemsize
_MAX_OPEN_FILES = 8192

# Offset, length and checksum within a row, which `struct` unpacks ten times as fast as numpy.
_PIXEL_EXTENT = struct.Struct("<QII")
_MASK_EXTENT_OFFSET = ROW_BYTES - _PIXEL_EXTENT.size - 4
_IMAGE_EXTENT_OFFSET = _MASK_EXTENT_OFFSET - _PIXEL_EXTENT.size


class _OpenFile:
    """A descriptor read with `preadv`, so threads and forked processes can share it. Closed when unreferenced."""

    _descriptor = -1

    def __init__(self, path: Path):
        self.path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            raise make_damage_error(path, "is missing") from None

    def __del__(self, close: Any = os.close) -> None:  # bound early: `os` may be gone at exit
        if self._descriptor >= 0:
            close(self._descriptor)

    def read(self, start: int, out: Any, length: int) -> None:
        if os.preadv(self._descriptor, (out,), start) != length:
            raise make_damage_error(self.path, "is truncated")


_open_files: OrderedDict[tuple[int, str], _OpenFile] = OrderedDict()
"""The open files of all readers, by reader id and file name. Limited to half of RLIMIT_NOFILE."""


class Shards:
    """Reads the pixels, rows and columns of one store. It is picklable; each process opens the files again."""

    def __init__(
        self, directory: Path, layouts: Mapping[str, Layout], settings: Settings, *, verify: bool = True
    ):
        self.directory, self._layouts, self._verify = directory.absolute(), layouts, verify
        self._size, self._is_compact = settings.size, settings.codec == "compact"
        self._has_timestamps: dict[str, bool] = {}

    def __del__(self, open_files: dict[tuple[int, str], _OpenFile] = _open_files) -> None:
        for key in list(open_files):
            if key[0] == id(self):
                open_files.pop(key, None)

    def read(self, video: StoredVideo, indices: Sequence[int] | None = None) -> VideoFaces:
        video_rows = range(video.first_row, video.first_row + video.face_count)
        row_indices = video_rows if indices is None else [video_rows[index] for index in indices]
        rows = [self.read_row(video.shard, row_index) for row_index in row_indices]
        images = np.empty((len(rows), self._size, self._size, 3), np.uint8)
        masks = {}
        for index, row in enumerate(rows):
            self.read_image(video.shard, row, images[index])
            if (mask := self.read_mask(video.shard, row)) is not None:
                masks[index] = mask
        columns = {
            name: np.concatenate(
                [self.read_column(video.shard, name, row_index) for row_index in row_indices]
            )
            for name in (self.list_columns(video.shard) if rows else ())
        }
        return VideoFaces(video, np.frombuffer(bytearray().join(rows), FACE_DTYPE), images, masks, columns)

    def read_rows(self, video: StoredVideo) -> np.ndarray:
        return np.frombuffer(self.read_row(video.shard, video.first_row, video.face_count), FACE_DTYPE)

    def read_video_column(self, video: StoredVideo, name: str) -> np.ndarray:
        return self.read_column(video.shard, name, video.first_row, video.face_count)

    def read_frame_hashes(self, video: StoredVideo) -> np.ndarray:
        """Read one hash per frame with a face, in frame order. Empty if the video was stored without hashes."""
        if not video.face_count or not get_column_path(self.directory / video.shard, "frame_hash").exists():
            return np.zeros(0, COLUMN_DTYPES["frame_hash"])
        hashes = self.read_video_column(video, "frame_hash")
        if video.people > 1:
            hashes = hashes[np.unique(self.read_rows(video)["frame"], return_index=True)[1]]
        return hashes[hashes.any(axis=1)]

    def read_row(self, shard: str, row_index: int, row_count: int = 1) -> bytearray:
        """Read the bytes of `row_count` consecutive `FACE_DTYPE` rows."""
        file, content = self._get_file(shard), bytearray(row_count * ROW_BYTES)
        file.read(self._layouts[shard].faces.start + row_index * ROW_BYTES, content, len(content))
        for end in range(ROW_BYTES, len(content) + 1, ROW_BYTES) if self._verify else ():
            if crc32(content[end - ROW_BYTES : end - 4]) != int.from_bytes(content[end - 4 : end], "little"):
                raise make_damage_error(file.path, "does not match its checksum in the table of faces")
        return content

    def read_image(self, shard: str, row: bytearray, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty((self._size, self._size, 3), np.uint8) if out is None else out
        offset, length, checksum = _PIXEL_EXTENT.unpack_from(row, _IMAGE_EXTENT_OFFSET)
        return self._read_pixels(shard, self._layouts[shard].images.start + offset, length, checksum, out)

    def read_mask(self, shard: str, row: bytearray) -> np.ndarray | None:
        offset, length, checksum = _PIXEL_EXTENT.unpack_from(row, _MASK_EXTENT_OFFSET)
        if not length:
            return None
        out = np.empty((self._size, self._size), np.uint8)
        return self._read_pixels(shard, self._layouts[shard].masks.start + offset, length, checksum, out)

    def list_columns(self, shard: str) -> list[str]:
        return [name for name in COLUMN_DTYPES if get_column_path(self.directory / shard, name).exists()]

    def read_timestamp(self, shard: str, row_index: int) -> float:
        """Return NaN for a shard of format 1. Timestamps are never added later, so their presence is cached."""
        if shard not in self._has_timestamps:
            self._has_timestamps[shard] = "timestamp" in self.list_columns(shard)
        return (
            self.read_column(shard, "timestamp", row_index).item() if self._has_timestamps[shard] else np.nan
        )

    def read_column(self, shard: str, name: str, first_row: int, row_count: int = 1) -> np.ndarray:
        file = self._get_file(get_column_path(Path(shard), name).name)
        entries = np.empty(row_count, get_entry_dtype(name))
        file.read(0, header := bytearray(10), len(header))  # a .npy prefix ends with the header's length
        start = len(header) + int.from_bytes(header[-2:], "little") + first_row * entries.itemsize
        file.read(start, entries.view(np.uint8), entries.nbytes)
        if self._verify and compute_column_crcs(shard, entries["value"]) != entries["crc"].tolist():
            raise make_damage_error(file.path, "does not match its checksum")
        return entries["value"].copy()

    def _read_pixels(self, shard: str, start: int, length: int, checksum: int, out: np.ndarray) -> np.ndarray:
        file = self._get_file(shard)
        # zstd expands its input only slightly, so the cap affects only a corrupted `length`.
        content = memoryview(bytearray(min(length, 2 * out.size + 64))) if self._is_compact else out.data
        file.read(start, content, content.nbytes)
        if self._verify and crc32(content) != checksum:
            raise make_damage_error(file.path, f"does not match its checksum in the pixels at byte {start}")
        if self._is_compact:
            try:
                compact.decompress_image(content, out)
            except ValueError as error:
                raise make_damage_error(file.path, f"has invalid pixels at byte {start}: {error}") from error
        return out

    def _get_file(self, name: str) -> _OpenFile:
        if file := _open_files.get((id(self), name)):
            return file
        soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        capacity = min(soft_limit // 2, _MAX_OPEN_FILES) if soft_limit > 0 else _MAX_OPEN_FILES
        with suppress(KeyError):  # another thread emptied the cache
            while len(_open_files) >= capacity:
                _open_files.popitem(last=False)
        _open_files[id(self), name] = file = _OpenFile(self.directory / name)
        return file
