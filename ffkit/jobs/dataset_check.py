"""Prevents two datasets from being merged into one store."""

from collections.abc import Collection, Mapping

from ffkit.core.errors import InputError
from ffkit.core.records import FAKE, VideoRecord
from ffkit.store import StoredVideo
from ffkit.store.writer import StoreWriter
from ffkit.system.files import compute_digest_if_readable

from .sources import is_under_root


def check_same_dataset(store: StoreWriter, videos: Mapping[str, VideoRecord]) -> None:
    stored = store.videos.values()
    if mismatch := _describe_listing_mismatch(stored, videos) or _describe_root_mismatch(stored, videos):
        raise InputError(
            f"{store.directory} holds {mismatch}. Name another `out`; FaceDataset and `ffkit train` can combine "
            "several stores."
        )


def _describe_listing_mismatch(stored: Collection[StoredVideo], videos: Mapping[str, VideoRecord]) -> str:
    for name in ("dataset", "compression", "subset"):
        old, new = ({getattr(video, name) for video in group} - {""} for group in (stored, videos.values()))
        if old and new - old:
            return f"{', '.join(sorted(old))}, not {', '.join(sorted(new - old))}"
    has_only_images = all(video.is_images and not video.listed_in for video in videos.values())
    if stored and has_only_images and not any(video.is_images for video in stored):
        return "videos, and there are only images now"  # such as the thumbnails of deleted videos
    subset = next((video.subset for video in videos.values()), "").casefold()
    for video in stored:
        # Format 1 did not record `subset`, but a fake's path contains it.
        if subset and video.label == FAKE and not video.subset and subset not in video.id.casefold():
            return f"a set other than {subset}, with {video.id}"
        if video.id in videos and videos[video.id].distortions != video.distortions:
            return f"another set, in which {video.id} has other distortions"
    return ""


def _describe_root_mismatch(stored: Collection[StoredVideo], videos: Mapping[str, VideoRecord]) -> str:
    """Return "" if the roots of `videos` are the stored roots, or moved or copied versions of them."""
    roots = {video.root for video in videos.values()}
    if not (outside := [video for video in stored if video.root not in roots]):
        return ""
    digests = {video.digest for video in videos.values() if isinstance(video, StoredVideo)} - {""}

    def is_in_new_root(video: StoredVideo) -> bool:
        return video.digest in digests or any(is_under_root(video, root) for root in roots)

    # Deleted videos keep the root from before an earlier move, so they are no evidence about this one.
    moved = outside if len(outside) == len(stored) else [video for video in outside if video.id in videos]
    if moved and not any(map(is_in_new_root, moved)):
        return f"the videos of {moved[0].root}, and {min(roots)} has different ones"
    unlisted = [v for v in moved if v.dataset == "folder" and v.id not in videos and v.files[0].exists()]
    stored_ids = {video.id for video in stored}
    # A new id may be a renamed file.
    digests |= {
        compute_digest_if_readable(*v.files) for v in videos.values() if unlisted and v.id not in stored_ids
    }
    if missing := next((video for video in unlisted if not is_in_new_root(video)), None):
        return f"the videos of {missing.root}, of which {min(roots)} lacks some, such as {missing.id}"
    return ""
