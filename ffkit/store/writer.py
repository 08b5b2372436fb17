"""Updates a store's catalogue and columns, and frees the space of superseded faces."""

import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from msgspec.structs import replace
from tqdm import tqdm

from ffkit.core.errors import InputError
from ffkit.core.records import describe_differences
from ffkit.system.files import translate_write_errors
from ffkit.system.output_directories import hold_lock, lock_output_directory

from . import catalogue as catalogues
from .format import COLUMN_DTYPES, FORMAT_VERSION, Origin, Settings, ShardTarget, StoredVideo
from .layout import get_column_path, read_header

if TYPE_CHECKING:
    from .shard_writer import ShardWriter

WORK_DIRECTORY = ".work"
SHARD_BYTES = 512 << 20
"""Large enough for a loader to keep all shards of a dataset open, and small enough for a kill to lose little."""
_PRUNING_ROUNDS = 16


class PendingChange(NamedTuple):
    """A change to the set of pending ids, applied under the catalogue lock."""

    added: Collection[str] = ()
    added_unless_stored: Collection[str] = ()
    removed: Collection[str] = ()


class StoreWriter:
    """Write access to a store. Each part of a job array may have one open at the same time."""

    def __init__(self, directory: Path, settings: Settings, scratch_directory: Path):
        self.directory, self.settings, self._scratch = directory, settings, scratch_directory.absolute()
        self.catalogue = catalogues.Catalogue(settings=settings)
        self._lock_path = directory / WORK_DIRECTORY / "catalogue.lock"
        self._saved_checksum: bytes | None = None
        self._saved_shards: set[str] = set()
        self._refresh()

    @property
    def videos(self) -> dict[str, StoredVideo]:
        return self.catalogue.videos

    @property
    def target(self) -> ShardTarget:
        """Shards written to this target supersede all that are committed so far."""
        origin, generation = self.catalogue.origin, self.catalogue.next_generation
        return ShardTarget(self.directory.absolute(), self._scratch, self.settings, origin, generation)

    def commit(
        self,
        *,
        updated: Sequence[StoredVideo] = (),
        retired: Collection[str] = (),
        origin: Origin | None = None,
        pending: PendingChange | None = None,
    ) -> None:
        """Replay the workers' shards, apply the changes without rewriting faces, and save the catalogue.

        Args:
            updated: New records for stored videos.
            retired: Ids of the videos to remove.
            origin: The new origin. The store keeps its identity.
        """
        with hold_lock(self._lock_path, wait=True):
            is_dirty = self._refresh()
            previous = self.catalogue.origin
            origin = replace(origin or previous, identity=previous.identity or uuid.uuid4().hex)
            self.catalogue.origin = origin
            if updated or retired or (self.catalogue.shards and origin != previous):
                with self._open_shard_writer() as shard:
                    shard.update(*updated)
                    shard.commit(retired=sorted(retired))
                is_dirty |= self._refresh()
            added, added_unless_stored, removed = pending or PendingChange()
            missing_ids = set(added_unless_stored) - self.videos.keys()
            pending_ids = self.catalogue.pending.difference(removed).union(added, missing_ids)
            if is_dirty or origin != previous or pending_ids != self.catalogue.pending:
                self.catalogue.pending = pending_ids
                self._save()

    def add_column(self, name: str, compute_values: Callable[[StoredVideo], np.ndarray]) -> None:
        """Write the column `name` for each shard that lacks it. `compute_values` returns one value per face."""
        incomplete = {
            shard: with_faces
            for shard, videos in self._group_by_shard().items()
            if (with_faces := [video for video in videos if video.face_count])
            and not get_column_path(self.directory / shard, name).exists()
        }
        if not incomplete:
            return
        from .shard_writer import write_column

        total, dtype = sum(map(len, incomplete.values())), COLUMN_DTYPES[name]
        with tqdm(desc=f"Adding {name}", total=total, unit="video", leave=False, disable=None) as progress:
            for shard, videos in incomplete.items():
                values = np.empty(self.catalogue.shards[shard].layout.row_count, dtype)
                values.fill(np.nan if dtype.base.kind == "f" else 0)  # for superseded rows
                for video in videos:
                    values[video.first_row : video.first_row + video.face_count] = compute_values(video)
                    progress.update()
                write_column(self.directory / shard, name, values, self._scratch)

    def fill_frame_hashes(
        self, compute_hashes: Callable[[list[StoredVideo]], Iterable[np.ndarray | None]]
    ) -> None:
        """Add hashes to the videos without any. `compute_hashes` yields one per face for each video, or None."""
        shards = self.catalogue.open_shards(self.directory)
        for shard, videos in self._group_by_shard().items():
            path, row_count = self.directory / shard, self.catalogue.shards[shard].layout.row_count
            values = np.zeros(row_count, COLUMN_DTYPES["frame_hash"])
            if has_column := get_column_path(path, "frame_hash").exists():
                values = self.catalogue.open_shards(self.directory, verify=False).read_column(
                    shard, "frame_hash", 0, row_count
                )
            is_hashed = values.any(axis=1)
            missing = [
                v for v in videos if v.face_count and not is_hashed[v.first_row :][: v.face_count].any()
            ]
            for video, hashes in zip(missing, compute_hashes(missing) if missing else (), strict=True):
                values[video.first_row :][: video.face_count] = 0 if hashes is None else hashes
            if (values.any(axis=1) != is_hashed).any():
                if has_column:  # verify it, because writing would give damaged values new checksums
                    shards.read_column(shard, "frame_hash", 0, row_count)
                from .shard_writer import write_column  # h5py is slow to import

                write_column(path, "frame_hash", values, self._scratch)

    @contextmanager
    def hold_finishing_lock(self) -> Iterator[None]:
        """Let one part of a job array at a time do the work that requires all videos, on the current catalogue."""
        with hold_lock(self._lock_path.with_name("finishing.lock"), wait=True):
            self.commit()
            yield

    def free_space(self) -> None:
        """Replace each shard that has superseded or removed faces with one that has only the live faces."""
        with hold_lock(self._lock_path, wait=True):
            self._refresh()
            live_videos = self._group_by_shard()
            names = sorted(
                name
                for name, shard in self.catalogue.shards.items()
                if shard.layout.row_count > sum(video.face_count for video in live_videos[name])
            )
            # One round would need much free space, and one round per shard would save the catalogue too often.
            for batch in batched(names, 1 + len(self.catalogue.shards) // _PRUNING_ROUNDS):
                for name in batch:
                    self._rewrite_shard(name, live_videos[name])
                self._delete_shards(batch)

    def _rewrite_shard(self, name: str, videos: Sequence[StoredVideo]) -> None:
        shards = self.catalogue.open_shards(self.directory)
        header, _ = read_header(self.directory / name)
        with self._open_shard_writer() as shard:
            for video in videos:
                shard.add(shards.read(video))
            # The old shard's updates and retirements must still override older shards after its deletion.
            ids = {video.id for video in header.videos}.union(header.retired)
            remaining = [self.videos[video_id] for video_id in sorted(ids & self.videos.keys())]
            shard.update(*(video for video in remaining if video.shard != name))
            shard.commit(retired=sorted(ids.difference(self.videos)))
        self._refresh()

    def _delete_shards(self, names: Sequence[str]) -> None:
        for name in names:
            del self.catalogue.shards[name]
        self._save()
        with translate_write_errors(self.directory):
            for path in (self.directory / name for name in names):
                for file in (path, *(get_column_path(path, column) for column in COLUMN_DTYPES)):
                    file.unlink(missing_ok=True)

    def _group_by_shard(self) -> dict[str, list[StoredVideo]]:
        videos_by_shard = defaultdict(list)
        for video in self.videos.values():
            videos_by_shard[video.shard].append(video)
        return videos_by_shard

    def _open_shard_writer(self) -> "ShardWriter":
        from .shard_writer import ShardWriter  # h5py is slow to import

        return ShardWriter(self.target)

    def _refresh(self) -> bool:
        """Load what other processes have written. Return whether the catalogue file may be outdated."""
        if not catalogues.is_store(self.directory):
            return True
        if self._saved_checksum is None or self._saved_checksum != self._read_checksum():
            saved = catalogues.read_saved_catalogue(self.directory)
            is_current_format = saved and saved.format_version == FORMAT_VERSION
            self._saved_checksum = self._read_checksum() if is_current_format else None
            self._saved_shards = set(saved.shards if saved else ())
            self.catalogue = catalogues.sync_with_shards(self.directory, saved)
        else:
            shard_names = catalogues.list_shard_names(self.directory)
            self.catalogue = catalogues.replay_shards(self.directory, self.catalogue, shard_names)
        # Parts that start together each see an empty directory, and may resolve different face detectors.
        if mismatches := describe_differences(
            self.catalogue.settings, self.settings, recorded_label="in the store"
        ):
            raise InputError(
                f"{self.directory} was created with other settings: {'; '.join(mismatches)}. "
                "Keep the store's settings, or name another `out`."
            )
        return self._saved_checksum is None or self._saved_shards != self.catalogue.shards.keys()

    def _save(self) -> None:
        self.catalogue.save(self.directory, self._scratch)
        self._saved_checksum, self._saved_shards = self._read_checksum(), set(self.catalogue.shards)

    def _read_checksum(self) -> bytes | None:
        """Read gzip's CRC and length, which show without decoding whether another process saved the catalogue."""
        path = self.directory / catalogues.CATALOGUE_FILE
        return path.read_bytes()[-8:] if path.exists() else None


@contextmanager
def open_for_writing(directory: Path, settings: Settings, part_name: str = "1-of-1") -> Iterator[StoreWriter]:
    """Open or create a store. Writers with the same `part_name` wait for each other, so no work is duplicated."""
    scratch, markers = f"{WORK_DIRECTORY}/{part_name}", catalogues.STORE_MARKERS
    with lock_output_directory(
        directory, *markers, lock=f"{scratch}.lock", wait=True, temporary_subdirectory=scratch
    ):
        with translate_write_errors(directory):
            (directory / scratch).mkdir(exist_ok=True)
        try:
            yield StoreWriter(directory, settings, directory / scratch)
        finally:
            shutil.rmtree(directory / scratch, ignore_errors=True)  # including the files of killed workers
