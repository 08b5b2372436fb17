"""Custom datasets: videos or images that are labelled by `real/` and `fake/` directories, or by a CSV file."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from ffkit.core.errors import InputError
from ffkit.core.image_names import IMAGE_SUFFIXES, is_image, sort_by_frame_number
from ffkit.core.records import CLASS_NAMES, DEEPFAKEBENCH, FAKE, GROUP_PREFIX, REAL
from ffkit.datasets import tree
from ffkit.datasets.image_groups import (
    MAX_FRAME_COUNT,
    collect_media,
    group_images,
    has_videos,
    is_deepfakebench,
)
from ffkit.datasets.image_similarity import separate_unrelated_images
from ffkit.datasets.inventory import Entry, Inventory, MediaItem, to_lookup_key
from ffkit.datasets.labels import (
    CLASS_DIRECTORIES,
    SPLIT_NAMES,
    check_numeric_labels,
    is_generic_name,
    parse_directory_words,
)
from ffkit.datasets.roots import unwrap_root
from ffkit.datasets.table_groups import resolve_groups
from ffkit.datasets.textfiles import normalize_path
from ffkit.datasets.video_table import Row, read_video_table

_TABLE = "videos.csv"
_EXPORTED_TABLE = "faces.csv"
_MAX_METHOD_COUNT = 64  # more directories name people or prompts


def read_inventory(root: Path, image_mode: str) -> Inventory:
    """`root` is the dataset's directory, or a CSV file in it. `image_mode` is one of `IMAGE_MODES`."""
    table = root if root.is_file() else _find_table(root := unwrap_root(root, _has_labels))
    inventory = Inventory(table.parent if table else root)
    paths = inventory.paths = list(tree.walk_files(inventory.root))
    if not any(map(tree.is_media, paths)):
        raise InputError(
            f"Expected videos or images ({', '.join(sorted(tree.VIDEO_SUFFIXES | IMAGE_SUFFIXES))}) in or below "
            f"{inventory.root}. Found none, only {tree.describe_contents(inventory.root)}. Check `root`."
        )
    if table:
        _label_by_table(inventory, paths, table, image_mode)
    else:
        _label_by_directories(inventory, _collect_items(paths, inventory.root, image_mode))
        if image_mode == "auto" and has_videos(paths) and (image_count := sum(map(is_image, paths))):
            inventory.notes.append(
                f"Ignored {image_count:,} images, because the root contains videos. To use both, set `images`."
            )
    if not inventory.files:
        raise InputError(f"Expected videos or images in {inventory.root}, found only masks. Check `root`.")
    if any(file.landmarks for file in inventory.files) and is_deepfakebench(inventory.files):
        inventory.precropped = DEEPFAKEBENCH
    return inventory


def _collect_items(paths: list[str], root: Path, image_mode: str) -> list[MediaItem]:
    items = collect_media(paths, image_mode)
    return separate_unrelated_images(items, root) if image_mode == "auto" else items


def _find_table(directory: Path) -> Path | None:
    exported = directory / _EXPORTED_TABLE if (directory / ".ffkit-export").exists() else None
    return next((Path(e) for e in tree.list_children(directory) if e.name.lower() == _TABLE), exported)


def _has_labels(directory: Path) -> bool:
    names = {child.name.lower() for child in tree.list_subdirectories(directory)}
    return bool(names & {*CLASS_DIRECTORIES, *SPLIT_NAMES} or _find_table(directory))


def _to_key(path: str) -> str:
    """Normalise a path and the letter case of its suffix, so that a file matches its row in a table."""
    stem, dot, suffix = (path := normalize_path(path)).rpartition(".")
    return stem + dot + suffix.lower() if tree.is_media(path) else path


def _create_entry(item: MediaItem, label: int | None, method: str, group: str = "") -> Entry:
    key, target = _to_key(item.id), GROUP_PREFIX + group if group else item.clip
    return Entry(
        key=key, label=label, method=method, target=target or key, group_known=bool(target), clip=item.clip
    )


