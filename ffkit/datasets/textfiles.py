"""Read the lists, tables and manifests that describe a dataset."""

import io
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import msgspec

from ffkit.core.errors import InputError

MAX_LIST_BYTES = 256 * 2**20


def open_text(path: Path, *, limit_size: bool = True) -> TextIO:
    """Open a file in any encoding that Excel writes. With `limit_size`, reject one above `MAX_LIST_BYTES`."""
    if not path.is_file():
        raise InputError(f"Expected a file at {path}, found none.")
    if limit_size and path.stat().st_size > MAX_LIST_BYTES:
        raise InputError(f"{path} is larger than {MAX_LIST_BYTES // 2**20} MiB, the limit for a list.")
    from bs4 import UnicodeDammit  # imported lazily to keep worker startup fast

    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    return io.TextIOWrapper(io.BytesIO(text.encode()), encoding="utf-8")  # StringIO needs 4x the memory


def read_text(path: Path, *, limit_size: bool = True) -> str:
    with open_text(path, limit_size=limit_size) as file:
        return file.read()


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the location (for error messages) and the text of each non-blank line."""
    for line_number, line in enumerate(read_text(path).split("\n"), start=1):
        if line.strip():
            yield f"{path}, line {line_number}", line.strip()


def read_json[T](path: Path, schema: type[T], *, limit_size: bool = True) -> T:
    try:
        return msgspec.json.decode(read_text(path, limit_size=limit_size), type=schema)
    except (msgspec.DecodeError, RecursionError) as error:
        reason = str(error).replace("`", "'")  # the CLI would replace a field in backticks with a flag
        raise InputError(f"{path}: {reason}. Restore the published file.") from None


def normalize_path(text: str) -> str:
    """Convert a relative Windows, macOS or Linux path to POSIX form in Unicode NFC."""
    parts = unicodedata.normalize("NFC", text).replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", "."))
