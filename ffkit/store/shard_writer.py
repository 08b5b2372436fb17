"""Writes one shard and its columns."""

import hashlib
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Self

import h5py
import msgspec
import numpy as np
from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from ffkit.store import compact
from ffkit.system.files import commit_file, make_temporary_path, translate_write_errors, write_atomically

from .format import FACE_DTYPE, FORMAT_VERSION, ShardHeader, ShardTarget, StoredVideo, VideoFaces
from .layout import Extent, Layout, append_trailer, encode_column, get_column_path

_LIBRARIES = ("ffkit", "numpy", "h5py", "av", "cv2", "onnxruntime", "torch")


class ShardWriter:
    """Streams pixels into a temporary file; `commit` builds the HDF5 structure around them.

    Memory use is constant, and HDF5 never writes to disk, where ENOSPC can crash it.
    A shard is named by a hash of its content, so committing the same work twice leaves one file.
    """

    def __init__(self, target: ShardTarget):
        self._target, self._directory, self._settings = target, target.store_directory, target.settings
        self._videos: list[StoredVideo] = []
        self._updated: list[StoredVideo] = []
        self._rows = bytearray()
        self._columns: list[Mapping[str, np.ndarray]] = []
        with translate_write_errors(target.store_directory):
            self._masks = tempfile.TemporaryFile(dir=target.scratch_directory)  # noqa: SIM115
            self._file = make_temporary_path(target.scratch_directory).open("w+b")
            self._file.seek(_get_images_offset())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in (self._file, self._masks):
            with suppress(OSError):  # closing flushes, which fails again on a full disk
                file.close()
        Path(self._file.name).unlink(missing_ok=True)

    def add(self, faces: VideoFaces) -> None:
        rows = faces.rows.copy()
        images = [self._encode(image, channels=(3,)) for image in faces.images]
        masks = [self._encode(faces.masks[row]) if row in faces.masks else b"" for row in range(len(rows))]
        rows["video"] = len(self._videos)
        _set_pixel_extents(rows, "image", images, start=self._file.tell() - _get_images_offset())
        _set_pixel_extents(rows, "mask", masks, start=self._masks.tell())
        rows["row_crc"] = [crc32(row.tobytes()[:-4]) for row in rows]
        with translate_write_errors(self._directory):
            self._file.writelines(images)
            self._masks.writelines(masks)
        faces_crc = crc32(rows["image_crc"].tobytes() + rows["mask_crc"].tobytes())
        first_row = len(self._rows) // FACE_DTYPE.itemsize
        video = replace(faces.video, face_count=len(rows), faces_crc=faces_crc, shard="", first_row=first_row)
        self._videos.append(video)
        self._rows += rows.tobytes()
        if len(rows):
            self._columns.append(faces.columns)

    def update(self, *videos: StoredVideo) -> None:
        """Add new records for videos whose faces are in other shards."""
        self._updated += videos

    def commit(self, *, retired: Sequence[str] = ()) -> Path:
        versions = {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
        header_record = ShardHeader(
            settings=self._settings,
            libraries=versions,
            origin=self._target.origin,
            generation=self._target.generation,
            videos=[replace(video, split=None) for video in (*self._videos, *self._updated)],
            retired=list(retired),
        )
        header, rows = msgspec.json.encode(header_record), np.frombuffer(self._rows, FACE_DTYPE)
        path = self._directory / f"shard-{hashlib.sha256(header + rows.tobytes()).hexdigest()[:16]}.h5"
        for name in set.intersection(*map(set, self._columns)) if self._columns else ():
            values = np.concatenate([columns[name] for columns in self._columns])
            write_column(path, name, values, self._target.scratch_directory)
        structure = _WriteRecorder()
        layout = self._build_structure(structure, header, rows)
        with translate_write_errors(self._directory):
            for offset, content in structure.writes:
                self._file.seek(offset)
                self._file.write(content)
            self._masks.seek(0)
            self._file.seek(layout.masks.start)
            shutil.copyfileobj(self._masks, self._file, 1 << 20)
            self._file.truncate(structure.size)
            append_trailer(self._file, layout)
            commit_file(self._file, path)
        return path

    def _encode(self, image: np.ndarray, channels: tuple[int, ...] = ()) -> bytes | memoryview:
        shape = (self._settings.size, self._settings.size, *channels)
        if image.shape != shape or image.dtype != np.uint8:
            raise ValueError(f"Expected uint8 {shape}, got {image.dtype} {image.shape}.")
        if self._settings.codec == "compact":
            return compact.compress_image(image)
        return np.ascontiguousarray(image).data.cast("B")

    def _build_structure(self, structure: "_WriteRecorder", header: bytes, rows: np.ndarray) -> Layout:
        size, is_raw = self._settings.size, self._settings.codec == "raw"
        image_bytes, mask_bytes = int(rows["image_bytes"].sum()), self._masks.tell()
        with h5py.File(structure, "w") as file:
            image_shape = (len(rows), size, size, 3) if is_raw else (image_bytes,)
            mask_shape = (mask_bytes // size**2, size, size) if is_raw else (mask_bytes,)
            images = _allocate_dataset(file, "images", image_shape)
            masks = _allocate_dataset(file, "masks", mask_shape)
            file["faces"] = rows
            file["header"] = np.frombuffer(header, np.uint8)
            file.attrs["format_version"] = FORMAT_VERSION
            layout = Layout(*map(_get_extent, (file["header"], file["faces"], images, masks)))
        if image_bytes and layout.images.start != _get_images_offset():
            raise RuntimeError(f"HDF5 {h5py.version.hdf5_version} put the images at {layout.images}.")
        return layout


def write_column(shard: Path, name: str, values: np.ndarray, scratch_directory: Path) -> None:
    with write_atomically(get_column_path(shard, name), temporary_directory=scratch_directory) as file:
        file.write(encode_column(shard.name, name, values))


def _set_pixel_extents(
    rows: np.ndarray, prefix: str, buffers: Sequence[bytes | memoryview], *, start: int
) -> None:
    lengths = np.array([len(buffer) for buffer in buffers], np.int64)
    rows[f"{prefix}_offset"] = start + np.cumsum(lengths) - lengths
    rows[f"{prefix}_bytes"] = lengths
    rows[f"{prefix}_crc"] = [crc32(buffer) for buffer in buffers]


def _allocate_dataset(file: h5py.File, name: str, shape: tuple[int, ...]) -> h5py.Dataset:
    """Create a dataset whose space is allocated in the file but not written."""
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    return file.create_dataset(name, shape, np.uint8, dcpl=properties, fill_time="never")


@cache
def _get_images_offset() -> int:
    """Return the offset of a file's first dataset, which is independent of its shape."""
    with h5py.File(_WriteRecorder(), "w") as file:
        return _get_extent(_allocate_dataset(file, "images", (1,))).start


def _get_extent(dataset: h5py.Dataset) -> Extent:
    return Extent(dataset.id.get_offset() if dataset.size else 0, dataset.nbytes)


class _WriteRecorder(io.RawIOBase):
    """Records the offset and content of each write by HDF5."""

    def __init__(self) -> None:
        self.writes: list[tuple[int, bytes]] = []
        self.size = 0
        self._offset = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self.size)[whence]
        return self._offset

    def write(self, content: Any) -> int:
        self.writes.append((self._offset, bytes(content)))
        self._offset += len(content)
        self.size = max(self.size, self._offset)
        return len(content)

    def truncate(self, size: int | None = None) -> int:
        self.size = self._offset if size is None else size
        return self.size
