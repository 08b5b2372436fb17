"""Datasets whose directories determine the label, and whose file names determine the target and source."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from ffkit.core.errors import InputError
from ffkit.core.records import DEEPFAKEBENCH, NO_CROP
from ffkit.datasets import tree
from ffkit.datasets.image_groups import group_images, has_videos, is_deepfakebench
from ffkit.datasets.inventory import Entry, Inventory, MediaItem, VideoFile
from ffkit.datasets.labels import LABELS
from ffkit.datasets.manifest import Manifest, VideoSpec, fill_template, load_manifest
from ffkit.datasets.roots import MAX_WRAPPER_DEPTH, resolve_ffpp_root, unwrap_root
from ffkit.datasets.textfiles import normalize_path


@dataclass(frozen=True)
class VideoDirectory:
    """One method's directory, in the selected compression and subset."""

    spec: VideoSpec
    method: str
    compression: str
    subset: str
    compression_aliases: tuple[str, ...]
    is_target_basename: bool
    """Whether fakes refer to a real by its basename, so that its directories must not be part of its target."""
    has_fake_targets: bool
    """Whether any fake's name identifies its target."""
    flat_names: tuple[str, ...]
    """The spec's flat directories for this method. Empty unless the compression is the default."""

    def expand_template(self, template: str) -> list[str]:
        return [
            normalize_path(fill_template(template, method=self.method, compression=name, set=self.subset))
            for name in (self.compression, *self.compression_aliases)
        ]

    def find_path(self, root: Path, template: str) -> Path | None:
        return next(
            filter(None, (tree.find_directory(root, p) for p in self.expand_template(template))), None
        )

    def find_flat_path(self, root: Path) -> Path | None:
        """Find the directory of a flat mirror, which an archive may have nested in one of the same name."""
        paths = (
            tree.find_directory(root, path) for name in self.flat_names for path in (f"{name}/{name}", name)
        )
        return next(filter(None, paths), None)

    @property
    def top_names(self) -> set[str]:
        return {path.partition("/")[0].lower() for path in (self.path, *self.flat_names)}

    @cached_property
    def path(self) -> str:
        return self.expand_template(self.spec.directory)[0]

    @property
    def image_template(self) -> str:
        """DeepfakeBench's `frames/` is next to a directory named `videos/`, and inside any other."""
        return self.spec.directory.removesuffix("/videos")

    @cached_property
    def key_prefix(self) -> str:
        return normalize_path(fill_template(self.spec.directory, method=self.method)) + "/"

    def remove_prefix(self, path: str) -> str | None:
        """Make `path` relative to this directory, in any compression and subset. None if it is outside."""
        pattern = "[^/]+".join(map(re.escape, re.split(r"\{\w+\}", self.key_prefix)))
        return path[match.end() :] if (match := re.match(pattern, path, re.IGNORECASE)) else None

    def match_name(self, path: str) -> re.Match[str] | None:
        stem = tree.remove_media_suffix(tree.get_basename(path))
        return re.match(self.spec.name_regex, stem) if self.spec.pattern else None

    def is_exact_match(self, path: str) -> bool:
        return (match := self.match_name(path)) is not None and match[0] == match.string

    def create_entry(self, path: str, clip: str = "") -> Entry:
        """`path` and `clip` are relative to this directory."""
        name, target, source = tree.remove_media_suffix(normalize_path(path)), "", ""
        if match := self.match_name(name):
            name, groups = match[0], match.groupdict("")
            target = fill_template(self.spec.target, **groups) or groups.get("target", "")
            source = fill_template(self.spec.source, **groups) or groups.get("source", "")
        key, clip = self.key_prefix + name, clip and self.key_prefix + clip
        if self.spec.target_in_path and (path_match := re.search(self.spec.target_in_path, key)):
            target = path_match[0]
        is_real, real_target = (
            self.spec.label == "real",
            tree.get_basename(name) if self.is_target_basename else name,
        )
        return Entry(
            key=key,
            label=LABELS[self.spec.label],
            method=self.method,
            target=target or clip or (real_target if is_real else key),
            source=source,
            clip=clip,
            group_known=bool(target or clip) or (is_real and self.has_fake_targets),
            in_paper=self.spec.in_paper,
            is_identified=bool(match) or not self.spec.pattern,
        )


