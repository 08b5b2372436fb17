"""Read the lists that define a regular dataset's published split."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ffkit.core.errors import InputError
from ffkit.datasets.inventory import Entry, Inventory, VideoFile, list_path_suffixes
from ffkit.datasets.labels import LABELS
from ffkit.datasets.layouts.regular import VideoDirectory
from ffkit.datasets.manifest import Manifest, OfficialSpec, Split
from ffkit.datasets.textfiles import normalize_path, read_json, read_lines
from ffkit.datasets.tree import describe_contents, find_directory, find_file, get_parent, is_video
from ffkit.system.downloads import DownloadError, fetch_file

from . import deepfakebench_lists


class _SetRecord(Struct):
    set: Split


class _FileIndex:
    """Looks up the files on disk by the paths in a list."""

    def __init__(self, files: list[VideoFile]):
        self.entries = {file.entry for file in files}
        self._by_path: dict[str, list[VideoFile]] = defaultdict(list)
        self._by_suffix: dict[str, list[VideoFile]] = defaultdict(list)
        for file in files:
            path, *suffixes = list_path_suffixes(file.id)
            self._by_path[path].append(file)
            for suffix in suffixes:
                self._by_suffix[suffix].append(file)

    def find_files(self, path: str) -> list[VideoFile]:
        """Match `path` case-insensitively, with more or fewer leading directories."""
        suffixes = list_path_suffixes(path)
        return [
            *self._by_suffix.get(suffixes[0], ()),
            *(f for s in suffixes for f in self._by_path.get(s, ())),
        ]


def add_split_lists(
    inventory: Inventory,
    manifest: Manifest,
    directories: list[VideoDirectory],
    splits_dir: str | None,
    *,
    required: bool,
) -> None:
    """Fill `inventory.listed`. Unless `required`, `splits_dir` is from a previous scan and may have lost its lists."""
    official = manifest.official
    assert official
    directory = find_directory(inventory.root, official.directory) or inventory.root / official.directory
    if inventory.precropped and not directory.is_dir():  # DeepfakeBench has the lists in the root
        directory = inventory.root
    try:
        paths = (
            _require_lists(official, Path(splits_dir)) if splits_dir else _fetch_lists(official, directory)
        )
    except InputError:
        if splits_dir and _add_deepfakebench_lists(inventory, manifest, Path(splits_dir)):
            return
        if required or not splits_dir:
            raise
        note = (
            f"The split lists are no longer in {splits_dir}. Stored videos keep their splits, and new videos have "
            "no official split until `splits_dir` is set to the lists' directory."
        )
    except DownloadError as error:
        if _add_deepfakebench_lists(inventory, manifest):
            return
        reason = f", and the download from {official.url} failed: {error}" if official.url else ""
        alternative = " DeepfakeBench's dataset_json/ is accepted too." if inventory.precropped else ""
        note = (
            f"No official split: expected {', '.join(official.lists.values())} in {directory}{reason}. Put the "
            f"lists there, set `splits_dir` to their directory, or use the grouped scheme.{alternative}"
        )
    else:
        _add_listed_entries(inventory, paths, official, directories)
        return
    inventory.lists_missing = True
    inventory.notes.append(note)


def _add_listed_entries(
    inventory: Inventory, paths: dict[str, Path], official: OfficialSpec, directories: list[VideoDirectory]
) -> None:
    index, listed_directories = _FileIndex(inventory.files), defaultdict(set)
    legend = ", ".join(f"{code} is {name}" for code, name in official.labels.items())
    for location, line, split in _read_lists(paths, official):
        code, *rest = re.split(r"[\s,;|]+", line, maxsplit=1) if official.labels else ("", line)
        if official.labels and (code not in official.labels or not rest):
            raise InputError(f"{location}: expected a label ({legend}) and a path, found {line!r}.")
        entries = _resolve_name(location, name := rest[0], directories, index)
        if official.labels and any(entry.label != LABELS[official.labels[code]] for entry in entries):
            raise InputError(
                f"{location}: the label in {line!r} contradicts the directory. In this list {legend}."
            )
        if official.format == "fakes":
            entries += [
                real for fake in entries for real in _resolve_name(location, fake.target, directories, index)
            ]
        for entry in entries:
            if (other := inventory.listed.setdefault(entry, split)) != split:
                raise InputError(f"{location}: {name} is listed for both {split} and {other}. Keep one.")
        for file in index.find_files(name.strip('"')) if "/" in normalize_path(name) else ():
            listed_directories[file.entry].add(get_parent(file.id))
    if not inventory.listed:
        raise InputError(f"{', '.join(map(str, paths.values()))}: expected names of videos, found none.")
    # A listed path names one file. A file with that name in another directory may be a copy, so it gets no split.
    for file_index, file in enumerate(inventory.files):
        if file.entry in listed_directories and get_parent(file.id) not in listed_directories[file.entry]:
            inventory.files[file_index] = replace(
                file, entry=replace(file.entry, key=file.id, is_identified=False)
            )
            inventory.unlisted.append(file.id)
    if official.rest is None:
        inventory.unlisted += [file.id for file in inventory.files if file.entry not in inventory.listed]


def _add_deepfakebench_lists(inventory: Inventory, manifest: Manifest, directory: Path | None = None) -> bool:
    """Use DeepfakeBench's JSON as a fallback for the dataset's lists. Return whether it defined a test split."""
    assert manifest.official
    if not inventory.precropped:
        return False
    index = _FileIndex(inventory.files)
    for path in deepfakebench_lists.find_lists(inventory.root, manifest.has_name, directory)[:1]:
        for frame_directory, split in deepfakebench_lists.read_splits(path).items():
            if split == "test" or manifest.official.rest is None:
                inventory.listed |= {file.entry: split for file in index.find_files(frame_directory)}
    return "test" in inventory.listed.values()


def _find_lists(official: OfficialSpec, directory: Path) -> dict[str, Path]:
    """Return all lists or none. A partial set is an error, so that a download never silently replaces it."""
    paths: dict[str, Path] = {
        s: path for s, name in official.lists.items() if (path := find_file(directory, name))
    }
    if paths and (missing := " and ".join(name for s, name in official.lists.items() if s not in paths)):
        raise InputError(
            f"{directory} has some of the split lists, but not {missing}. Add the missing lists."
        )
    return paths


def _fetch_lists(official: OfficialSpec, directory: Path) -> dict[str, Path]:
    if paths := _find_lists(official, directory):
        return paths
    if not official.url:
        raise DownloadError("the manifest has no `url` for the lists")
    return {
        s: fetch_file(f"{official.url}/{name}", official.sha256[s], "lists")
        for s, name in official.lists.items()
    }


def _require_lists(official: OfficialSpec, directory: Path) -> dict[str, Path]:
    if paths := _find_lists(official, directory) or _find_lists(official, directory / official.directory):
        return paths
    names = ", ".join(official.lists.values())
    raise InputError(f"Expected {names} in {directory} (`splits_dir`), found {describe_contents(directory)}.")


def _read_lists(paths: dict[str, Path], official: OfficialSpec) -> Iterator[tuple[str, str, str]]:
    """Yield the location, the text and the split of each listed video."""
    for split, path in paths.items():
        if official.format == "sets":
            yield from (
                (str(path), name, v.set) for name, v in read_json(path, dict[str, _SetRecord]).items()
            )
        elif official.format == "pairs":
            for number, (first, second) in enumerate(read_json(path, list[tuple[str, str]]), start=1):
                for name in (first, second, f"{first}_{second}", f"{second}_{first}"):
                    yield f"{path}, pair {number}", name, split
        else:
            yield from ((location, line, split) for location, line in read_lines(path))


def _resolve_name(
    location: str, name: str, directories: list[VideoDirectory], index: _FileIndex
) -> list[Entry]:
    """Resolve a path to one video, and a basename to one in each directory that contains it or matches it.

    A test video on disk must never be reported as missing, because `rest` would then put it in train.
    """
    path, candidates = normalize_path(name.strip('"')), []
    entries = [d.create_entry(relative) for d in directories if (relative := d.remove_prefix(path))]
    entries = [entry for entry in entries if entry in index.entries] or entries[:1]
    if not entries:
        entries = [d.create_entry(path) for d in directories if "/" not in path and d.match_name(path)]
        candidates = [d.create_entry(path) for d in directories if not d.spec.pattern]
    entries += [entry for entry in candidates if entry in index.entries]
    if index.entries.isdisjoint(entries):
        if files := index.find_files(path):
            return [file.entry for file in files]
        if (match := re.match(r"\d[\s,;|]+(.+/.+)", path)) and index.find_files(match[1]):
            raise InputError(
                f"{location}: {name!r} starts with a label. Set `labels` in the manifest's [official]."
            )
        if any(map(is_video, re.split(r"[\s,;|\"']+", path)[:-1])):
            raise InputError(f"{location}: expected a video's name and nothing after it, found {name!r}.")
    if not entries and not candidates:
        raise InputError(f"{location}: {name!r} is not a video of this dataset. Correct or remove it.")
    return entries or candidates[:1]
