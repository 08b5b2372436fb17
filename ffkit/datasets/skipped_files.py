"""Account for the files of a dataset's directory that belong to no video record."""

import os
import re
import shlex
from collections import defaultdict
from pathlib import Path

from . import tree
from .inventory import Inventory

_ARCHIVE_SUFFIX = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz|(zip|7z)(\.001)?|rar)$", re.IGNORECASE)
_ANNOTATION_SUFFIXES = (".csv", ".json", ".md", ".npy", ".toml", ".txt")


def list_skipped_files(inventory: Inventory, root: Path) -> list[str]:
    """List the files that are neither used nor `unlisted`, including those next to wrapper directories of `root`."""
    used = {*inventory.unlisted, *inventory.tables}
    sidecar_directories: set[str] = set()
    prefixes = {
        path: f"{os.path.relpath(path, inventory.root)}/".removeprefix("./")
        for path in {f.root for f in inventory.files}
    }
    for file in inventory.files:
        prefix = prefixes[file.root]
        used.update(prefix + name for name in file.images or (file.id,))
        sidecar_directories.update(prefix + name for name in (file.mask, file.landmarks) if name)
    used |= sidecar_directories  # a mask may be a file
    paths = inventory.paths or tree.walk_files(inventory.root, strict=False)
    skipped = [
        path for path in paths if path not in used and tree.get_parent(path) not in sidecar_directories
    ]
    for depth, wrapper in enumerate(inventory.root.parents, start=1):
        if wrapper.is_relative_to(root):
            skipped += [
                "../" * depth + entry.name for entry in tree.list_children(wrapper) if entry.is_file()
            ]
    return sorted(skipped, key=lambda path: (_is_annotation(path), path))


def describe_skipped_files(skipped: list[str], root: Path, *, has_variants: bool) -> list[str]:
    """Return warnings about the files that may be samples. With `has_variants`, other videos are expected."""
    candidates = [
        path
        for path in skipped
        if not (
            _is_annotation(path) or _ARCHIVE_SUFFIX.search(path) or (has_variants and tree.is_media(path))
        )
    ]
    notes = describe_archives(skipped, root)
    if candidates:
        notes.append(
            f"Left out {len(candidates):,} files of an unsupported format or outside the dataset's layout: "
            f"{tree.join_truncated(candidates, 3)}. `ffkit scan --json` lists them."
        )
    return notes


def describe_archives(paths: list[str], root: Path) -> list[str]:
    """Name the archives that have no directory of their name, with a command that unpacks those."""
    archives_by_suffix = defaultdict(list)
    for path in paths:
        if (match := _ARCHIVE_SUFFIX.search(path)) and not (root / path[: match.start()]).is_dir():
            archives_by_suffix[match[0]].append(path)
    notes = []
    for suffix, archives in archives_by_suffix.items():
        # None of these commands overwrites a file.
        unpack = "unzip -n" if suffix.lower() == ".zip" else "tar -xkf" if suffix[1] in "tT" else "7z x -aos"
        directory = os.path.commonpath([os.path.normpath((root / path).parent) for path in archives])
        notes.append(
            f"{len(archives):,} archives may still be packed, and are not read: {tree.join_truncated(archives)}. "
            f"To unpack them, run: find {shlex.quote(directory)}/ -name '*{suffix}' -execdir "
            f"""sh -c 'test -d "${{0%{suffix}}}" || {unpack} "$0"' {{}} ';'"""
        )
    return notes


def _is_annotation(path: str) -> bool:
    return path.lower().endswith(_ANNOTATION_SUFFIXES)
