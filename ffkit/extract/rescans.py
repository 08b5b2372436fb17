"""Reconciles a new scan with a store's records. Only `inspect_files` reads files; the rest is pure.

The store keeps what the scan does not know. A possible training video becomes a test video only if the dataset's
lists require it.
"""

import dataclasses
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ffkit.core.records import FAKE, SCHEMES, VideoRecord
from ffkit.datasets import Scan
from ffkit.datasets.splits.groups import assign_groups, assign_originals
from ffkit.datasets.splits.regrouping import find_split_groups, get_drawable_splits
from ffkit.jobs.sources import is_under_root, stat_video
from ffkit.store import StoredVideo
from ffkit.system.files import compute_digest_if_readable

logger = logging.getLogger(__name__)

type StoredVideos = Mapping[str, StoredVideo]
_GROUP_FIELDS = ("target", "source", "group", "group_known", "original")


class FileFacts(NamedTuple):
    new_roots: dict[str, str]
    """For each stored video that the scan lacks and that has moved with the dataset, its new root."""
    new_digests: dict[str, str]
    """The digest of each new video that has the size of a stored one, and so may be its duplicate."""


def inspect_files(scanned: Mapping[str, VideoRecord], stored: StoredVideos) -> FileFacts:
    roots, new_roots = sorted({video.root for video in scanned.values()}), {}
    for video in (v for v in stored.values() if v.id not in scanned and v.root not in roots):
        new_roots[video.id] = next((root for root in roots if is_under_root(video, root)), video.root)
    new_videos = [video for video in scanned.values() if stored and video.id not in stored]
    hex_sizes = {v.digest.partition("-")[0] for v in stored.values() if new_videos and v.frame_count}
    candidates = (v for v in new_videos if f"{stat_video(replace(v, mask=None)).file_bytes:x}" in hex_sizes)
    return FileFacts(new_roots, {video.id: compute_digest_if_readable(*video.files) for video in candidates})


def reconcile_records(
    scanned: Mapping[str, VideoRecord], stored: StoredVideos, files: FileFacts
) -> list[VideoRecord]:
    """Return the records to store for the scanned videos, followed by the stored videos that the scan lacks."""
    if not stored:
        return list(scanned.values())
    videos = [_merge_records(v, stored.get(v.id)) for v in apply_stored_namespace(scanned.values(), stored)]
    unscanned = (video for video in stored.values() if video.id not in scanned)
    videos += [replace(video, root=files.new_roots.get(video.id, video.root)) for video in unscanned]
    duplicates = _find_duplicates(videos, stored, files.new_digests)
    if len(videos) > len(scanned) and not all(video.main_face for video in scanned.values()):
        # The scan could not group the new videos with those whose files are deleted.
        videos = assign_originals(assign_groups(videos, duplicates))
    # A renamed file, such as one moved to the other class, inherits the splits of its old id.
    ids = [(videos[new].id, videos[old].id) for new, old in duplicates]
    history = {**stored, **{new_id: stored[old_id] for new_id, old_id in ids if old_id not in scanned}}
    history = {video_id: video for video_id, video in history.items() if not video.is_ungrouped}
    if any(v.label != stored[v.id].label for v in videos if v.id in stored and stored[v.id].footage_check):
        videos = assign_originals(videos)
    for scheme in SCHEMES:
        videos = _keep_stored_splits(videos, history, scheme)
    return videos


def reconcile_scan(scan: Scan, stored: Sequence[StoredVideo]) -> Scan:
    """Return `scan` with the splits and groups that its videos have, or would get, in a store with `stored`."""
    inputs = {video.id: video for video in scan.all_videos}, {video.id: video for video in stored}
    records = reconcile_records(*inputs, inspect_files(*inputs))[: len(scan.all_videos)]
    selected_ids = {video.id for video in scan.videos}
    return dataclasses.replace(scan, all_videos=records, videos=[v for v in records if v.id in selected_ids])


def plan_removals(
    stored: StoredVideos,
    scanned_ids: Collection[str],
    scan: Scan | None,
    existing_ids: set[str],
    *,
    prune: bool,
) -> tuple[set[str], list[StoredVideo]]:
    """For the stored videos that were not scanned, return the ids to remove and the records with fewer tables.

    The faces of a deleted video cannot be extracted again. So without `prune`, a video is removed only if its file
    is in `existing_ids` and all its tables now omit it, if it has no faces, or if it was renamed.
    """
    current = [stored[video_id] for video_id in scanned_ids if video_id in stored]
    roots, digests = {video.root for video in current}, {v.digest for v in current if v.face_count}
    images = {name for video in current if video.is_images for name in video.file_names}
    removed_ids, updated, kept_count = set(), [], 0
    for video in (video for video in stored.values() if video.id not in scanned_ids):
        is_missing = video.root not in roots or video.id not in existing_ids
        tables = tuple(
            table for table in video.listed_in if not (scan and scan.is_omitted_from_table(table, video.id))
        )
        if (
            (prune and (is_missing or scan is not None))
            or (video.listed_in and not tables and not is_missing)
            or images.issuperset(video.file_names)  # its images now belong to other videos
            or (is_missing and (video.digest in digests or not video.face_count))
        ):
            removed_ids.add(video.id)
            continue
        kept_count += is_missing or scan is not None
        if tables and tables != video.listed_in:
            updated.append(replace(video, listed_in=tables))
    if kept_count:
        logger.info("Kept %d videos that are deleted or unlisted. `prune=True` removes them.", kept_count)
    return removed_ids, updated


