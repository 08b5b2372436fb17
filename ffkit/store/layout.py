"""The byte layout of a shard and of its column files.

A shard is an HDF5 file followed by a trailer with each array's extent and a checksum of all non-pixel bytes. ffkit
therefore reads shards with `pread` alone: no global lock, no HDF5 handle across a fork, and no external link followed.
"""

import io
import os
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from ffkit.core.errors import DamagedStoreError

from .format import COLUMN_DTYPES, FACE_DTYPE, FORMAT_VERSION, ShardHeader
from .migrations import check_version, migrate_video

SHARD_PATTERN = f"shard-{'[0-9a-f]' * 16}.h5"
_MAGIC = b"ffkit-shard"
_EXTENTS = struct.Struct("<8Q")
_FOOTER = struct.Struct(f"<II{len(_MAGIC)}s")  # checksum, format version, magic: the same in every version


class Extent(NamedTuple):
    start: int
    length: int


class Layout(NamedTuple):
    header: Extent
    faces: Extent
    images: Extent
    masks: Extent

    @property
    def row_count(self) -> int:
        return self.faces.length // FACE_DTYPE.itemsize


def make_damage_error(path: Path, cause: str) -> DamagedStoreError:
    return DamagedStoreError(
        f"Shard {path} {cause}. Run `ffkit verify --repair` on the store, then the command that created it."
    )


def append_trailer(file: BinaryIO, layout: Layout) -> None:
    file.seek(0, os.SEEK_END)
    file.write(_EXTENTS.pack(*(value for extent in layout for value in extent)))
    end = file.tell()
    checksum = _compute_structure_crc(file, layout, end, FORMAT_VERSION)
    file.seek(end)
    file.write(_FOOTER.pack(checksum, FORMAT_VERSION, _MAGIC))


def read_header(path: Path) -> tuple[ShardHeader, Layout]:
    """Read a shard's header and layout, and verify all bytes except the pixels."""
    if not path.is_file():
        raise make_damage_error(path, "is missing")
    with path.open("rb") as file:
        end = file.seek(0, os.SEEK_END) - _FOOTER.size
        file.seek(max(0, end - _EXTENTS.size))
        trailer = file.read()
        if end < _EXTENTS.size or not trailer.endswith(_MAGIC):
            raise make_damage_error(path, "is truncated, or was modified by another program")
        values = _EXTENTS.unpack_from(trailer)
        checksum, version, _ = _FOOTER.unpack_from(trailer, _EXTENTS.size)
        layout = Layout(*map(Extent, values[::2], values[1::2]))
        if max(map(sum, layout)) > end or _compute_structure_crc(file, layout, end, version) != checksum:
            raise make_damage_error(path, "does not match its checksum")
        check_version(version, FORMAT_VERSION, path)
        file.seek(layout.header.start)
        try:
            header = msgspec.json.decode(file.read(layout.header.length), type=ShardHeader)
        except msgspec.DecodeError as error:
            raise make_damage_error(path, f"has an unreadable header ({error})") from error
    if version == 1:
        header = replace(header, videos=list(map(migrate_video, header.videos)))
    return header, layout


def _compute_structure_crc(file: BinaryIO, layout: Layout, end: int, version: int) -> int:
    checksum, offset = version, 0
    for skipped in (*sorted([layout.images, layout.masks]), Extent(end, 0)):
        file.seek(offset)
        checksum = crc32(file.read(max(0, skipped.start - offset)), checksum)
        offset = max(offset, skipped.start + skipped.length)
    return checksum


def get_column_path(shard: Path, name: str) -> Path:
    return shard.with_suffix(f".{name}.npy")


def get_entry_dtype(name: str) -> np.dtype:
    return np.dtype([("value", COLUMN_DTYPES[name]), ("crc", "<u4")])


def compute_column_crcs(shard_name: str, values: np.ndarray) -> list[int]:
    """Each CRC includes `shard_name`, so that another shard's column fails verification."""
    start = crc32(shard_name.encode())
    return [crc32(value.tobytes(), start) for value in values]


def encode_column(shard_name: str, name: str, values: np.ndarray) -> bytes:
    """Encode a `.npy` file with one entry per row of the shard."""
    entries = np.zeros(len(values), get_entry_dtype(name))
    entries["value"] = values
    entries["crc"] = compute_column_crcs(shard_name, entries["value"])
    content = io.BytesIO()
    np.save(content, entries)
    return content.getvalue()
