"""Identify which of the built-in datasets a directory tree contains."""

import itertools
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ffkit.core.errors import InputError
from ffkit.core.records import FAKE
from ffkit.system.files import StrPath

from .inventory import Inventory
from .layouts import df40, dfdc, listed
from .layouts.regular import list_video_directories
from .manifest import Manifest, load_builtin_manifests
from .roots import MAX_WRAPPER_DEPTH, get_data_directory, list_default_roots, to_absolute
from .tree import list_children, list_subdirectories, walk_files

_PROBED_NAME_COUNT = 20
_MAX_DIRECTORIES_PER_LEVEL = 200


class KnownDataset(NamedTuple):
    name: str
    title: str
    root: Path | None


def find_datasets(directory: StrPath | None = None) -> list[KnownDataset]:
    """List the built-in datasets, and search for each on disk.

    Args:
        directory: Searched up to two levels deep. Defaults to `$FFKIT_DATA`, or `data`.

    Returns:
        Each dataset, with its root if it was found.
    """
    parent = to_absolute(directory) if directory else get_data_directory()
    if directory and not parent.is_dir():
        raise InputError(f"`root` {parent} is not a directory.")
    roots, datasets = _identify_datasets(parent), []
    for manifest in load_builtin_manifests():
        defaults = (
            root for root in list_default_roots(manifest, parent) if root.is_dir() and list_children(root)
        )
        # A dataset that shares another's root is present only if its fakes are.
        root = roots.get(manifest.name) or (None if manifest.shares_root_with else next(defaults, None))
        datasets.append(KnownDataset(manifest.name, manifest.title, root))
    return datasets


def suggest_dataset(root: Path, manifest: Manifest) -> str:
    """Return a hint for a tree that does not match `manifest`. Empty if it matches no other dataset either."""
    choices = " or ".join(f'`dataset="{name}"`' for name in _identify_datasets(root) if name != manifest.name)
    return choices and f" It looks like another dataset: pass {choices}."


def suggest_dataset_for_method(method: str, manifest: Manifest) -> str:
    choices = " or ".join(
        f'`dataset="{other.name}"`'
        for other in load_builtin_manifests()
        if other.name != manifest.name
        and any(method.lower() == name.lower() for spec in other.videos for name in spec.methods)
    )
    return choices and f" {method} belongs to {choices}."


def check_dataset_version(manifest: Manifest, inventory: Inventory) -> None:
    """Reject a tree of another version of the dataset. Versions use the same directory names."""
    counts = Counter(file.entry.method for file in inventory.files)
    has_fakes = any(file.entry.label == FAKE for file in inventory.files)
    # The base version comes first: the others name it in `targets_from`.
    for other in sorted(load_builtin_manifests(), key=lambda other: bool(other.targets_from)):
        if other.name == manifest.name or not _has_common_directories(manifest, other):
            continue
        expected = Counter[str]()
        for directory in list_video_directories(other):
            expected[directory.method] += directory.spec.expected or 0
        is_candidate = _is_nested(other, manifest) or (not has_fakes and _is_nested(manifest, other))
        if (has_fakes and +expected == counts) or (
            is_candidate and other in _match_manifests(inventory.root)
        ):
            raise InputError(
                f'{inventory.root} contains {other.title}, not {manifest.title}. Pass `dataset="{other.name}"`.'
            )


def _identify_datasets(parent: Path) -> dict[str, Path]:
    """Map each dataset in or below `parent` to its root, based on the directories and names of its fakes."""
    roots: dict[str, Path] = {}
    level = [parent] if parent.is_dir() else []
    for _ in range(MAX_WRAPPER_DEPTH + 1):
        matches = {directory: _match_manifests(directory) for directory in level}
        for directory, manifests in matches.items():
            for manifest in manifests:
                if not any(_is_preferred(other, manifest, directory.name) for other in manifests):
                    roots.setdefault(manifest.name, directory)
        level = [child for path in level if not matches[path] for child in list_subdirectories(path)]
        del level[_MAX_DIRECTORIES_PER_LEVEL:]
    return roots


def _match_manifests(root: Path) -> list[Manifest]:
    child_names = {child.name.lower() for child in list_subdirectories(root)}  # once: it may have 1e6 files
    return [manifest for manifest in load_builtin_manifests() if _has_dataset(root, child_names, manifest)]


def _has_dataset(root: Path, child_names: set[str], manifest: Manifest) -> bool:
    if layout := {"dfdc": dfdc, "df40": df40}.get(manifest.layout):
        return layout.has_dataset(root)
    if manifest.layout in listed.LAYOUTS:
        return listed.has_dataset(root, manifest.layout)
    variants = itertools.product(manifest.compressions or [""], manifest.sets or [""])
    for directory in (each for variant in variants for each in list_video_directories(manifest, *variant)):
        is_candidate = directory.spec.label == "fake" and directory.top_names & child_names
        if is_candidate and (
            path := directory.find_path(root, directory.image_template) or directory.find_flat_path(root)
        ):
            files = itertools.islice(walk_files(path), _PROBED_NAME_COUNT)
            names = (name for file in files for name in file.split("/"))
            # Any custom dataset may have a `fake/` directory, so that name alone identifies nothing.
            if any(map(directory.match_name, names)) if directory.spec.pattern else directory.path != "fake":
                return True
    return False


def _is_preferred(first: Manifest, second: Manifest, root_name: str) -> bool:
    """Rank two versions by the depth of their directories, then by `root_name`, then the base version first."""
    if first is second or not _has_common_directories(first, second):
        return False
    if _is_nested(first, second) or _is_nested(second, first):
        return _is_nested(first, second)
    return first.has_name(root_name) or (not second.has_name(root_name) and second.targets_from == first.name)


def _list_fake_prefixes(manifest: Manifest) -> set[str]:
    return {
        d.key_prefix for d in list_video_directories(manifest) if d.spec.label == "fake" and d.spec.pattern
    }


def _is_nested(inner: Manifest, outer: Manifest) -> bool:
    pairs = itertools.product(_list_fake_prefixes(inner), _list_fake_prefixes(outer))
    return any(child != parent and child.startswith(parent) for child, parent in pairs)


def _has_common_directories(first: Manifest, second: Manifest) -> bool:
    pairs = itertools.product(_list_fake_prefixes(first), _list_fake_prefixes(second))
    return any(one.startswith(other) or other.startswith(one) for one, other in pairs)
