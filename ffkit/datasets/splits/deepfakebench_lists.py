"""Read DeepfakeBench's `dataset_json/`. Its train and val splits may repeat test videos, so test takes precedence."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ffkit.datasets.textfiles import normalize_path, read_json
from ffkit.datasets.tree import get_parent, list_children

_ANCESTOR_COUNT = 2  # the download has dataset_json/ next to rgb/<dataset>/


def find_lists(root: Path, is_match: Callable[[str], bool], directory: Path | None = None) -> list[Path]:
    """Find the JSON files whose stems satisfy `is_match`: in `directory`, or else in the nearest `dataset_json/`."""
    defaults = (parent / "dataset_json" for parent in (root, *root.parents[:_ANCESTOR_COUNT]))
    for candidate in filter(Path.is_dir, [directory] if directory else defaults):
        if paths := [
            p for p in map(Path, list_children(candidate)) if p.suffix == ".json" and is_match(p.stem)
        ]:
            return paths
    return []


def read_splits(path: Path) -> dict[str, str]:
    """Map each video's frame directory, as the file spells it, to its split."""
    datasets = read_json(path, dict[str, dict[str, dict[str, Any]]])
    classes = [splits for dataset in datasets.values() for splits in dataset.values()]
    return {
        directory: split
        for split in ("train", "val", "test")
        for splits in classes
        for directory in _find_frame_directories(splits.get(split))
    }


def _find_frame_directories(node: object) -> Iterator[str]:
    """Search recursively, because FaceForensics++ nests its videos one level deeper, by compression."""
    if isinstance(node, dict) and isinstance(frames := node.get("frames"), list):
        yield from {get_parent(normalize_path(str(frame))) for frame in frames}
    elif isinstance(node, dict):
        for child in node.values():
            yield from _find_frame_directories(child)
