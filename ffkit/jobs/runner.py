"""Executes plans: commits the changed records, runs the workers, and commits their shards."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from ffkit.store import Settings, Store, StoredVideo
from ffkit.store.format import Origin
from ffkit.store.parents import find_stale_ids
from ffkit.store.writer import PendingChange, StoreWriter, open_for_writing
from ffkit.system.files import warn_if_disk_space_is_low

from .dataset_check import check_same_dataset
from .execution import Execution, open_pool
from .plan import Overwrite, Plan, Request, plan_update
from .sources import read_changed_files
from .supervisor import Supervisor
from .worker import Job, Task

logger = logging.getLogger(__name__)


def update_stores(
    job: Job, stores: Mapping[StoreWriter, Origin], request: Request, execution: Execution
) -> None:
    """Plan `request` for each store, set the store's new origin, and run `job` on the planned videos."""
    videos = [video for video in request.videos.values() if execution.is_in_part(video.id)]
    ids = {video.id for video in videos}
    plans = [plan_update(request, s.catalogue, read_changed_files(videos, s.videos), ids) for s in stores]
    tasks = _create_tasks(videos, plans)
    with ExitStack() as stack:
        if tasks:  # if the pool cannot start, nothing has been written yet
            first = next(iter(stores))
            total_bytes = sum(first.settings.estimate_bytes(task.video) * len(task.entries) for task in tasks)
            warn_if_disk_space_is_low(first.directory, total_bytes)
            pool = stack.enter_context(open_pool(job, tasks, [store.target for store in stores], execution))
        for (store, origin), plan in zip(stores.items(), plans, strict=True):
            store.commit(updated=plan.updated, origin=origin, pending=plan.pending)
        if tasks:
            Supervisor(pool, [store.target for store in stores], tasks, execution.timeout_seconds).run()
            for store, plan in zip(stores, plans, strict=True):  # a repeated failure writes no shard
                store.commit(pending=PendingChange(removed=plan.entries))


def update_copies(
    job: Job,
    parent: Store,
    copies: Mapping[Path, Settings],
    videos: Sequence[StoredVideo],
    execution: Execution,
    *,
    prune: bool = False,
) -> list[Store]:
    """Update `copies` with the faces that `job` derives from `videos`, a subset of the videos of `parent`."""
    parent.check_complete()  # a copy of half a store would look finished
    selected, parent_videos = {v.id: v for v in videos}, {v.id: v for v in parent.videos}
    known_videos = {v.id: v for v in parent.videos if v.id not in selected} | selected
    with ExitStack() as stack:
        origins = {}
        for directory, settings in copies.items():
            copy = stack.enter_context(open_for_writing(directory, settings, execution.part_name))
            check_same_dataset(copy, parent_videos)
            link = parent.to_parent(directory)
            others = [other for other in copy.catalogue.origin.parents if other.paths[0] != link.paths[0]]
            parents = (link,) if settings.perturbation else (*others, link)
            origins[copy] = replace(copy.catalogue.origin, scan=parent.origin.scan, parents=parents)
        update_stores(job, origins, Request(known_videos, set(selected), Overwrite.ALWAYS), execution)
        for copy in origins:
            # A selected video that is still stale belongs to another part.
            stale_ids = set(find_stale_ids(copy.catalogue, parent.videos, parent.pending)) - selected.keys()
            orphan_ids = copy.videos.keys() - parent_videos.keys() - set(parent.pending) - stale_ids
            if orphan_ids and not prune:
                logger.warning(f"Kept {len(orphan_ids)} videos absent from {parent.path}. See `prune=True`.")
            remove_videos(copy, stale_ids | orphan_ids if prune else stale_ids, prune=prune)
            if (
                copy.settings.perturbation
                and parent.origin.landmarks
                and copy.videos.keys() <= parent_videos.keys()
            ):
                # The parent may have gained dense landmarks since the copy was created.
                copy.add_column(
                    "mesh", lambda v: parent.shards.read_video_column(parent_videos[v.id], "mesh")
                )
            if not copy.settings.twins:
                copy.fill_frame_hashes(partial(_read_parent_hashes, parent, parent_videos))
    return [Store(directory) for directory in copies]


def _read_parent_hashes(
    parent: Store, parent_videos: Mapping[str, StoredVideo], videos: Sequence[StoredVideo]
) -> Iterator[np.ndarray | None]:
    """The parent may have gained frame hashes since the copy was created."""
    for video in videos:
        source = parent_videos.get(video.id)
        if (
            source
            and source.face_count == video.face_count
            and "frame_hash" in parent.shards.list_columns(source.shard)
        ):
            yield parent.shards.read_video_column(source, "frame_hash")
        else:
            yield None


def remove_videos(store: StoreWriter, ids: set[str], *, prune: bool) -> None:
    if ids:
        logger.info("Removed %d moved or deleted videos from %s.", len(ids), store.directory)
        store.commit(retired=ids)
    if prune:
        store.free_space()


def _create_tasks(videos: Sequence[StoredVideo], plans: Sequence[Plan]) -> list[Task]:
    tasks = [
        Task(video, entries)
        for video in videos
        if (entries := {index: p.entries[video.id] for index, p in enumerate(plans) if video.id in p.entries})
    ]
    # Earlier failures run last, so that they do not trigger the check for failing first videos.
    return sorted(tasks, key=lambda t: any(old and old.status == "failed" for _, old in t.entries.values()))
