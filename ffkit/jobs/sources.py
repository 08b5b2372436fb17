"""The source files of stored faces: locating them after a move, and detecting changes."""

import logging
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from ffkit.core.errors import InputError, UnreadableVideoError
from ffkit.core.records import FAKE, VideoRecord
from ffkit.store import StoredVideo
from ffkit.system.files import StrPath, compute_digest_if_readable, expand_user_path, read_file_head

logger = logging.getLogger(__name__)

type Roots = StrPath | Sequence[StrPath] | None
_STAT_FIELDS = ("file_bytes", "modified_ns")


def stat_video(record: VideoRecord) -> StoredVideo:
    """Add the size and modification time of the record's files, so that a rerun need not read them."""
    file_bytes = modified_ns = 0
    for name in (*record.file_names, *record.mask_names):
        try:
            status = os.stat(f"{record.root}/{name}")  # noqa: PTH116 - a Path costs more than the call
        except OSError:
            continue  # the job reports the cause
        file_bytes, modified_ns = file_bytes + status.st_size, modified_ns + status.st_mtime_ns
    return StoredVideo.from_record(record, file_bytes=file_bytes, modified_ns=modified_ns % (1 << 63))


def add_digests(video: StoredVideo) -> StoredVideo:
    head_crc = 0 if video.is_images else zlib.crc32(read_file_head(video.path))
    mask_digest = _compute_digest(video.root, video.mask_names)
    digest = _compute_digest(video.root, video.file_names)
    return replace(video, digest=digest, mask_digest=mask_digest, head_crc=head_crc)


def read_changed_files(
    videos: Iterable[StoredVideo], stored: Mapping[str, StoredVideo]
) -> dict[str, StoredVideo]:
    """Compute the digests of the stored videos that may need new faces. Existing digests are trusted."""
    return {
        video.id: add_digests(_keep_deleted_files(video, old))
        for video in videos
        if not video.digest and (old := stored.get(video.id))
        if old.file_problem or needs_altered_check(old, video) or _is_stat_changed(old, video)
    }


def refresh_record(stored: StoredVideo, video: StoredVideo, file: StoredVideo | None) -> StoredVideo | None:
    """Return `stored` with the listing of `video`, or None if its faces must be extracted again.

    Args:
        video: A result of `stat_video`, or another store's record, whose digests are trusted.
        file: The video's entry in `read_changed_files`, if it has one.
    """
    if video.digest:
        is_same = video.content_key == stored.content_key
        return (
            stored.replace_listing(video, *_STAT_FIELDS, "file_problem", "altered", "footage_check")
            if is_same
            else None
        )
    if video.landmarks and not stored.landmarks:
        return None
    if file:
        is_changed = file.digest != stored.digest or file.mask_digest not in ("", stored.mask_digest)
        if stored.face_count and not file.digest:  # a dangling link or an unmounted disk
            logger.warning("%s cannot be read. Its stored faces are kept.", video.path)
        elif is_changed or needs_altered_check(stored, video):
            return None
        stored = replace(stored, file_problem="")
    return stored.replace_listing(_keep_deleted_files(video, stored), *_STAT_FIELDS)


def refresh_from_disk(stored: StoredVideo, video: StoredVideo) -> StoredVideo | None:
    """Apply `refresh_record` to a single video, and read its files if necessary."""
    return refresh_record(stored, video, read_changed_files([video], {video.id: stored}).get(video.id))


def needs_altered_check(stored: StoredVideo, video: StoredVideo) -> bool:
    """Return whether `altered` must be determined again under the listing of `video`."""
    is_relisted = video.original not in (None, stored.original) or stored.label != FAKE
    is_ambiguous = video.label == FAKE and stored.people > 1 and not stored.precropped
    return is_ambiguous and (is_relisted or stored.is_altered_outdated)


def is_under_root(video: StoredVideo, root: str) -> bool:
    """Return whether `root` has a file with the stored video's name and size."""
    moved = replace(video, root=root)
    if stat_video(moved).file_bytes == video.file_bytes > 0:
        return True
    return (
        bool(video.mask and video.digest) and compute_digest_if_readable(*moved.files) == video.digest
    )  # without its mask


def relocate_videos(videos: Sequence[StoredVideo], root: Roots) -> list[StoredVideo]:
    """Set each video's root to the first directory in `root` that has its file."""
    paths = [root] if isinstance(root, str | os.PathLike) else root or []
    roots = [expand_user_path(path).absolute() for path in paths]
    if invalid := next((path for path in roots if not path.is_dir()), None):
        raise InputError(f"`root` {invalid} is not a directory. Name the dataset's current directory.")
    return [replace(video, root=_find_root(video, roots)) for video in videos] if roots else list(videos)


def find_modified_videos(videos: Iterable[StoredVideo]) -> list[StoredVideo]:
    """Return the videos with faces whose files are missing, or differ in size or modification time."""
    return [video for video in videos if video.face_count and _is_stat_changed(video, stat_video(video))]


def check_unchanged(video: StoredVideo, remedy: str, *, with_mask: bool = False) -> None:
    """Raise unless the video's files are those that its stored faces were extracted from."""
    if video.file_problem:
        raise UnreadableVideoError(video.path, video.file_problem)
    files = [(video.id, video.file_names, video.digest)]
    if with_mask and video.mask:
        files.append((video.mask, tuple(video.mask_names), video.mask_digest))
    for name, file_names, expected in files:
        if (digest := _compute_digest(video.root, file_names)) != expected:
            cause = "has changed. Rerun `ffkit extract`, or" if digest else "has moved or is unreadable;"
            raise InputError(f"{Path(video.root, name)} {cause} set `root` to the original files. {remedy}")


def _compute_digest(root: str, names: Sequence[str]) -> str:
    return compute_digest_if_readable(*(f"{root}/{name}" for name in names))


def _keep_deleted_files(video: StoredVideo, stored: StoredVideo) -> StoredVideo:
    return replace(video, mask=video.mask or stored.mask, landmarks=video.landmarks or stored.landmarks)


def _is_stat_changed(stored: StoredVideo, video: StoredVideo) -> bool:
    current = video.root, video.mask or stored.mask, video.file_bytes, video.modified_ns
    return current != (stored.root, stored.mask, stored.file_bytes, stored.modified_ns)


def _find_root(video: StoredVideo, roots: Sequence[Path]) -> str:
    # After unzipping, the stored root may be one or two levels below the directory that the user names.
    old = Path(video.root)
    candidates = (root / name for root in roots for name in ("", old.name, Path(old.parent.name, old.name)))
    fallback = old if video.files[0].exists() else roots[0]  # a later error then shows the searched path
    return str(next((path for path in candidates if (path / video.file_names[0]).is_file()), fallback))