type _FilesByDirectory = dict[VideoDirectory, list[VideoFile]]


def list_video_directories(
    manifest: Manifest, compression: str = "", subset: str = ""
) -> list[VideoDirectory]:
    """An empty `compression` or `subset` selects the manifest's default."""
    default_compression = next(iter(manifest.compressions), "")
    compression = compression or default_compression
    subset, aliases = subset or next(iter(manifest.sets), ""), manifest.compressions.get(compression, ())
    is_target_basename = any(spec.has_basename_references for spec in manifest.videos if spec.label == "fake")
    has_fake_targets = any(spec.target or "(?P<target>" in spec.pattern for spec in manifest.videos)
    return [
        VideoDirectory(
            spec,
            method,
            compression,
            subset,
            aliases,
            is_target_basename,
            has_fake_targets,
            tuple(
                fill_template(name, method=method, set=subset)
                for name in spec.flat_directories
                if compression == default_compression
            ),
        )
        for spec in manifest.videos
        for method in spec.methods or (spec.label,)
    ]


def read_inventory(
    manifest: Manifest, directories: list[VideoDirectory], root: Path, ffpp_root: str | None
) -> Inventory:
    """Images are read only if there are no videos, because a store must not mix the two."""
    local = [directory for directory in directories if not directory.spec.in_ffpp_root]
    inventory = Inventory(_find_root(root, local, manifest))
    files = {
        directory: _find_downloaded_files(directory, inventory.root, as_images=False) for directory in local
    }
    if as_images := not has_videos(file.id for group in files.values() for file in group):
        files = {d: files[d] + _find_downloaded_files(d, inventory.root, as_images=True) for d in local}
        is_benchmark_crop = is_deepfakebench([file for group in files.values() for file in group])
        inventory.precropped = DEEPFAKEBENCH if is_benchmark_crop else NO_CROP if manifest.precropped else ""
    _check_not_empty(files, manifest, inventory.root, "root")
    if external := [directory for directory in directories if directory.spec.in_ffpp_root]:
        real_root = _find_root(
            resolve_ffpp_root(ffpp_root, root, inventory.root), external, load_manifest("ffpp")
        )
        reals = {directory: _find_files(directory, real_root, as_images=as_images) for directory in external}
        _check_not_empty(reals, manifest, real_root, "ffpp_root")
        files |= reals
    _add_files(inventory, files)
    if download := next((d.spec.download for d in local if d.spec.download and d.spec.split == "test"), None):
        _substitute_missing_test_split(inventory, download)
    return inventory


def read_crops(manifest: Manifest, directories: list[VideoDirectory], root: Path) -> Inventory:
    """Read DeepfakeBench's crops in `directories`, if any, for use in another dataset."""
    inventory = Inventory(_find_root(root, directories, manifest), precropped=DEEPFAKEBENCH)
    files = {directory: _find_files(directory, inventory.root, as_images=True) for directory in directories}
    _add_files(inventory, {directory: group for directory, group in files.items() if is_deepfakebench(group)})
    return inventory


def _find_root(root: Path, directories: list[VideoDirectory], manifest: Manifest) -> Path:
    """Try the published layout first, because a flat mirror's directory names also occur inside it."""

    def find_parent(root: Path, names: Iterable[str]) -> Path:
        return unwrap_root(
            root, lambda path: any(tree.find_directory(path, name) for name in names), manifest
        )

    if any(
        directory.spec.download for directory in directories
    ):  # all downloads have the same top directories
        root = find_parent(root, {d.path for d in directories if not d.spec.download})
    root = find_parent(root, {directory.path.partition("/")[0] for directory in directories})
    return find_parent(root, {name for directory in directories for name in directory.top_names})


def _substitute_missing_test_split(inventory: Inventory, download: str) -> None:
    if "test" not in inventory.listed.values():
        inventory.listed = {
            entry: "test" if split == "val" else split for entry, split in inventory.listed.items()
        }
        inventory.notes.append(
            f"The val split serves as test. For the published test split, unpack {download} next to {inventory.root}."
        )


