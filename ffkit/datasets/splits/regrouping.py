"""Corrects the groups and drawn splits that a scan inferred from names, once the videos' footage is known."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence

from msgspec.structs import replace

from ffkit.core.records import REAL, SPLITS, VideoRecord

from .groups import UnionFind, assign_originals, group_indices
from .schemes import draw_group_splits


def has_inferred_group(video: VideoRecord) -> bool:
    """Whether names determined the video's group, and not a dataset's lists, a table or an export's index."""
    if video.dataset != "folder" or (video.precropped and not video.drawn_among):
        return not video.group_known
    return not video.has_named_group


def get_drawable_splits(video: VideoRecord, scheme: str) -> Sequence[str]:
    """Return the splits that ffkit may draw for this video, from train to test."""
    if video.label is None:
        return ()
    return video.drawn_among if scheme == "official" else SPLITS


def find_split_groups(videos: Sequence[VideoRecord], scheme: str) -> Iterable[list[int]]:
    """Return the indices of each group of videos that `scheme` keeps in one split."""
    if scheme == "paper":
        return ([index] for index in range(len(videos)))
    targets: UnionFind[str] = UnionFind()
    for video in videos:
        if video.group and get_drawable_splits(video, scheme) == SPLITS:
            targets.merge_sets([video.target, video.group])
    return group_indices(range(len(videos)), lambda n: targets.find_root(videos[n].target or videos[n].id))


def regroup_videos[Record: VideoRecord](
    videos: Sequence[Record],
    named_targets: Sequence[str],
    footage_groups: Sequence[int],
    new_indices: Collection[int],
    redraw_seed: int | None = None,
) -> list[Record]:
    """Give the videos at `new_indices` the target and the drawn splits of the videos whose footage they show.

    Args:
        videos: The others keep their targets and splits.
        named_targets: Each video's target according to names.
        footage_groups: The result of `group_footage`.
        redraw_seed: Draw all splits again if a group changes, which restores their shares. Requires a whole dataset.
    """
    groups = _merge_footage_and_names(videos, named_targets, footage_groups)
    regrouped = _assign_targets(videos, groups, new_indices)
    if all(new.target == old.target for new, old in zip(regrouped, videos, strict=True)):
        redraw_seed = None
    for scheme in ("grouped", "official"):
        _assign_splits(regrouped, scheme, new_indices, redraw_seed)
    return assign_originals(regrouped)


def _merge_footage_and_names(
    videos: Sequence[VideoRecord], named_targets: Sequence[str], footage_groups: Sequence[int]
) -> Iterable[list[int]]:
    """A name joins videos unless each of them shares footage with another name: it then matches by chance.

    So names cannot chain footage groups, and they still join what hashes miss, such as a cropped copy.
    """
    indices, sets = range(len(videos)), UnionFind[int]()
    names = _separate_listed_splits(videos, named_targets)
    for members in group_indices(indices, footage_groups.__getitem__):
        sets.merge_sets(members)
    for members in group_indices(indices, lambda n: _get_certain_group(videos[n], names[n]) or n):
        sets.merge_sets(members)
    roots = [sets.find_root(index) for index in indices]
    name_counts = Counter(root for root, _ in set(zip(roots, names, strict=True)))
    for members in group_indices(indices, names.__getitem__):
        shared = sorted((n for n in members if name_counts[roots[n]] > 1), key=lambda n: _rank(videos[n]))
        sets.merge_sets([*shared[:1], *(n for n in members if name_counts[roots[n]] == 1)])
    return group_indices(indices, sets.find_root)


def _separate_listed_splits(videos: Sequence[VideoRecord], named_targets: Sequence[str]) -> list[Hashable]:
    """Reals of one name in two of the user's splits, such as `train/real/1` and `test/real/1`, are numbered apart."""
    splits = [video.splits.get("official") if not video.drawn_among else "train" for video in videos]
    real_splits = defaultdict(set)
    for video, name, split in zip(videos, named_targets, splits, strict=True):
        if video.label == REAL and has_inferred_group(video):
            real_splits[name].add(split)
    return [(n, s) if len(real_splits[n]) > 1 else n for n, s in zip(named_targets, splits, strict=True)]


def _get_certain_group(video: VideoRecord, name: Hashable) -> Hashable:
    """A listed group is never divided, nor are the stills of one directory that are named as one video's frames."""
    if not has_inferred_group(video):
        return video.target
    return (name, video.id.rpartition("/")[0]) if video.is_images else None


def _rank(video: VideoRecord) -> tuple[bool, bool, str]:
    return video.label != REAL, video.label is None, video.target


def _assign_targets[Record: VideoRecord](
    videos: Sequence[Record], groups: Iterable[list[int]], new_indices: Collection[int]
) -> list[Record]:
    result = list(videos)
    real_targets: dict[str, str] = {}
    used_targets = {video.target for index, video in enumerate(videos) if index not in new_indices}
    for members in sorted(groups, key=lambda members: min(_rank(videos[n]) for n in members)):
        if fixed := [videos[n] for n in members if n not in new_indices]:
            # If the footage is already in several splits, new videos join train.
            target = min(fixed, key=lambda v: (v.splits.get("official") != "train", _rank(v))).target
        else:
            first = min((videos[n] for n in members), key=_rank)
            is_used = first.target in used_targets
            target = f"{first.target.partition('/')[0]}/{first.id}" if is_used else first.target
        used_targets.add(target)
        named_reals = {videos[n].target for n in members if videos[n].label == REAL}
        real_targets |= dict.fromkeys(named_reals, target)
        for index in (n for n in members if n in new_indices):
            video = videos[index]
            if video.target != target and video.target not in named_reals:  # its name matched by chance
                video = replace(video, source="", group="", original=None)
            result[index] = replace(video, target=target, group_known=video.group_known or len(members) > 1)
    for index in new_indices:
        names = {key: getattr(result[index], key) for key in ("source", "group")}
        result[index] = replace(
            result[index], **{k: real_targets.get(name, name) for k, name in names.items()}
        )
    return result


def _assign_splits[Record: VideoRecord](
    videos: list[Record], scheme: str, new_indices: Collection[int], redraw_seed: int | None
) -> None:
    """A group takes the split of its other videos, or else a new draw, or else that of its first real."""
    groups = {
        min(videos[n].target for n in members): members for members in find_split_groups(videos, scheme)
    }
    drawable = [get_drawable_splits(v, scheme) if v.splits.get(scheme) else () for v in videos]
    drawn = {}
    if redraw_seed is not None:
        labels = {name: [videos[n].label for n in members if drawable[n]] for name, members in groups.items()}
        drawn = draw_group_splits(labels, redraw_seed, with_test=SPLITS in drawable)
    for name, members in groups.items():
        if not (movable := [n for n in members if n in new_indices and drawable[n]]):
            continue
        fixed_splits = {videos[n].splits.get(scheme) for n in members if n not in new_indices}
        default = drawn.get(name) or min((videos[n] for n in movable), key=_rank).splits[scheme]
        for index in movable:
            split = next((s for s in drawable[index] if s in fixed_splits), default)
            videos[index] = replace(videos[index], splits={**videos[index].splits, scheme: split})
