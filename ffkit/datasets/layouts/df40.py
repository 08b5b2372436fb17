"""DF40: one directory of face crops per method. Its reals come from FaceForensics++ and Celeb-DF.

`<method>/ff/` and `<method>/cdf/` contain the test fakes of those two domains, and `<method>/frames/` the training
fakes. Whole-face synthesis has numbered bins of unrelated images instead of videos, and no `frames/` level.
The methods of the `unknown` domain have `real/` and `fake/` directories.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace

from ffkit.core.errors import InputError
from ffkit.core.image_names import is_image, sort_by_frame_number
from ffkit.core.records import DEEPFAKEBENCH, FAKE, REAL, ScanOptions
from ffkit.datasets.image_groups import MAX_FRAME_COUNT, group_images
from ffkit.datasets.inventory import Entry, Inventory, MediaItem
from ffkit.datasets.labels import LABELS
from ffkit.datasets.manifest import load_manifest
from ffkit.datasets.roots import get_data_directory, list_default_roots, to_absolute
from ffkit.datasets.splits import deepfakebench_lists
from ffkit.datasets.splits.lists import add_split_lists
from ffkit.datasets.tree import (
    describe_contents,
    get_basename,
    get_parent,
    list_subdirectories,
    remove_media_suffix,
    walk_files,
)

from . import regular

_DATASETS = {"ff": "ffpp", "cdf": "celebdf"}
_NAME_PATTERNS = {
    "ff": re.compile(r"(?P<clip>\d{3})(?:_(?P<source>\d{3}))?(?!\d)"),
    "cdf": re.compile(r"(?:(?P<person>id\d+_)(?:(?P<source>id\d+)_)?)?(?P<clip>\d{4,5})(?!\d)"),
}
_PATH_PATTERN = re.compile(r"(?:.*?/)??(?P<method>[^/]+)/(?P<directory>ff|cdf|frames|real|fake)/.+")
_TRAINING_DIRECTORIES = {"train", "df40_train"}


def has_dataset(root: Path) -> bool:
    return any(
        (path / domain / "frames").is_dir() for path in list_subdirectories(root) for domain in _DATASETS
    )


def read_inventory(root: Path, options: ScanOptions) -> Inventory:
    inventory = Inventory(root, precropped=DEEPFAKEBENCH)
    domains = list(_DATASETS) if options.subset == "both" else [str(options.subset)]
    real_roots = {dataset: _find_real_root(root, dataset, options) for dataset in _DATASETS.values()}
    skipped = tuple(f"{p.relative_to(root)}/" for p in real_roots.values() if p and p.is_relative_to(root))
    inventory.paths = list(walk_files(root))
    domain_by_id = {}
    for item in _group_items([path for path in inventory.paths if not path.startswith(skipped)]):
        domain, entry, split = _parse_item(item, root)
        if entry is None:
            inventory.unlisted.append(item.id)
        elif domain in domains:
            inventory.files.append(item.to_file(entry, root))
            inventory.listed[entry], domain_by_id[item.id] = split, domain
    if not inventory.files:
        expected = "real,fake" if options.subset == "unknown" else ",".join(domains)
        raise InputError(
            f"Expected DF40's images in {root} under <method>/{{{expected}}}/. Found none, only "
            f"{describe_contents(root)}. Check `root`, `subset` and `dataset`."
        )
    _apply_json_lists(inventory, domain_by_id)
    splits = {(domain_by_id[file.id], inventory.listed[file.entry]) for file in inventory.files}
    for domain, dataset in _DATASETS.items():
        if domain in domain_by_id.values():
            _add_reals(
                inventory, dataset, real_roots[dataset], has_training_fakes=(domain, "train") in splits
            )
    # A training fake follows its target into val, and is in no split if its target is in test.
    real_splits = {entry.target: split for entry, split in inventory.listed.items() if entry.label == REAL}
    for entry, listed_split in inventory.listed.items():
        if listed_split == "train" and (real_split := real_splits.get(entry.target)) in ("val", "test"):
            inventory.listed[entry] = "val" if real_split == "val" else None
    return inventory


@lru_cache(maxsize=1)  # consecutive paths share a directory
def _match_bin(directory: str) -> re.Match[str] | None:
    """Match `<method>/<bin>` and `<method>/<domain>/<bin>`."""
    match = _PATH_PATTERN.fullmatch(directory)
    if match and match["directory"] not in _DATASETS:
        return None
    return re.fullmatch(rf"(?:.*/)?(?P<method>[^/]+)/{'(?P<domain>ff|cdf)/' if match else ''}\d+", directory)


def _group_items(paths: list[str]) -> Iterator[MediaItem]:
    images_by_bin = defaultdict(list)
    for path in filter(is_image, paths):
        images_by_bin[directory if _match_bin(directory := get_parent(path)) else ""].append(path)
    # `group_images` also needs the paths of landmark files.
    yield from group_images([*images_by_bin.pop("", ()), *(path for path in paths if not is_image(path))])
    for directory, images in images_by_bin.items():
        if len(images) > MAX_FRAME_COUNT:
            yield from (MediaItem(image, clip=directory) for image in images)
        else:
            yield MediaItem(directory, sort_by_frame_number(images))


def _parse_item(item: MediaItem, root: Path) -> tuple[str, Entry | None, str]:
    """Return the item's domain, entry and split."""
    has_training_path = bool(_TRAINING_DIRECTORIES & {*f"{root.name}/{item.id}".lower().split("/")})
    if match := _match_bin(item.clip or item.id):
        domain = match.groupdict().get("domain")
        # A bin's number can equal a video's, but identifies no footage.
        entry = Entry(key=item.id, label=FAKE, method=match["method"], target=match[0], group_known=False)
        return domain or "ff", entry, "test" if domain and not has_training_path else "train"
    if not (match := _PATH_PATTERN.fullmatch(item.id)) or match["method"] in _DATASETS:
        return "", None, ""
    directory, key = match["directory"], remove_media_suffix(item.id)
    method = "real" if directory == "real" else match["method"]
    entry = Entry(key=key, label=LABELS.get(directory, FAKE), method=method, target=key, group_known=False)
    if directory in LABELS:
        return "unknown", entry, "test"
    domain = "ff" if directory == "frames" else directory
    is_training = directory == "frames" or has_training_path
    if name := _NAME_PATTERNS[domain].match(get_basename(item.id if item.images else item.clip)):
        target = (name.groupdict().get("person") or "") + name["clip"]
        entry = replace(entry, target=target, source=name["source"] or "", group_known=True)
    return domain, replace(entry, footage_dataset=_DATASETS[domain]), "train" if is_training else "test"


