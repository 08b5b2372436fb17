"""Verifies every byte of a store, and removes damaged shards."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace
from tqdm import tqdm

from ffkit.core.errors import DamagedStoreError
from ffkit.system.files import StrPath, expand_user_path

from .catalogue import Catalogue, check_is_store, list_shard_names, read_saved_catalogue, replay_shards
from .format import COLUMN_DTYPES, Settings, ShardTarget
from .layout import encode_column, get_column_path, make_damage_error, read_header
from .shards import Shards


@dataclass
class Verification:
    shards: int = 0
    faces: int = 0
    """The number of faces in intact shards."""
    damaged: dict[str, str] = field(default_factory=dict)
    """Error messages by file name."""
    repaired: bool = False


def verify_store(path: StrPath, *, repair: bool = False) -> Verification:
    """Verify the checksums of all shards and columns.

    Args:
        path: The store's directory.
        repair: Rename damaged files to `*.damaged`, so that the next job recreates their content.

    Returns:
        The counts, and the damaged files.
    """
    directory = expand_user_path(path)
    check_is_store(directory)
    saved = read_saved_catalogue(directory)
    shard_names = list_shard_names(directory).union(saved.shards if saved else ())
    result = Verification(shards=len(shard_names), repaired=repair)
    for name in tqdm(sorted(shard_names), unit="shard", disable=None, leave=False):
        with _record_damage(directory / name, result):
            _check_shard(directory / name, saved.settings if saved else None, result)
    if repair:
        for name in result.damaged:
            if (directory / name).exists():
                (directory / name).replace(directory / f"{name}.damaged")
            for column in COLUMN_DTYPES if name in shard_names else ():
                get_column_path(directory / name, column).unlink(missing_ok=True)
        _rebuild_catalogue(directory, saved, shard_names - result.damaged.keys()).save(directory)
    return result


@contextmanager
def _record_damage(path: Path, result: Verification) -> Iterator[None]:
    try:
        yield
    except DamagedStoreError as error:
        result.damaged[path.name] = str(error)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        result.damaged[path.name] = str(make_damage_error(path, "cannot be read (I/O error)"))


def _check_shard(path: Path, settings: Settings | None, result: Verification) -> None:
    header, layout = read_header(path)
    if settings and settings != header.settings:
        raise make_damage_error(path, "belongs to another store")
    shards = Shards(path.parent, {path.name: layout}, header.settings)
    for row_index in range(layout.row_count):
        row = shards.read_row(path.name, row_index)
        shards.read_image(path.name, row)
        shards.read_mask(path.name, row)
    result.faces += layout.row_count
    for name in shards.list_columns(path.name):
        with _record_damage(file := get_column_path(path, name), result):
            values = shards.read_column(path.name, name, 0, layout.row_count)
            if file.read_bytes() != encode_column(path.name, name, values):
                raise make_damage_error(file, "has a damaged header")


def _rebuild_catalogue(directory: Path, saved: Catalogue | None, intact_names: set[str]) -> Catalogue:
    """A removed shard may have updated or retired videos. Replaying the older shards must not revert that."""
    if saved is None:
        return replay_shards(directory, None, intact_names)
    rebuilt = replay_shards(directory, replace(saved, shards={}, videos={}, pending=set()), intact_names)
    shards = {name: shard for name, shard in saved.shards.items() if name in intact_names}
    intact = replace(saved, shards=shards, videos=dict(saved.videos), pending=set())
    latest = replay_shards(directory, intact, intact_names)
    valid = {name: video for name, video in latest.videos.items() if video.shard in intact_names}
    updated = [video for name, video in valid.items() if rebuilt.videos.get(name) != video]
    retired = sorted(rebuilt.videos.keys() - valid.keys())
    origin = latest.origin if latest.origin.identity else rebuilt.origin
    if updated or retired or origin != rebuilt.origin:
        from .shard_writer import ShardWriter

        target = ShardTarget(directory, directory, saved.settings, origin, rebuilt.next_generation)
        with ShardWriter(target) as shard:
            shard.update(*updated)
            rebuilt = replay_shards(directory, rebuilt, [shard.commit(retired=retired).name])
    rebuilt.pending = {*saved.pending, *latest.videos} - rebuilt.videos.keys()
    return rebuilt
