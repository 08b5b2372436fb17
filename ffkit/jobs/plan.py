"""Decides what a job does to a store. Nothing here reads or writes a file; `runner.py` does."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from ffkit.store import StoredVideo, VideoFaces
from ffkit.store.catalogue import Catalogue
from ffkit.store.writer import PendingChange

from .sources import needs_altered_check, refresh_record


class Overwrite(Enum):
    """When a failed or damaged result may replace stored faces."""

    NEVER = auto()
    IF_REPORTED = auto()  # an earlier job has reported the video's `file_problem`
    ALWAYS = auto()


@dataclass(frozen=True)
class Request:
    """The videos that the stores should have."""

    videos: Mapping[str, StoredVideo]
    """Every known video by id, in processing order. Stored ones get this listing, selected or not."""
    selected_ids: set[str]
    """The videos that must have faces."""
    overwrite: Overwrite = Overwrite.NEVER


class PlanEntry(NamedTuple):
    """A video to process. `previous` is the stored record that a worse result must not replace."""

    video: StoredVideo
    previous: StoredVideo | None


class Plan(NamedTuple):
    """The videos to process for one store, and the catalogue changes to commit before that."""

    entries: dict[str, PlanEntry]
    updated: list[StoredVideo]
    pending: PendingChange


def plan_update(
    request: Request, catalogue: Catalogue, files: Mapping[str, StoredVideo], part_ids: set[str]
) -> Plan:
    """Plan to process each selected video that is new, changed or failed, and to update changed listings.

    Args:
        files: The result of `read_changed_files`.
        part_ids: The videos of this part of a job array. The others are only marked as pending.
    """
    entries, updated = {}, []
    for video in (video for video in request.videos.values() if video.id in part_ids):
        stored = catalogue.videos.get(video.id)
        current = stored and refresh_record(stored, video, files.get(video.id))
        if video.id in request.selected_ids and (current is None or current.status == "failed"):
            previous = None if _can_overwrite(stored, request.overwrite) else stored
            entries[video.id] = PlanEntry(video, previous)
        if stored and not current:  # the new label and split apply even if the new faces are never stored
            is_outdated = needs_altered_check(stored, video)
            current = replace(stored.replace_listing_except_files(video), is_altered_outdated=is_outdated)
        if current and current != stored:
            updated.append(current)
    unknown_ids = catalogue.pending.difference(request.videos)
    return Plan(entries, updated, PendingChange(entries.keys(), request.selected_ids, unknown_ids))


def get_catalogue_change(entry: PlanEntry, result: VideoFaces) -> VideoFaces | StoredVideo | None:
    """Return the faces to store, or a new record for the stored faces, or None if nothing changes."""
    if not (previous := entry.previous):
        return result
    if reason := _get_rejection_reason(previous, result.video):
        record = replace(previous.replace_listing_except_files(result.video), file_problem=reason)
        return None if record == previous else record
    is_same_failure = not len(result.rows) and result.video == replace(previous, shard="", first_row=0)
    return None if is_same_failure else result


def _can_overwrite(stored: StoredVideo | None, overwrite: Overwrite) -> bool:
    if not stored or not stored.face_count:
        return False
    return overwrite is Overwrite.ALWAYS or (overwrite is Overwrite.IF_REPORTED and bool(stored.file_problem))


def _get_rejection_reason(stored: StoredVideo, new: StoredVideo) -> str:
    """Return why the result `new` is worse than the stored faces, or "" if it replaces them."""
    if not stored.face_count:
        return ""
    if new.status == "failed":
        return new.reason
    if new.damage and not stored.damage:
        return new.damage
    if new.images and new.frame_count < stored.frame_count:
        return f"only {new.frame_count} of its {stored.frame_count} images remain"
    # A raw or transport stream declares no length, so only its unchanged first bytes show that it is truncated.
    if new.head_crc == stored.head_crc and new.frame_count < stored.frame_count:
        return f"the file is truncated after {new.frame_count} of its {stored.frame_count} frames"
    return ""