def _label_by_directories(inventory: Inventory, items: list[MediaItem]) -> None:
    # Parse one path per directory: there may be a million files.
    examples = {tree.get_parent(item.id): item.id for item in items}
    labels = _parse_tree(examples, CLASS_DIRECTORIES)
    # `deepfake/` may name a whole project, so it is a class only if there is a real/ and no fake/.
    if REAL in labels.values() and FAKE not in labels.values():
        for directory, label in labels.items():
            if label is None and {"deepfake", "deepfakes"} & {*directory.lower().split("/")}:
                labels[directory] = FAKE
    splits = _parse_tree({d: path for d, path in examples.items() if labels[d] is not None}, SPLIT_NAMES)
    stills = {item.id for item in items if not item.images and not item.clip and is_image(item.id)}
    methods = _infer_methods(d for d in set(map(tree.get_parent, stills)) if labels[d] == FAKE)
    for item in items:
        label = labels[directory := tree.get_parent(item.id)]
        method = (item.id in stills and methods.get(directory)) or (
            "" if label is None else CLASS_NAMES[label]
        )
        entry = _create_entry(item, label, method)
        inventory.files.append(item.to_file(entry, inventory.root))
        if split := splits.get(directory):
            inventory.listed[entry] = split
    if unlabelled := [file.id for file in inventory.files if file.entry.label is None]:
        inventory.notes.append(
            f"Unlabelled, and so in no split: {len(unlabelled):,} of {len(items):,} videos, such as "
            f"{unlabelled[0]}. To label them, move them to real/ or fake/, or list them in a {_TABLE}."
        )
    labelled = (file for file in inventory.files if file.entry.label is not None)
    if inventory.listed and (outside := [file.id for file in labelled if file.entry not in inventory.listed]):
        inventory.notes.append(
            f"Outside train/, val/ and test/, and so in no official split: {len(outside):,} of {len(items):,} "
            f"videos, such as {outside[0]}. Move them into one, or use the grouped scheme."
        )


def _parse_tree[T](examples: dict[str, str], values: dict[str, T]) -> dict[str, T | None]:
    """Map each directory to its class or split, given one example path per directory.

    A compound name such as `fake_faces` may describe a whole dataset. It counts only if the tree has several values,
    and no other value occurs below it.
    """
    exact = {directory: _parse_directories(path, values) for directory, path in examples.items()}
    chains: dict[str, list[tuple[str, T]]] = {}
    values_below: dict[str, set[T | None]] = defaultdict(set)
    for directory, value in exact.items():
        chain, below = chains.setdefault(directory, []), {value} - {None}
        while directory:
            if len(words := parse_directory_words(tree.get_basename(directory)) & values.keys()) == 1:
                chain.append((directory, values[words.pop()]))
                below.add(chain[-1][1])
                values_below[directory] |= below
            directory = tree.get_parent(directory)
    parsed = {
        directory: next((v for d, v in chains[directory] if values_below[d] == {v}), None)
        if value is None
        else value
        for directory, value in exact.items()
    }
    return parsed if len(set(parsed.values()) - {None}) > 1 else exact


def _infer_methods(directories: Iterable[str]) -> dict[str, str]:
    """Name the method of each directory of fake stills after the first specific name below the class directory."""
    methods = {}
    for directory in directories:
        names = directory.split("/")
        start = next(
            i
            for i, name in enumerate(names)
            if name.lower() == "1_fake" or "fake" in parse_directory_words(name)
        )
        specific = (name for name in names[start + 1 :] if not name.isdigit() and not is_generic_name(name))
        methods[directory] = next(specific, "")
    return methods if len(set(methods.values())) <= _MAX_METHOD_COUNT else {}


def _parse_directories[T](path: str, values: dict[str, T]) -> T | None:
    """Return the value that a directory in `path` maps to. Conflicting directories are an error."""
    matches = {values[name]: f"{name}/" for name in path.lower().split("/")[:-1] if name in values}
    if len(matches) > 1:
        raise InputError(
            f"{path} is under both {' and '.join(matches.values())}. Move it, or write a {_TABLE}."
        )
    return next(iter(matches), None)