def _apply_json_lists(inventory: Inventory, domain_by_id: dict[str, str]) -> None:
    """If a method's JSON list exists, remove the fakes that it omits from the test split."""
    files_by_list = defaultdict(list)
    for file in inventory.files:
        if file.images and domain_by_id[file.id] in _DATASETS and inventory.listed[file.entry] == "test":
            files_by_list[f"{file.entry.method}_{domain_by_id[file.id]}".lower()].append(file)
    for path in deepfakebench_lists.find_lists(inventory.root, lambda name: name.lower() in files_by_list):
        splits = deepfakebench_lists.read_splits(path)
        test_names = {get_basename(directory) for directory, split in splits.items() if split == "test"}
        for file in files_by_list[path.stem.lower()]:
            if get_basename(file.id) not in test_names:
                inventory.listed[file.entry] = None


def _find_real_root(root: Path, dataset: str, options: ScanOptions) -> Path | None:
    if dataset == "ffpp" and options.ffpp_root:
        return to_absolute(options.ffpp_root)
    parents = (root, root / "real", root.parent, root.parent / "real", get_data_directory())
    return next(filter(Path.is_dir, list_default_roots(load_manifest(dataset), *parents)), None)


def _add_reals(inventory: Inventory, dataset: str, root: Path | None, *, has_training_fakes: bool) -> None:
    manifest = load_manifest(dataset)
    directories = regular.list_video_directories(manifest)
    reals = root and regular.read_crops(manifest, [d for d in directories if d.spec.label == "real"], root)
    if not reals or not reals.files:
        inventory.notes.append(
            f"The reals of {manifest.title} are missing. Put DeepfakeBench's crops in or next to {inventory.root}."
        )
        return
    assert manifest.official
    add_split_lists(reals, manifest, directories, None, required=False)
    inventory.notes += reals.notes
    for file in reals.files:
        split = None if reals.lists_missing else reals.listed.get(file.entry, manifest.official.rest)
        entry = replace(file.entry, footage_dataset=dataset)
        inventory.files.append(replace(file, entry=entry, compression=""))
        # Without training fakes, training reals would form a train split of one class.
        inventory.listed[entry] = split if split == "test" or has_training_fakes else None
