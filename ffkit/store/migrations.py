"""All that is specific to store format 1. Records are migrated on load; shards are never rewritten."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from msgspec.structs import replace

from ffkit.core.errors import InputError

from .format import Parent, Settings, StoredVideo

FORMAT_1_CATALOGUE = "index.json.zst"


def check_version(version: int, latest_version: int, path: Path) -> None:
    """Raise InputError if the store or run at `path` has a newer format than this release supports."""
    if version > latest_version:
        raise InputError(
            f"{path} has format version {version}, and this ffkit reads up to {latest_version}. Upgrade ffkit."
        )


def migrate_video(video: StoredVideo) -> StoredVideo:
    """Derive `group_known` and `damage`, which format 1 did not record."""
    is_ungrouped = video.dataset == "biodeepav" or (video.dataset == "folder" and not video.has_named_group)
    is_damaged = video.status == "partial" and re.search("damaged|cut short|unreadable", video.reason)
    return replace(video, group_known=not is_ungrouped, damage=video.reason if is_damaged else "")


def infer_parents(settings: Settings) -> tuple[Parent, ...]:
    """Format 1 recorded only the directory name of a perturbed store's parent."""
    name = settings.perturbation and settings.perturbation.parent
    return (Parent("", (f"../{name}",)),) if name else ()


def infer_tables(
    stored: Mapping[str, StoredVideo], tables: Collection[str], unlisted_ids: Collection[str]
) -> dict[str, StoredVideo]:
    """Format 1 did not record `listed_in`. If a scan's `tables` list most stored videos, they once listed all."""
    unlisted = [stored[video_id] for video_id in unlisted_ids if video_id in stored]
    if not tables or 2 * len(unlisted) > len(stored):
        return {}
    return {video.id: replace(video, listed_in=tuple(sorted(tables))) for video in unlisted}