def _label_by_table(inventory: Inventory, paths: list[str], table: Path, image_mode: str) -> None:
    media_paths = list(filter(tree.is_media, paths))
    images_by_directory = defaultdict(list)
    for path in filter(is_image, media_paths):
        images_by_directory[tree.get_parent(path)].append(path)
    keys = {path: _to_key(path) for path in (*media_paths, *images_by_directory)}
    rows = _read_rows_by_key(table, set(keys.values()), inventory.notes)
    rows_on_disk = {path: rows[key] for path, key in keys.items() if key in rows}
    if not rows_on_disk:
        raise InputError(
            f"Expected the videos that {table} lists, such as {next(iter(rows))}, found only others, such as "
            f"{media_paths[0]}. Write each path relative to {inventory.root}, with its suffix."
        )
    for row in (rows[key] for key in rows.keys() - keys.values()):
        inventory.listed[_create_entry(MediaItem(row.path), row.label, row.method, row.group)] = row.split
    has_directory_rows = not rows_on_disk.keys().isdisjoint(images_by_directory)
    image_items = {item.id: item for item in group_images(paths)} if has_directory_rows else {}
    for item, row in _group_rows(rows_on_disk, inventory.root, image_mode):
        if item.id in images_by_directory and not item.images:
            item = image_items.get(item.id, item)._replace(
                images=sort_by_frame_number(images_by_directory[item.id])
            )
        inventory.listed[entry := _create_entry(item, row.label, row.method, row.group)] = row.split
        inventory.files.append(item.to_file(entry, inventory.root, table=table.name))
    video_ids = (_get_video_id(row) for row in rows.values() if row.video)
    inventory.tables[table.name] = set(map(to_lookup_key, (*rows, *video_ids)))
    used_paths = {path for file in inventory.files for path in file.images or [file.id]}
    is_sample = tree.is_video if has_videos(used_paths) else lambda path: "masks" not in path.split("/")
    inventory.unlisted = [path for path in media_paths if path not in used_paths and is_sample(path)]


def _read_rows_by_key(table: Path, keys_on_disk: set[str], notes: list[str]) -> dict[str, Row]:
    rows, table_notes = read_video_table(table)
    notes += table_notes
    rows = resolve_groups(rows, notes)
    check_numeric_labels((row.location, row.path, row.label) for row in rows if row.is_label_numeric)
    # A table from Windows or macOS may spell paths in a different letter case.
    spellings = {key.casefold(): key for key in sorted(keys_on_disk)}
    rows_by_key: dict[str, Row] = {}
    for row in rows:
        if _to_key(row.path) not in keys_on_disk:
            row = replace(row, path=spellings.get(row.path.casefold(), row.path))
        _check_consistent(rows_by_key.setdefault(_to_key(row.path), row), row, row.path)
    return rows_by_key


def _group_rows(rows: dict[str, Row], root: Path, image_mode: str) -> Iterator[tuple[MediaItem, Row]]:
    """Images with the same `video` become its frames. Other images stay stills, and share a clip by name."""
    images_by_video, stills = defaultdict(list), []
    for path, row in rows.items():
        if is_image(path) and row.video:
            images_by_video[_get_video_id(row)].append(path)
        elif is_image(path) and not row.group:
            stills.append(path)
        else:
            yield MediaItem(path), row
    for video_id, images in images_by_video.items():
        for image in images:
            _check_consistent(rows[images[0]], rows[image], f"the video {rows[image].video}")
        if len(images) > MAX_FRAME_COUNT:
            yield from ((MediaItem(image, clip=video_id), rows[image]) for image in images)
        else:
            yield MediaItem(video_id, sort_by_frame_number(images)), rows[images[0]]
    items = (item for item in _collect_items(stills, root, image_mode) if item.images or item.clip)
    clips = {image: item.clip or item.id for item in items for image in item.images or [item.id]}
    # Images with different labels or splits are not one video, whatever their names.
    counts = Counter(clip for clip, *_ in {(c, rows[p].label, rows[p].split) for p, c in clips.items()})
    for path in stills:
        yield MediaItem(path, clip=clips[path] if counts[clips.get(path, "")] == 1 else ""), rows[path]


def _get_video_id(row: Row) -> str:
    """Prefix the method, because a real video and its fakes may have the same name."""
    name = normalize_path(row.video)
    return name if row.method.lower() in name.lower().split("/")[:-1] else f"{row.method}/{name}"


def _check_consistent(first: Row, row: Row, subject: str) -> None:
    if (
        replace(row, location=first.location, path=first.path, is_label_numeric=first.is_label_numeric)
        != first
    ):
        raise InputError(f"{row.location}: {subject} is described differently at {first.location}. Keep one.")