def _find_downloaded_files(directory: VideoDirectory, root: Path, *, as_images: bool) -> list[VideoFile]:
    """Search `root`, and then the spec's separate download, in or next to `root` and its wrapper directories."""
    files, download = _find_files(directory, root, as_images=as_images), directory.spec.download
    for parent in (root, *root.parents[:MAX_WRAPPER_DEPTH]) if download else ():
        if not files and (path := parent / str(download)).is_dir():
            path = unwrap_root(
                path, lambda path: any(tree.find_directory(path, n) for n in directory.top_names)
            )
            files = _find_files(directory, path, as_images=as_images)
    return files


def _add_files(inventory: Inventory, files_by_directory: _FilesByDirectory) -> None:
    for directory, files in files_by_directory.items():
        spec, method = directory.spec, directory.method
        inventory.files += files
        inventory.unlisted += [f.id for f in files if spec.pattern and not directory.is_exact_match(f.id)]
        if spec.split:
            inventory.listed |= {file.entry: spec.split for file in files}
        if spec.expected is not None:
            inventory.expected[method] = inventory.expected.get(method, 0) + spec.expected
    for (_, video_id), count in Counter((file.root, file.id) for file in inventory.files).items():
        if count > 1:
            raise InputError(f"{video_id} is in two of the manifest's directories. They must not overlap.")


def _find_files(directory: VideoDirectory, root: Path, *, as_images: bool) -> list[VideoFile]:
    """Find videos or images, each with a mask of the same kind: a video, a still or a directory of frames."""

    def find_items(template: str, *, is_mask: bool = False) -> tuple[str, list[MediaItem]]:
        paths: Iterable[str]
        if path := directory.find_path(root, template):
            paths = tree.walk_files(path)
        elif not is_mask and not as_images and (path := directory.find_flat_path(root)):
            paths = (entry.name for entry in tree.list_children(path))
        else:
            return "", []
        prefix = "".join(f"{name}/" for name in path.relative_to(root).parts)
        if as_images:
            return prefix, group_images(paths, lambda name: not is_mask and directory.is_exact_match(name))
        return prefix, [MediaItem(path) for path in paths if tree.is_video(path)]

    prefix, items = find_items(directory.image_template if as_images else directory.spec.directory)
    compression = directory.compression if "{compression}" in directory.spec.directory else ""
    files = []
    for item in items:
        entry = directory.create_entry(item.id.removeprefix("frames/") if item.images else item.id, item.clip)
        files.append(item.to_file(entry, root, prefix=prefix, compression=compression))
    if not directory.spec.masks or not files:
        return files
    prefix, items = find_items(directory.spec.masks, is_mask=True)
    masks = {(directory.create_entry(item.id), bool(item.images)): prefix + item.id for item in items}
    return [replace(file, mask=file.mask or masks.get((file.entry, bool(file.images)))) for file in files]


def _check_not_empty(files: _FilesByDirectory, manifest: Manifest, root: Path, option: str) -> None:
    if any(files.values()):
        return
    first = next(iter(files))
    expected = f"Expected {manifest.name} videos in {root} under {tree.join_truncated([f'{d.path}/' for d in files])}"
    variants = [("compression", name, name, first.subset) for name in manifest.compressions]
    variants += [("subset", name, first.compression, name) for name in manifest.sets]
    for parameter, value, compression, subset in variants:
        others = [d for d in list_video_directories(manifest, compression, subset) if d.spec == first.spec]
        if any(_find_files(d, root, as_images=False) or _find_files(d, root, as_images=True) for d in others):
            raise InputError(f'{expected}, found only {value}. Pass `{parameter}="{value}"`.')
    ancestors = (tree.find_directory(root, str(path)) for path in (first.path, *Path(first.path).parents))
    deepest = next(filter(None, ancestors), root)
    raise InputError(
        f"{expected}. Found none; {deepest} contains {tree.describe_contents(deepest)}. Check `{option}` and `dataset`."
    )
