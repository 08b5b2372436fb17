"""Combine an inventory and its assigned splits into video records."""

from collections.abc import Iterator
from hashlib import sha256

from msgspec import UNSET

from ffkit.core.records import REAL, VideoRecord
from ffkit.system.files import read_file_head

from .inventory import Inventory
from .manifest import Manifest
from .splits.schemes import SplitAssignment

_HASHED_FILE_COUNT = 16


def create_records(
    manifest: Manifest, inventory: Inventory, assignment: SplitAssignment, subset: str
) -> Iterator[VideoRecord]:
    namespace = _compute_namespace(inventory) if manifest.name == "folder" else manifest.name
    for file in inventory.files:
        entry = file.entry
        target_prefix = entry.footage_dataset or manifest.targets_from or namespace
        source_prefix = entry.footage_dataset or manifest.sources_from or namespace
        splits = {scheme: splits.get(entry.key) for scheme, splits in assignment.splits.items()}
        yield VideoRecord(
            id=file.id,
            root=file.root,
            dataset=manifest.name,
            label=entry.label,
            method=entry.method,
            compression=file.compression,
            target=f"{target_prefix}/{entry.target}",
            source=entry.source and f"{source_prefix}/{entry.source}",
            group_known=entry.group_known,
            group=f"{target_prefix}/{group}" if (group := assignment.groups.get(entry.target)) else "",
            original=inventory.originals.get(file.id),
            main_face=manifest.main_face,
            subset=subset,
            listed_in=(file.table,) if file.table else (),
            drawn_among=assignment.drawn_splits if splits.get("official") in assignment.drawn_splits else (),
            splits=splits,
            mask=file.mask,
            images=file.images,
            landmarks=file.landmarks,
            precropped=inventory.precropped,
            distortions=inventory.distortions.get(entry.target, ()) if entry.label == REAL else (),
            listed_segments=entry.segments or UNSET,
        )


def _compute_namespace(inventory: Inventory) -> str:
    """Hash file names and contents: any two custom datasets may have a `real/1.mp4`, and a root may move."""
    paths = sorted([*(p for file in inventory.files for p in file.images or [file.id]), *inventory.unlisted])
    heads = [read_file_head(inventory.root / path) for path in paths[:: -(-len(paths) // _HASHED_FILE_COUNT)]]
    return f"folder-{sha256(repr((paths, heads)).encode()).hexdigest()[:8]}"