def apply_stored_namespace(videos: Iterable[VideoRecord], stored: StoredVideos) -> Iterable[VideoRecord]:
    """A `folder` dataset's namespace is derived from its content at first, and must not change with that content."""
    prefixes = Counter(v.target.partition("/")[0] for v in stored.values() if v.dataset == "folder")
    for video in videos:
        if prefixes and video.dataset == "folder" and video.target.partition("/")[0] not in prefixes:
            ((prefix, _),) = prefixes.most_common(1)
            names = {key: getattr(video, key).partition("/")[2] for key in ("target", "source", "group")}
            video = replace(video, **{key: f"{prefix}/{name}" for key, name in names.items() if name})
        yield video


def _merge_records(video: VideoRecord, stored: StoredVideo | None) -> VideoRecord:
    """Keep the stored label, group and tables where the scan has none."""
    if stored is None:
        return video
    kept: tuple[str, ...] = ()
    is_group_lost = stored.has_named_group > video.has_named_group or not video.group_known
    if video.label is None and stored.label is not None:
        kept = ("label", "method", "splits", "drawn_among", *_GROUP_FIELDS)
    elif stored.footage_check == "done" and not video.has_named_group:
        kept = _GROUP_FIELDS if video.label == FAKE else _GROUP_FIELDS[:-1]
    elif stored.group_known and stored.target and is_group_lost:
        kept = _GROUP_FIELDS
    if not kept and stored.listed_in == video.listed_in:
        return video
    tables = tuple(sorted({*stored.listed_in, *video.listed_in}))
    return replace(video, listed_in=tables, **{field: getattr(stored, field) for field in kept})


def _find_duplicates(
    videos: Sequence[VideoRecord], stored: StoredVideos, digests: Mapping[str, str]
) -> list[tuple[int, int]]:
    """Return (index of a new video, index of a stored video with the same bytes) pairs."""
    if not digests:
        return []
    indices = {old.digest: n for n, v in enumerate(videos) if (old := stored.get(v.id)) and old.frame_count}
    return [(n, indices[digests[v.id]]) for n, v in enumerate(videos) if digests.get(v.id) in indices]


def _keep_stored_splits(videos: list[VideoRecord], history: StoredVideos, scheme: str) -> list[VideoRecord]:
    """A stored video keeps its drawn split, and a new video gets the split of its group."""
    stored_splits = {name: video.splits[scheme] for name, video in history.items() if scheme in video.splits}

    def is_regrouped(video: VideoRecord) -> bool:
        return video.id in history and video.target != history[video.id].target

    unchanged = (
        stored_splits.get(v.id, "") == v.splits.get(scheme, "") and not is_regrouped(v) for v in videos
    )
    if not stored_splits or (len(videos) == len(stored_splits) and all(unchanged)):
        return videos
    kept, moved_count, leaked_count = list(videos), 0, 0
    for indices in find_split_groups(videos, scheme):
        members = [videos[index] for index in indices]
        # A group that spans two splits is merged, preferably into train, only if the user's table has regrouped it.
        is_changed = any(video.has_named_group and is_regrouped(video) for video in members)
        group_splits = {stored_splits.get(video.id) for video in members}
        for index, video in zip(indices, members, strict=True):
            stored_split, drawable = stored_splits.get(video.id), get_drawable_splits(video, scheme)
            candidates = [split for split in drawable if split in group_splits]
            if stored_split in drawable and not is_changed:
                split = stored_split
                leaked_count += len(candidates) > 1 and stored_split == "test"
            elif candidates:
                split = candidates[0]
                moved_count += stored_split in drawable and stored_split != split
            else:  # use the lists, unless they or a user's split directories are missing
                lacks_lists = scheme not in video.splits or video.dataset == "folder"
                split = video.splits.get(scheme) or (stored_split if lacks_lists else None)
            if video.splits.get(scheme, "") != split:
                kept[index] = replace(video, splits={**video.splits, scheme: split})
    if moved_count:
        logger.warning(f"{moved_count} stored videos change {scheme} split to join the rest of their group.")
    if leaked_count:
        logger.warning(
            f"{leaked_count:,} of the store's {scheme} test videos share footage with another split, according to "
            "their names or bytes. Stored videos keep their splits, so extract into a new store to remove the leak."
        )
    return kept
