"""Infer which videos show the same footage where no list states it: from matching names and identical files."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from ffkit.core.image_names import is_image
from ffkit.core.records import FAKE, REAL, VideoRecord
from ffkit.datasets.inventory import Entry, Inventory, VideoFile
from ffkit.datasets.labels import CLASS_DIRECTORIES, SPLIT_NAMES
from ffkit.datasets.manifest import Manifest
from ffkit.datasets.tree import join_truncated, remove_media_suffix
from ffkit.system.files import compute_digest_if_readable, read_file_head

type _Tokens = tuple[str, ...]

_CLASS_WORDS = re.compile(r"(?<![^\W\d_])(real|original|orig|(deep)?fake)(?![^\W\d_])")
_MAX_FILES_PER_NAME = 4  # more reals with one name, such as `video.mp4`, are identified by their directories
_MIN_VIDEO_BYTES = 64


class UnionFind[Item: Hashable]:
    """A union-find structure with path halving."""

    def __init__(self) -> None:
        self._parents: dict[Item, Item] = {}

    def find_root(self, item: Item) -> Item:
        while (parent := self._parents.get(item, item)) != item:
            self._parents[item] = item = self._parents.get(parent, parent)
        return item

    def merge_sets(self, items: Iterable[Item]) -> None:
        first, *others = map(self.find_root, items)
        self._parents.update(dict.fromkeys(others, first))


def infer_groups(inventory: Inventory, manifest: Manifest) -> None:
    """Give related videos one target where the dataset does not, and warn about conflicting identical files."""
    files = inventory.files
    if manifest.main_face or (manifest.layout != "folder" and all(file.entry.group_known for file in files)):
        return
    videos, clips = [], set()
    for file in files:
        entry = file.entry
        # The first image of a clip represents it in name matching. The others follow through their common target.
        is_clip = entry.clip == entry.target
        videos.append(
            VideoRecord(
                id=entry.clip if is_clip else file.id,
                root=file.root,
                dataset=manifest.name,
                label=None if is_clip and entry.clip in clips else entry.label,
                target=entry.target,
                source=entry.source,
                group_known=entry.group_known and not is_clip,
            )
        )
        clips.add(entry.clip)
    duplicates = _find_duplicates(files)
    for index, (file, video) in enumerate(zip(files, assign_groups(videos, duplicates), strict=True)):
        if video is not videos[index]:
            entry = replace(file.entry, target=video.target, source=video.source, group_known=True)
            files[index] = replace(file, entry=entry)
            if file.entry in inventory.listed:
                inventory.listed[entry] = inventory.listed.pop(file.entry)
    checks: dict[str, Callable[[Entry], object]] = {
        "both labels": lambda entry: entry.label,
        "several listed splits": inventory.listed.get,
    }
    for conflict, get_value in checks.items():
        if sets := [
            same for same in duplicates if len({get_value(files[i].entry) for i in same} - {None}) > 1
        ]:
            examples = "; ".join(join_truncated([files[i].id for i in same]) for same in sets[:3])
            inventory.notes.append(
                f"{len(sets):,} sets of identical files have {conflict}: {examples}. Keep one of each."
            )


def assign_groups[Record: VideoRecord](
    videos: Sequence[Record], duplicates: Iterable[Sequence[int]] = ()
) -> list[Record]:
    """Assign one target to each real and the fakes that are named after it, and to each set of `duplicates` (indices).

    A video with a known group keeps its target, and others may join it.
    """
    targets: UnionFind[str] = UnionFind()
    matches, source_indices = ([], {}) if all(v.group_known for v in videos) else _match_names(videos)
    for indices in (*duplicates, *(members + originals for members, originals in matches)):
        targets.merge_sets(videos[index].target for index in indices)
    grouped = list(videos)
    for indices in group_indices(range(len(videos)), lambda index: targets.find_root(videos[index].target)):
        if len(indices) > 1:
            *_, target = min(
                (not videos[i].group_known, videos[i].label != REAL, videos[i].target) for i in indices
            )
            for index in indices:
                grouped[index] = replace(videos[index], target=target, group_known=True)
    for index, source_index in source_indices.items():
        grouped[index] = replace(grouped[index], source=grouped[source_index].target)
    return grouped


def assign_originals[Record: VideoRecord](videos: Sequence[Record]) -> list[Record]:
    """Set each fake's `original`: the only real with its target or, among several, the one it is named after."""
    result = list(videos)
    for indices in group_indices(range(len(videos)), lambda index: videos[index].target):
        group = [videos[index] for index in indices]
        reals = [index for index, video in enumerate(group) if video.label == REAL]
        matches = [(list(range(len(group))), reals)]
        if len(reals) > 1:
            matches, _ = _match_names([replace(video, group_known=False) for video in group])
        for member, real in (
            (i, group[reals[0]]) for members, reals in matches if len(reals) == 1 for i in members
        ):
            if (fake := group[member]).label == FAKE:
                result[indices[member]] = replace(
                    fake, original=real.id if real.root == fake.root else str(real.path)
                )
    return result


