"""Atomic writes, CSV escaping and file digests."""

import csv
import io
import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from zlib_ng.zlib_ng import crc32

from ffkit.core.errors import FfkitError, InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]
TEMPORARY_SUFFIX = ".ffkit-tmp"
_URL_PREFIX = re.compile(
    r"(s3[an]?|gc?s|https?|s?ftp|hdfs|hf|file|az|abfss?):/|[a-z][a-z\d+.-]+://", re.IGNORECASE
)


def is_url(path: StrPath) -> bool:
    """Also recognises the common schemes after `Path` has reduced `s3://` to `s3:/`."""
    return _URL_PREFIX.match(os.fspath(path)) is not None


def expand_user_path(path: StrPath) -> Path:
    """Expand `~` and reject a URL. Unlike `Path.expanduser`, treat an unknown `~user` as a plain name."""
    if is_url(path):
        raise InputError(
            f"{path} is a URL, and ffkit reads and writes only local paths. Pass a local path and copy the files "
            "(for example with rclone), or mount the storage and pass its mount point."
        )
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to an `FfkitError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise FfkitError(
            f"Cannot write {path}: {error.strerror or error}. Finished work is kept; "
            "fix the cause and run the same command again."
        ) from error


def warn_if_disk_space_is_low(directory: Path, required_bytes: float) -> None:
    existing_path = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if required_bytes > (free_bytes := shutil.disk_usage(existing_path).free):
        message = "The output requires about %.3g GB, and %s has %.3g GB free."
        logger.warning(message, required_bytes / 1e9, directory, free_bytes / 1e9)


def make_temporary_path(directory: Path) -> Path:
    return directory / f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}"


def commit_file(file: BinaryIO, path: Path) -> None:
    """Sync and close the temporary `file`, and rename it to `path`, durably across a power failure."""
    file.flush()
    os.fsync(file.fileno())
    file.close()
    Path(file.name).replace(path)
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def write_atomically(
    path: Path, *, sync: bool = True, temporary_directory: Path | None = None
) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block succeeds, and is deleted otherwise.

    Args:
        sync: Whether to fsync. Without it, a power failure can truncate the file.
        temporary_directory: The directory of the temporary file. By default, that of `path`.
    """
    temporary = make_temporary_path(temporary_directory or path.parent)
    with translate_write_errors(path):
        if not path.parent.is_dir():  # faster than mkdir, and an export writes millions of files
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                yield file
                if sync:
                    commit_file(file, path)
                else:
                    file.close()
                    temporary.replace(path)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as file:
        file.write(content)


def write_figure(path: Path, figure: "Figure", *, dpi: int = 110) -> None:
    with write_atomically(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=dpi)


def escape_csv_cell(value: object) -> object:
    """Prevent a spreadsheet from evaluating text such as `=1+1.mp4`. `unescape_csv_cell` is the inverse."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r", "'")):
        return "'" + value
    return value


def unescape_csv_cell(cell: str) -> str:
    return cell[1:] if escape_csv_cell(cell[1:]) == cell else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    with write_atomically(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        writer = csv.writer(text)
        writer.writerow(header)
        writer.writerows(map(escape_csv_cell, row) for row in rows)
        text.detach()


def compute_file_digest(*paths: StrPath) -> str:
    """Return the length and CRC32 of the concatenated files, which identify them after a copy or a move."""
    length = checksum = 0
    for path in paths:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - a Path costs more than the call
            while block := file.read(1 << 18):
                length, checksum = length + len(block), crc32(block, checksum)
    return f"{length:x}-{checksum:08x}"


def compute_digest_if_readable(*paths: StrPath) -> str:
    """Like `compute_file_digest`, but empty if unreadable. Opens only regular files, as a FIFO would block."""
    try:
        return compute_file_digest(*files) if (files := list(filter(os.path.isfile, paths))) else ""
    except OSError:
        return ""


def read_file_head(path: Path) -> bytes:
    """Return a file's first 4 KiB, which distinguish most videos, or nothing if it is unreadable."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4096)
    return b""
