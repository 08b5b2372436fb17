"""The three split schemes. Each maps an entry's key to its split, and omits the videos that it excludes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from ffkit.core.records import FAKE, SPLITS
from ffkit.datasets.inventory import Entry, Inventory
from ffkit.datasets.manifest import Manifest

from .groups import UnionFind
from .sampling import HashSampler

_SHARES = {"grouped": {"test": 0.2, "val": 0.1}, "validation": {"val": 0.1}, "paper": {"test": 0.3}}
_PAPER_VIDEO_LIMITS = {"train": 700, "test": 300}

type Splits = dict[str, str]


class SplitAssignment(NamedTuple):
    splits: dict[str, Splits]
    """By scheme. A scheme is absent if the lists that it requires are missing."""
    groups: dict[str, str]
    """By target, the group in which `grouped` keeps it with other targets."""
    drawn_splits: tuple[str, ...]
    """The official splits that were drawn at random rather than published."""


def assign_splits(manifest: Manifest, inventory: Inventory, seed: int) -> SplitAssignment:
    entries = {file.entry for file in inventory.files if file.entry.is_identified} | inventory.listed.keys()
    entries = groupable = {entry for entry in entries if entry.label is not None}
    rest, exact = manifest.official.rest if manifest.official else None, manifest.complete
    is_fully_listed = manifest.official is not None and rest is None
    if lacks_full_list := is_fully_listed and inventory.lists_missing:
        # Only a fake's name then identifies a real video's group. A guess could leak.
        footage = {name for entry in entries if entry.label == FAKE for name in (entry.target, entry.source)}
        groupable = {entry for entry in entries if entry.target in footage}
    groups = _group_targets(groupable, manifest.group_by)
    schemes = {"grouped": _split_by_group(groupable, groups, HashSampler(seed, "grouped"), exact)}
    drawn_splits: tuple[str, ...] = ()
    if not inventory.lists_missing:
        if published := {
            entry.key: split for entry in entries if (split := inventory.listed.get(entry, rest))
        }:
            schemes["official"] = _add_validation_split(published, entries, seed, exact)
            drawn_splits = () if "val" in published.values() else ("train", "val")
        else:
            schemes["official"], drawn_splits = schemes["grouped"], SPLITS
    if not lacks_full_list:
        population = inventory.listed.keys() if is_fully_listed else entries
        splits = _draw_paper_splits(population, seed, is_fully_listed or exact)
        schemes["paper"] = _add_validation_split(splits, population, seed, exact)
    return SplitAssignment(schemes, groups, drawn_splits)


def _add_validation_split(splits: Splits, entries: Collection[Entry], seed: int, exact: bool) -> Splits:
    """If there is no val split, move a tenth of the training targets to it."""
    if "val" in splits.values():
        return splits
    training = [entry for entry in entries if splits.get(entry.key) == "train"]
    return splits | _split_by_group(training, {}, HashSampler(seed, "validation"), exact)


def _group_targets(entries: Collection[Entry], group_by: str) -> dict[str, str]:
    """Name the connected components of the graph in which each fake links its target to its source."""
    edges = [(entry.target, entry.source) for entry in entries if entry.source and group_by != "target"]
    components: UnionFind[str] = UnionFind()
    for edge in edges:
        components.merge_sets(edge)
    # A component takes its last name in sort order. For numbered targets that is the actor's name (letters sort
    # after digits), so it does not depend on which targets were downloaded.
    names = sorted({name for edge in edges for name in edge})
    last_names = {components.find_root(name): name for name in names}
    groups = {name: last_names[components.find_root(name)] for name in names}
    sizes = Counter(groups.get(entry.target, entry.target) for entry in entries)
    # If sources connect most of the dataset, only grouping by target leaves enough groups to split.
    return {} if group_by == "auto" and max(sizes.values(), default=0) > len(entries) / 2 else groups


def _split_by_group(
    entries: Collection[Entry], groups: dict[str, str], sampler: HashSampler, exact: bool
) -> Splits:
    labels_by_group: dict[str, frozenset[Hashable]] = defaultdict(frozenset)
    for entry in entries:
        labels_by_group[groups.get(entry.target, entry.target)] |= {entry.label}
    splits = sampler.draw_splits(labels_by_group, _SHARES[sampler.salt], exact)
    return {entry.key: splits[groups.get(entry.target, entry.target)] for entry in entries}


def draw_group_splits(labels: Mapping[str, Sequence[int | None]], seed: int, *, with_test: bool) -> Splits:
    """Draw a split for each group, given its videos' `labels`. A group with most of the videos goes to train."""
    sampler, video_count = (
        HashSampler(seed, "grouped" if with_test else "validation"),
        sum(map(len, labels.values())),
    )
    strata = {name: frozenset(each) for name, each in labels.items() if 0 < 2 * len(each) <= video_count}
    return dict.fromkeys(labels, "train") | sampler.draw_splits(strata, _SHARES[sampler.salt], exact=True)


def _draw_paper_splits(entries: Collection[Entry], seed: int, exact: bool) -> Splits:
    """Split the reals and each method 7:3 by video, and keep at most 700 and 300, as the SFDT paper does."""
    splits: Splits = {}
    labels_by_method: dict[str, dict[str, int | None]] = defaultdict(dict)
    for entry in entries:
        if entry.in_paper:
            labels_by_method[entry.method][entry.clip or entry.key] = entry.label
    for labels in labels_by_method.values():
        drawn = HashSampler(seed, "paper").draw_splits(labels, _SHARES["paper"], exact)
        shuffled = sorted(labels, key=HashSampler(seed, "paper sample").hash_name)
        for split, limit in _PAPER_VIDEO_LIMITS.items():
            splits |= dict.fromkeys([key for key in shuffled if drawn[key] == split][:limit], split)
    return {entry.key: splits[video] for entry in entries if (video := entry.clip or entry.key) in splits}
