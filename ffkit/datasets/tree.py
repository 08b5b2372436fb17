"""List and search directory trees, tolerating hidden files, letter case and symbolic links."""

import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from ffkit.core.errors import InputError
from ffkit.core.image_names import is_image

MAX_DEPTH = 32
VIDEO_SUFFIXES = frozenset(
    {"3gp", "avi", "flv", "gif", "h264", "h265", "hevc", "m2ts", "m4v", "mkv", "mov"}
    | {"mp4", "mpeg", "mpg", "mts", "mxf", "ogv", "ts", "webm", "wmv", "y4m"}
)


def is_video(name: str) -> bool:
    stem, _, suffix = name.rpartition(".")
    return bool(stem) and suffix.lower() in VIDEO_SUFFIXES


def is_media(name: str) -> bool:
    return is_video(name) or is_image(name)


def remove_media_suffix(name: str) -> str:
    return name.rpartition(".")[0] if is_media(name) else name


def get_parent(path: str) -> str:
    """Return the directory of a relative POSIX path. Faster than `pathlib` and `posixpath` for a million paths."""
    return path.rpartition("/")[0]


def get_basename(path: str) -> str:
    return path.rpartition("/")[2]


def list_children(directory: Path) -> list[os.DirEntry[str]]:
    return sorted(_scan_visible_entries(directory), key=lambda entry: entry.name)


def list_subdirectories(directory: Path) -> list[Path]:
    entries = filter(_is_directory, _scan_visible_entries(directory))
    return sorted(Path(entry) for entry in entries if os.access(entry, os.R_OK))


def find_directory(root: Path, relative_path: str) -> Path | None:
    """Find a directory case-insensitively, preferring an exact match."""
    directory = root
    for name in Path(relative_path).parts:
        matches = [child for child in list_subdirectories(directory) if child.name.lower() == name.lower()]
        if not matches:
            return None
        directory = directory / name if directory / name in matches else matches[0]
    return directory


def find_file(root: Path, relative_path: str) -> Path | None:
    """Find a file by its case-insensitive name, preferring an exact match."""
    exact = root / relative_path
    candidates = (exact, *sorted(exact.parent.glob("*")))
    return next((p for p in candidates if p.name.lower() == exact.name.lower() and p.is_file()), None)


def walk_files(root: Path, *, strict: bool = True) -> Iterator[str]:
    """Yield each file's POSIX path relative to `root`. Follows symbolic links, and visits each directory once.

    Unless `strict`, an unreadable or too deep directory is yielded like a file, instead of raising an error.
    """
    # A link to an ancestor would lead to the other class's videos, so ancestors count as visited.
    visited = {directory.resolve() for directory in (*root.parents, *root.resolve().parents)}
    directories, links = deque([""]), deque[str]()
    while directories or links:
        prefix = (directories or links).popleft()  # links last, so that a directory's real name is used
        if (resolved := (root / prefix).resolve()) in visited:
            continue
        visited.add(resolved)
        if not strict and (prefix.count("/") > MAX_DEPTH or not os.access(resolved, os.R_OK | os.X_OK)):
            yield prefix
            continue
        if prefix.count("/") > MAX_DEPTH:
            raise InputError(f"{root / prefix} is more than {MAX_DEPTH} directories deep. Flatten the tree.")
        for entry in list_children(root / prefix):
            if _is_directory(entry):
                (links if entry.is_symlink() else directories).append(f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name


def describe_contents(path: Path) -> str:
    """Summarise what is at `path`, for an error message."""
    if not path.is_dir():
        return "a file" if path.is_file() else "no such directory"
    names = [entry.name + "/" * _is_directory(entry) for entry in list_children(path)]
    return join_truncated(names) or "an empty directory"


def join_truncated(names: list[str], limit: int = 6) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def _scan_visible_entries(directory: Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        yield from (entry for entry in entries if not entry.name.startswith((".", "__MACOSX")))


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a symbolic link to itself
        return False
