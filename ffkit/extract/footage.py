"""The last step of an extraction: hashes the frames that earlier releases stored, and groups new videos by footage."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from msgspec.structs import replace
from tqdm import tqdm

from ffkit.core.errors import UnreadableVideoError
from ffkit.datasets.splits.regrouping import has_inferred_group, regroup_videos
from ffkit.jobs.sources import needs_altered_check
from ffkit.media import Frame, retry_on_reread
from ffkit.statistics.footage import HASH_BYTES, Footage, group_footage
from ffkit.store import StoredVideo
from ffkit.store.shards import Shards
from ffkit.store.writer import StoreWriter
from ffkit.system.files import compute_digest_if_readable
from ffkit.system.prefetch import map_with_prefetch

from .frame_hashes import compute_frame_hash
from .jobs import open_distorted_media

logger = logging.getLogger(__name__)


def add_missing_hashes(store: StoreWriter, thread_count: int) -> None:
    """Hash the stored faces that have no hash, if their videos are unchanged on disk. No pixels are rewritten."""
    shards = store.catalogue.open_shards(store.directory)
    compute_hashes = partial(_compute_stored_hashes, shards=shards, is_face_crop=store.settings.precropped)

    def compute_all_hashes(videos: Sequence[StoredVideo]) -> Iterable[np.ndarray | None]:
        hashes = map_with_prefetch(compute_hashes, videos, threads=thread_count, prefetch_count=thread_count)
        return tqdm(hashes, "Hashing frames", len(videos), leave=False, unit="video", disable=None)

    store.fill_frame_hashes(compute_all_hashes)


def _compute_stored_hashes(video: StoredVideo, shards: Shards, is_face_crop: bool) -> np.ndarray | None:
    if is_face_crop:
        return np.array(
            [compute_frame_hash(Frame(0, i), is_face_crop=True) for i in shards.read(video).images]
        )
    if compute_digest_if_readable(*video.files) != video.digest:
        return None
    indices = shards.read_rows(video)["frame"].tolist()
    with suppress(UnreadableVideoError), open_distorted_media(video) as media:
        hashes = retry_on_reread(
            lambda: {frame.index: compute_frame_hash(frame) for frame in media.get_frames_at(set(indices))}
        )()
        return np.array([hashes.get(index, np.zeros(HASH_BYTES, np.uint8)) for index in indices])
    return None


def group_new_videos(
    store: StoreWriter, named_targets: Mapping[str, str], split_seed: int | None = None
) -> list[StoredVideo]:
    """Make the groups and splits of the videos with a pending `footage_check` final, in one commit.

    The result depends only on the records and the hashes, and so not on the order of extraction.

    Args:
        named_targets: The targets of the whole scan, by id.
        split_seed: The scan's seed, if it is known.

    Returns:
        The changed records.
    """
    videos = store.catalogue.list_videos()
    if not any(video.is_ungrouped for video in videos):
        return []
    pending = {index for index, video in enumerate(videos) if video.footage_check == "pending"}
    new_indices = {index for index in pending if has_inferred_group(videos[index])}
    footage = Footage.from_videos(map(store.catalogue.open_shards(store.directory).read_frame_hashes, videos))
    is_whole_dataset = len(new_indices) == len(videos) == len(named_targets) and videos[0].dataset == "folder"
    regrouped = regroup_videos(
        videos,
        [v.target if n in pending else named_targets.get(v.id, v.target) for n, v in enumerate(videos)],
        group_footage(footage).tolist(),
        new_indices,
        split_seed if is_whole_dataset else None,
    )
    updated = []
    for index, (old, new) in enumerate(zip(videos, regrouped, strict=True)):
        if index in pending and old.status != "failed":
            new = replace(new, footage_check="done", former_target="")
        elif not old.footage_check:
            continue
        if new != old:
            updated.append(replace(new, is_altered_outdated=needs_altered_check(old, new)))
    store.commit(updated=updated)
    if count := sum(new.target != old.target for new, old in zip(regrouped, videos, strict=True)):
        logger.info(
            f"Grouped {count:,} videos with those whose footage they show, which their names do not tell."
        )
    return updated
