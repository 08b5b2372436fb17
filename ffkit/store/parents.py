"""Keeps a copy (a perturbed, recropped or pair store) consistent with the stores that it was derived from."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from ffkit.core.errors import InputError

from .catalogue import Catalogue, is_store, list_shard_names, read_saved_catalogue, replay_shards
from .format import Parent, StoredVideo
from .migrations import infer_parents


def find_stale_ids(copy: Catalogue, parent: Collection[StoredVideo], pending: Collection[str]) -> list[str]:
    """Return the ids in `copy` that the parent has since extracted again, renamed or removed."""
    current, digests = {video.id: video for video in parent}, {v.digest for v in parent if v.face_count}

    def is_stale(video: StoredVideo) -> bool:
        if video.id in current:
            return current[video.id].content_key != video.content_key
        # A perturbed copy matches its parent row by row. A recropped store may have several parents.
        return copy.settings.perturbation is not None or video.digest in digests

    return [video.id for video in copy.videos.values() if video.id not in pending and is_stale(video)]


def inherit_listings(directory: Path, copy: Catalogue, visited: frozenset[Path] = frozenset()) -> None:
    """Update the labels, groups and splits in `copy` from those of its parents that can be found."""
    visited |= {directory.resolve()}
    for path, parent in _find_parents(directory, copy):
        if path in visited:
            continue
        inherit_listings(path, parent, visited)
        if stale_ids := find_stale_ids(copy, parent.videos.values(), parent.pending):
            raise InputError(
                f"{directory} is stale: {len(stale_ids):,} of its videos, such as {stale_ids[0]}, were changed, "
                f"moved or removed in {path}. Rerun the command that created {directory}."
            )
        for video_id in copy.videos.keys() & parent.videos.keys():
            copy.videos[video_id] = copy.videos[video_id].replace_listing(
                parent.videos[video_id], "altered", "footage_check"
            )


def _find_parents(directory: Path, copy: Catalogue) -> Iterator[tuple[Path, Catalogue]]:
    for parent in copy.origin.parents or infer_parents(copy.settings):
        for path in filter(is_store, _list_candidate_paths(parent, directory.resolve())):
            candidate = replay_shards(path, read_saved_catalogue(path), list_shard_names(path))
            if _can_be_parent(candidate, copy, parent.identity):
                yield path, candidate
                break


def _list_candidate_paths(parent: Parent, copy_directory: Path) -> Iterator[Path]:
    yield from ((copy_directory / path).resolve() for path in parent.paths)
    for sibling in sorted(copy_directory.parent.glob("*/")) if parent.identity else ():  # after a rename
        head = os.access(sibling, os.R_OK | os.X_OK) and read_saved_catalogue(sibling, with_videos=False)
        if head and head.origin.identity == parent.identity:
            yield sibling


def _can_be_parent(candidate: Catalogue, copy: Catalogue, identity: str) -> bool:
    """Accept the recorded store, or a replacement that has some of the same videos."""
    if candidate.settings.perturbation:
        return False
    digests = {video.digest for video in copy.videos.values()} - {""}
    is_recorded_store = bool(identity) and candidate.origin.identity == identity
    return is_recorded_store or any(video.digest in digests for video in candidate.videos.values())
