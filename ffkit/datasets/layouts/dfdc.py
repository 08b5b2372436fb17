"""The Deepfake Detection Challenge: each directory of videos has a `metadata.json` or a `labels.csv`."""

import re
from pathlib import Path
from typing import Literal

from msgspec import Struct

from ffkit.core.errors import InputError
from ffkit.core.records import DEEPFAKEBENCH, FAKE, REAL
from ffkit.datasets.image_groups import collect_media, is_deepfakebench
from ffkit.datasets.inventory import Entry, Inventory, to_lookup_key
from ffkit.datasets.labels import SPLIT_NAMES
from ffkit.datasets.roots import unwrap_root
from ffkit.datasets.textfiles import normalize_path, read_json
from ffkit.datasets.tree import describe_contents, list_subdirectories, remove_media_suffix, walk_files
from ffkit.datasets.video_table import read_video_table
from ffkit.system.files import read_file_head

_METADATA, _LABELS = "metadata.json", "labels.csv"


class _VideoMetadata(Struct):
    label: Literal["REAL", "FAKE"] | None = None
    original: str | None = None
    is_fake: Literal[0, 1] | None = None
    """Replaces `label` in the test set."""


def has_dataset(root: Path) -> bool:
    split_directories = (path for path in list_subdirectories(root) if _parse_split(path.name))
    is_dfdc_table = (root / _METADATA).is_file() and not read_file_head(root / _METADATA).lstrip().startswith(
        b"["
    )
    return any(map(_find_table, split_directories)) or is_dfdc_table


def read_inventory(root: Path) -> Inventory:
    # Unwrap one level, but never into a part of the dataset: its name belongs to the video ids.
    has_parts = any(_find_table(path) or _parse_split(path.name) for path in list_subdirectories(root))
    inventory = Inventory(root if has_parts or _find_table(root) else unwrap_root(root, lambda p: p != root))
    paths = inventory.paths = list(walk_files(inventory.root))
    listed: dict[str, tuple[Entry, str]] = {}
    for path in paths:
        directory, slash, name = path.rpartition("/")
        if name in (_METADATA, _LABELS) and name == _find_table(inventory.root / directory):
            entries = _read_table(inventory, directory + slash, name)
            inventory.tables[path] = set(map(to_lookup_key, entries))
            listed |= {name: (entry, path) for name, entry in entries.items()}
    for item in collect_media(paths):
        name = remove_media_suffix(normalize_path(item.id))
        if match := listed.get(name) or listed.get(re.sub(r"(^|/)(frames|videos)/(?=[^/]+$)", r"\1", name)):
            entry, table = match
            inventory.files.append(item.to_file(entry, inventory.root, table=table))
            inventory.tables[table].add(to_lookup_key(item.id))
        else:
            inventory.unlisted.append(item.id)
    if not inventory.files:
        raise InputError(
            f"Expected dfdc directories in {root}, each with videos and a {_METADATA} or {_LABELS} that lists "
            f"them. Found no such video, only {describe_contents(root)}. Check `root` and `dataset`."
        )
    inventory.precropped = DEEPFAKEBENCH if is_deepfakebench(inventory.files) else ""
    return inventory


def _find_table(directory: Path) -> str | None:
    return next((name for name in (_METADATA, _LABELS) if (directory / name).is_file()), None)


def _read_table(inventory: Inventory, prefix: str, table: str) -> dict[str, Entry]:
    path = inventory.root / prefix / table
    if table == _METADATA:
        videos = read_json(path, dict[str, _VideoMetadata])
    else:
        videos = {
            row.path: _VideoMetadata(is_fake=1 if row.label else 0) for row in read_video_table(path)[0]
        }
    directory_split = _parse_split(prefix or inventory.root.name)
    entries = {}
    for name, video in videos.items():
        if video.label is None and video.is_fake is None:
            raise InputError(f"{path}: {name} has neither `label` nor `is_fake`. Restore the published file.")
        is_fake = video.label == "FAKE" or video.is_fake == 1
        entry = Entry(
            key=remove_media_suffix(name),
            label=FAKE if is_fake else REAL,
            method="DFDC" if is_fake else "real",
            target=remove_media_suffix(video.original or name),
            group_known=not is_fake or bool(video.original),
        )
        is_test_set = video.label is None and (table == _METADATA or not directory_split)
        split = "test" if is_test_set and directory_split != "val" else directory_split or "train"
        if (other := inventory.listed.setdefault(entry, split)) != split:
            raise InputError(
                f"{path}: {name} is in a {split} directory and in a {other} directory. Keep one."
            )
        entries[remove_media_suffix(normalize_path(prefix + name))] = entry
    return entries


def _parse_split(directory: str) -> str | None:
    """Return the split that the last matching word of the path names."""
    words = re.findall("[a-z]+", directory.lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), None)
