"""Scan a dataset: resolve the options, read its layout, assign splits and select methods."""

import itertools
import os
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from ffkit.core.errors import InputError, check_choice
from ffkit.core.records import FAKE, IMAGE_MODES, REAL, ScanOptions, VideoRecord
from ffkit.system.files import StrPath

from .distortions import add_distortions
from .image_groups import describe_images
from .inventory import Inventory, to_lookup_key
from .layouts import custom, df40, dfdc, listed, regular
from .layouts.exports import read_export
from .manifest import Manifest, fill_template, load_builtin_manifests, load_manifest
from .method_table import apply_method_table
from .recognition import check_dataset_version, suggest_dataset, suggest_dataset_for_method
from .records import create_records
from .roots import resolve_root, to_absolute
from .skipped_files import describe_archives, describe_skipped_files, list_skipped_files
from .splits.groups import assign_originals, infer_groups
from .splits.lists import add_split_lists
from .splits.schemes import assign_splits
from .tree import join_truncated, walk_files
from .variants import resolve_variant

_MAX_PROBED_FILES = 10_000


@dataclass(frozen=True, repr=False)
class Scan:
    name: str
    variant: str
    """The options that differ from the dataset's defaults, such as `c40`. Part of the store's name."""
    root: Path
    videos: list[VideoRecord]
    all_videos: list[VideoRecord]
    """Includes the methods that were not selected, which a store may contain from a previous extraction."""
    options: ScanOptions
    image_description: str = ""
    """Which images were classified as stills, and which as frames."""
    notes: list[str] = field(default_factory=list)
    expected: dict[str, int] = field(default_factory=dict)
    """The video count per method in a complete download, if known."""
    expected_in_split: dict[tuple[str, str], int] = field(default_factory=dict)
    """The video count per method and split in the dataset's lists."""
    missing: list[str] = field(default_factory=list)
    """Listed videos that are not on disk."""
    unlisted: list[str] = field(default_factory=list)
    """Files that match neither the dataset's lists nor its name patterns."""
    tables: dict[str, set[str]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    """All other files that belong to no video, such as archives, other formats, other compressions and lists."""

    def __repr__(self) -> str:
        return f"Scan({self.name!r}, root={str(self.root)!r}, {len(self.videos):,} videos)"

    def is_omitted_from_table(self, table: str, video_id: str) -> bool:
        """Whether this scan read `table`, and `video_id` is not in it."""
        return table in self.tables and to_lookup_key(video_id) not in self.tables[table]


def scan_dataset(
    dataset: StrPath,
    root: StrPath | None = None,
    *,
    compression: str | None = None,
    methods: Collection[str] = (),
    splits_dir: StrPath | None = None,
    ffpp_root: StrPath | None = None,
    subset: str | None = None,
    split_seed: int | None = None,
    clean_reals: bool | None = None,
    images: str | None = None,
    previous_options: ScanOptions | None = None,
) -> Scan:
    """List a dataset's videos with their labels, groups and splits. No video is decoded.

    Args:
        dataset: A dataset's name, or the path of a manifest.
        root: The dataset's directory. Defaults to `$FFKIT_DATA/NAME` or `data/NAME`.
        compression: One of the manifest's `compressions`. Defaults to the first.
        methods: Select only these methods' fakes, and all reals.
        splits_dir: The directory with the official split lists.
        ffpp_root: The FaceForensics++ directory, for a dataset that uses its originals as reals.
        subset: One of the manifest's `sets`. Defaults to the first.
        split_seed: The seed of the random splits. Defaults to 0.
        clean_reals: Do not distort the reals of a distorted subset.
        images: For `folder`, whether images are `stills` or `frames` of videos. The default, `auto`, infers it.
        previous_options: A previous scan's options, used as defaults for omitted arguments.

    Returns:
        The video records, and the differences from the dataset's lists.
    """
    manifest = load_manifest(dataset := os.fspath(dataset))
    dataset = str(to_absolute(dataset)) if dataset.lower().endswith(".toml") else manifest.name
    if previous_options is None or Path(previous_options.dataset).name != Path(dataset).name:
        previous_options = ScanOptions(dataset=dataset, root="")
    clean_reals = previous_options.clean_reals if clean_reals is None else clean_reals
    compression, subset, variant = resolve_variant(
        manifest, compression or previous_options.compression, subset or previous_options.subset, clean_reals
    )
    root = resolve_root(manifest, root or _filter_existing_path(previous_options.root))
    ffpp_root = ffpp_root or _filter_existing_path(previous_options.ffpp_root)
    options = ScanOptions(
        dataset=dataset,
        root=str(root),
        compression=compression or None,
        subset=subset or None,
        splits_dir=str(to_absolute(splits_dir)) if splits_dir else previous_options.splits_dir,
        ffpp_root=str(to_absolute(ffpp_root)) if ffpp_root else None,
        split_seed=previous_options.split_seed if split_seed is None else split_seed,
        clean_reals=clean_reals,
        images=images or previous_options.images,
    )
    check_choice("`images`", options.images, IMAGE_MODES)
    if options.images != "auto" and manifest.layout != "folder":
        raise InputError(f"The {manifest.name} dataset does not support `images` (got {images!r}). Omit it.")
    if records := read_export(root):
        if manifest.layout != "folder" and records[0].dataset != manifest.name:
            raise InputError(f'{root} is an export of {records[0].dataset}. Pass `dataset="folder"`.')
        description = (
            f"This is an export of `{records[0].precropped}` crops, with its store's labels and splits."
        )
        videos = _select_methods(manifest, records, methods, root)
        return Scan(manifest.name, variant, root, videos, records, options, description)

    directories = regular.list_video_directories(manifest, compression, subset)
    inventory = _read_inventory(manifest, directories, options, require_lists=splits_dir is not None)
    infer_groups(inventory, manifest)
    assignment = assign_splits(manifest, inventory, options.split_seed)
    if manifest.distortions and subset not in manifest.distortions.clean_sets and not clean_reals:
        add_distortions(inventory, manifest.distortions, directories)
    records = list(create_records(manifest, inventory, assignment, subset))
    if manifest.layout not in ("lavdf", "avdeepfake1m"):  # their metadata names the originals
        records = assign_originals(records)
    videos = _select_methods(manifest, records, methods, inventory.root)

    counts = Counter(video.method for video in videos)
    selected = {
        "real",
        *counts,
        *(() if methods else (*inventory.expected, *(e.method for e in inventory.listed))),
    }
    files = [file for file in inventory.files if file.entry.method in selected]
    listed_splits = {entry: split for entry, split in inventory.listed.items() if entry.method in selected}
    missing = listed_splits.keys() - {file.entry for file in files}
    expected = {method: count for method, count in inventory.expected.items() if method in selected}
    unlisted, skipped = sorted(set(inventory.unlisted)), list_skipped_files(inventory, root)
    notes = inventory.notes + _describe_discrepancies(counts, expected, len(missing), unlisted)
    # Such a root may also hold other compressions, sets or datasets. For `folder`, the reader counts unused images.
    has_variants = bool(manifest.compressions or manifest.sets) or manifest.layout == "folder"
    notes += describe_skipped_files(skipped, inventory.root, has_variants=has_variants)
    if (
        not inventory.tables and not manifest.official
    ):  # the splits come from directories, so no count is published
        listed_splits = {}
    return Scan(
        name=manifest.name,
        variant=variant,
        root=inventory.root,
        videos=videos,
        all_videos=records,
        options=options,
        image_description=describe_images(files, inventory.precropped),
        notes=notes,
        expected=expected,
        expected_in_split=dict(
            Counter((entry.method, split) for entry, split in listed_splits.items() if split)
        ),
        missing=sorted(fill_template(entry.key, compression=compression, set=subset) for entry in missing),
        unlisted=unlisted,
        tables=inventory.tables,
        skipped=skipped,
    )


def _filter_existing_path(path: str | None) -> str | None:
    return path if path and Path(path).exists() else None


def _read_inventory(
    manifest: Manifest,
    directories: list[regular.VideoDirectory],
    options: ScanOptions,
    *,
    require_lists: bool,
) -> Inventory:
    has_lists, root = manifest.official and manifest.official.lists, Path(options.root)
    if require_lists and not has_lists:
        raise InputError(f"The {manifest.name} dataset has no split lists. Omit `splits_dir`.")
    try:
        match manifest.layout:
            case "folder":
                inventory = custom.read_inventory(root, options.images)
            case "dfdc":
                inventory = dfdc.read_inventory(root)
            case "df40":
                inventory = df40.read_inventory(root, options)
            case "regular":
                inventory = regular.read_inventory(manifest, directories, root, options.ffpp_root)
            case _:
                inventory = listed.read_inventory(manifest, root)
    except InputError as error:
        paths = itertools.islice(walk_files(root, strict=False), _MAX_PROBED_FILES) if root.is_dir() else ()
        archives = describe_archives(list(paths), root)
        raise InputError("\n".join([f"{error}{suggest_dataset(root, manifest)}", *archives])) from None
    if manifest in load_builtin_manifests():
        check_dataset_version(manifest, inventory)
    if all(file.entry.label != FAKE for file in inventory.files) and (
        hint := suggest_dataset(root, manifest)
    ):
        inventory.notes.append(f"No fakes were found.{hint}")
    if manifest.method_table:
        apply_method_table(inventory, manifest.method_table)
    if has_lists:
        add_split_lists(inventory, manifest, directories, options.splits_dir, required=require_lists)
    inventory.files.sort(key=lambda file: file.id)
    return inventory


def _select_methods(
    manifest: Manifest, videos: list[VideoRecord], methods: Collection[str], root: Path
) -> list[VideoRecord]:
    available = {video.method.lower(): video.method for video in videos if video.label == FAKE}
    for method in methods:
        if method.lower() not in available:
            raise InputError(
                f"Expected fakes of the method {method!r} in {root}. Methods found: "
                f"{', '.join(sorted(available.values())) or 'none'}.{suggest_dataset_for_method(method, manifest)}"
            )
    selected = {available[method.lower()] for method in methods}
    return [video for video in videos if not methods or video.label == REAL or video.method in selected]


def _describe_discrepancies(
    counts: Counter[str], expected: dict[str, int], missing_count: int, unlisted: list[str]
) -> list[str]:
    notes = []
    if mismatches := [
        f"{name} {counts[name]:,} of {n:,}" for name, n in expected.items() if counts[name] != n
    ]:
        notes.append(f"The counts differ from a full download's: {', '.join(mismatches)}.")
    elif missing_count:
        notes.append(f"Listed, but not found: {missing_count:,} videos. `ffkit scan` lists them.")
    if unlisted:
        notes.append(
            f"Not in the dataset's lists, or named unlike its videos: {join_truncated(unlisted, 3)}."
        )
    return notes
