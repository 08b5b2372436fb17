"""Locate the root directory that a dataset's paths are relative to."""

import os
from collections.abc import Callable
from pathlib import Path

from ffkit.core.errors import InputError
from ffkit.system.files import StrPath, expand_user_path

from .manifest import Manifest, load_builtin_manifests, load_manifest
from .tree import describe_contents, is_video, list_children, list_subdirectories

MAX_WRAPPER_DEPTH = 2


def to_absolute(path: StrPath) -> Path:
    """Unlike `Path.resolve`, keep symbolic links, so that a root's siblings are those that the user sees."""
    return Path(os.path.normpath(expand_user_path(path).absolute()))


def get_data_directory() -> Path:
    return to_absolute(os.environ.get("FFKIT_DATA") or "data")


def list_default_roots(manifest: Manifest, *parents: Path) -> list[Path]:
    """List, for each parent, the dataset's default directory and then its aliases, such as `Celeb-DF-v2`."""
    roots = []
    for parent in parents:
        children = list_subdirectories(parent) if parent.is_dir() and os.access(parent, os.R_OK) else []
        roots += [parent / manifest.name, *(child for child in children if manifest.has_name(child.name))]
    return roots


def resolve_root(manifest: Manifest, root: StrPath | None) -> Path:
    data_directory = get_data_directory()
    candidates = list_default_roots(manifest, data_directory) if root is None else [to_absolute(root)]
    if root is None and (shared_name := manifest.shares_root_with):
        shared = next((other for other in load_builtin_manifests() if other.name == shared_name), None)
        candidates += list_default_roots(shared, data_directory) if shared else [data_directory / shared_name]
    for path in candidates:
        if path.is_dir() or (
            manifest.layout == "folder" and path.suffix.lower() == ".csv" and path.is_file()
        ):
            return path
    raise InputError(
        f"Expected the {manifest.name} dataset in {_describe_missing_root(candidates[0])}. "
        "Set `root` to its directory, or $FFKIT_DATA to the parent."
    )


def resolve_ffpp_root(ffpp_root: StrPath | None, *dataset_roots: Path) -> Path:
    parents = (*(root.parent for root in dataset_roots), get_data_directory())
    candidates = (
        [to_absolute(ffpp_root)] if ffpp_root else list_default_roots(load_manifest("ffpp"), *parents)
    )
    if root := next(filter(Path.is_dir, candidates), None):
        return root
    raise InputError(
        "This dataset's real videos are the FaceForensics++ originals. Expected them in "
        f"{_describe_missing_root(candidates[0])}. Set `ffpp_root` to the FaceForensics++ directory."
    )


def unwrap_root(root: Path, is_root: Callable[[Path], bool], manifest: Manifest | None = None) -> Path:
    """Descend through the wrapper directories of an unpacked archive. Return `root` if none satisfies `is_root`.

    With a `manifest`, search all subdirectories and prefer one with the dataset's name. Without one, any sibling
    may belong to the dataset, so only descend into a sole subdirectory that has no videos next to it.
    """
    level = [root]
    for _ in range(MAX_WRAPPER_DEPTH + 1):
        matches = list(filter(is_root, level))
        matches = [path for path in matches if manifest and manifest.has_name(path.name)] or matches
        if len(matches) > 1:
            raise InputError(f"Expected one dataset, found {matches[0]} and {matches[1]}. Set `root` to one.")
        if matches:
            return matches[0]
        level = [child for directory in level for child in list_subdirectories(directory)]
        if not manifest and (
            len(level) != 1 or any(is_video(e.name) for e in list_children(level[0].parent))
        ):
            break
    return root


def _describe_missing_root(path: Path) -> str:
    siblings = f" (its parent contains: {describe_contents(path.parent)})" if path.parent.is_dir() else ""
    return f"{path}, found {describe_contents(path)}{siblings}"