def group_indices(indices: Iterable[int], get_key: Callable[[int], Hashable]) -> Iterable[list[int]]:
    groups = defaultdict(list)
    for index in indices:
        groups[get_key(index)].append(index)
    return groups.values()


def _find_duplicates(files: Sequence[VideoFile]) -> list[list[int]]:
    """Return the indices of each set of identical files, opening only those of equal size.

    A video that is stored as images is compared by its first image.
    """
    paths = [f"{file.root}/{file.images[0] if file.images else file.id}" for file in files]
    by_inode, sizes = defaultdict(list), {}
    for index, path in enumerate(paths):
        try:
            status = os.stat(path)  # noqa: PTH116 - constructing a Path costs more than the call
        except OSError:
            continue
        if status.st_size >= _MIN_VIDEO_BYTES:
            by_inode[status.st_dev, status.st_ino].append(index)
            sizes[index] = status.st_size
    links = {indices[0]: indices for indices in by_inode.values()}

    def refine_sets(
        sets: Iterable[list[int]], compute_hash: Callable[[Path], Hashable]
    ) -> Iterator[list[int]]:
        for same in sets:
            yield from (
                group_indices(same, lambda i: compute_hash(Path(paths[i])) or i) if same[1:] else [same]
            )

    identical = refine_sets(
        refine_sets(group_indices(links, sizes.get), read_file_head), compute_digest_if_readable
    )
    with_links = (sorted(index for first in same for index in links[first]) for same in identical)
    return [indices for indices in with_links if len(indices) > 1]


def _match_names(videos: Sequence[VideoRecord]) -> tuple[list[tuple[list[int], list[int]]], dict[int, int]]:
    """Return, as indices: each name's ungrouped videos with the reals they are named after, and each swap's source.

    `7`, `7_fake` and `7_3` match the real `7`. `3` may be a counter, so it is the source only if `3_7` exists too.
    """
    reals: dict[_Tokens, list[int]] = defaultdict(list)
    fakes: dict[_Tokens, list[int]] = defaultdict(list)
    for index, (video, name) in enumerate(zip(videos, _tokenize_names(videos), strict=True)):
        if name and video.label is not None:
            (reals if video.label == REAL else fakes)[name].append(index)
    matches = []
    sources: dict[int, int] = {}
    for name, indices in (*reals.items(), *fakes.items()):
        is_fake = videos[indices[0]].label == FAKE
        original = next((each for each in _generate_original_names(name) if each in reals), None)
        if ungrouped := [index for index in indices if not videos[index].group_known]:
            matches.append(
                (ungrouped + indices[:1], []) if original is None else (ungrouped, reals[original])
            )
        if is_fake and original == name[:1] != name[1:] and name[::-1] in fakes and name[1:] in reals:
            sources |= dict.fromkeys(ungrouped, reals[name[1:]][0])
    return matches, sources


def _tokenize_names(videos: Sequence[VideoRecord]) -> Iterator[_Tokens]:
    """Tokenize each file's name, or its directory's name if many files have the same name."""
    paths = [unicodedata.normalize("NFC", video.id).casefold().split("/") for video in videos]
    names = [_tokenize_name(remove_media_suffix(path[-1])) for path in paths]
    counts = Counter((name, video.label) for name, video in zip(names, videos, strict=True))
    max_fake_count = max(_MAX_FILES_PER_NAME, sum(video.label == FAKE for video in videos) / 2)
    for name, path in zip(names, paths, strict=True):
        if (
            len(name) == 1
            and name[0].isdigit()
            and is_image(path[-1])
            and counts[name, REAL] <= _MAX_FILES_PER_NAME
        ):
            # A still's counter restarts in each split, and in each class if the name has the class: `real_0.jpg`.
            splits = "".join(directory for directory in path[:-1] if directory in SPLIT_NAMES)
            name = () if _CLASS_WORDS.search(path[-1]) else (splits + name[0],)
        elif not name or counts[name, REAL] > _MAX_FILES_PER_NAME or counts[name, FAKE] > max_fake_count:
            directories = (
                d for d in reversed(path[:-1]) if d not in CLASS_DIRECTORIES and d not in SPLIT_NAMES
            )
            name = _tokenize_name(next(directories, ""))
        yield name


def _tokenize_name(name: str) -> _Tokens:
    return tuple(word.lstrip("0") or "0" for word in re.findall(r"[^\W_]+", _CLASS_WORDS.sub(" ", name)))


def _generate_original_names(name: _Tokens) -> Iterator[_Tokens]:
    """Yield the names that `name` may derive from, most likely first: `id0_id1_0000` is a fake of `id0_0000`."""
    for length in range(len(name), 0, -1):
        yield name[:length]
        if 1 < length < len(name):
            yield name[:1] + name[2 : length + 1]
    yield from (name[start:] for start in range(1, len(name)))
