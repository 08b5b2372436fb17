"""The catalogue: each video's record and location, and the options that produced them.

Every change is first written as a shard, even if it has no pixels. A catalogue file that is outdated or lost is
therefore rebuilt by replaying the shards in generation order.
"""

import io
from collections.abc import Iterable
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import msgspec
import zstandard
from msgspec.structs import replace
from zlib_ng import gzip_ng, zlib_ng

from ffkit.core.errors import InputError
from ffkit.core.records import describe_differences
from ffkit.system.files import write_atomically

from .format import FORMAT_VERSION, Origin, Settings, ShardHeader, StoredVideo
from .layout import SHARD_PATTERN, Layout, make_damage_error, read_header
from .loaders.video_arrays import VideoArrays
from .migrations import FORMAT_1_CATALOGUE, check_version, migrate_video
from .shards import Shards

CATALOGUE_FILE = "catalogue.jsonl.gz"  # readable with the standard library
ARRAYS_FILE = "catalogue.npz"
LARGE_STORE_VIDEO_COUNT = 10_000
"""A store with at least this many videos also has `ARRAYS_FILE`."""
STORE_MARKERS = (CATALOGUE_FILE, FORMAT_1_CATALOGUE, SHARD_PATTERN)
_GZIP_WBITS = 31


class Shard(msgspec.Struct, frozen=True):
    file_bytes: int
    generation: int
    layout: Layout


class Catalogue(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    settings: Settings
    origin: Origin = Origin()
    shards: dict[str, Shard] = {}
    videos: dict[str, StoredVideo] = {}
    pending: set[str] = set()
    """Ids of the videos that a job has planned and not yet stored."""

    @property
    def next_generation(self) -> int:
        return max((shard.generation for shard in self.shards.values()), default=-1) + 1

    def open_shards(self, directory: Path, *, verify: bool = True) -> Shards:
        layouts = {name: shard.layout for name, shard in self.shards.items()}
        return Shards(directory, layouts, self.settings, verify=verify)

    def save(self, directory: Path, scratch_directory: Path | None = None) -> None:
        """Write a head line with every field except `videos`, then one line per video."""
        head = msgspec.json.encode(replace(self, format_version=FORMAT_VERSION, videos={}))
        videos, encoder = self.list_videos(), msgspec.json.Encoder()
        compressor = zlib_ng.compressobj(1, wbits=_GZIP_WBITS)
        content = bytearray(compressor.compress(head + b"\n"))
        for batch in batched(videos, LARGE_STORE_VIDEO_COUNT):
            content += compressor.compress(encoder.encode_lines(batch))
        content += compressor.flush()
        with write_atomically(directory / CATALOGUE_FILE, temporary_directory=scratch_directory) as file:
            file.write(content)
        if len(videos) >= LARGE_STORE_VIDEO_COUNT:
            with write_atomically(
                directory / ARRAYS_FILE, sync=False, temporary_directory=scratch_directory
            ) as file:
                VideoArrays.from_videos(videos).save(file, zlib_ng.crc32(content), head)
        (directory / FORMAT_1_CATALOGUE).unlink(missing_ok=True)

    def list_videos(self) -> list[StoredVideo]:
        return [self.videos[video_id] for video_id in sorted(self.videos)]

    def apply_shard(self, path: Path, header: ShardHeader, layout: Layout) -> None:
        if mismatches := describe_differences(self.settings, header.settings, recorded_label="in this store"):
            raise make_damage_error(path, f"belongs to another store ({'; '.join(mismatches)})")
        self.shards[path.name] = Shard(path.stat().st_size, header.generation, layout)
        if header.origin.identity:
            self.origin = header.origin
        for video in header.videos:
            if not video.shard or video.shard in self.shards:
                self.videos[video.id] = replace(video, shard=video.shard or path.name)
                self.pending.discard(video.id)
        for video_id in header.retired:
            self.videos.pop(video_id, None)


class LazyCatalogue(NamedTuple):
    """The saved catalogue of a large store, with its video lines still compressed."""

    head: Catalogue
    arrays: VideoArrays
    content: bytes

    def decode_videos(self) -> list[StoredVideo]:
        with gzip_ng.open(io.BytesIO(self.content)) as file:
            decoder, videos = msgspec.json.Decoder(StoredVideo), []
            file.readline()
            while lines := file.read(1 << 22) + file.readline():
                videos += decoder.decode_lines(lines)
        return videos


class _Version(msgspec.Struct):
    format_version: int


def is_store(directory: Path) -> bool:
    return any(path for marker in STORE_MARKERS for path in directory.glob(marker))


def check_is_store(directory: Path) -> None:
    if not is_store(directory):
        problem = "holds no shards" if directory.is_dir() else "is not a directory"
        raise InputError(f"Expected a store, but {directory} {problem}. Create one with `ffkit extract`.")


def list_shard_names(directory: Path) -> set[str]:
    return {path.name for path in directory.glob(SHARD_PATTERN)}


def load_catalogue(directory: Path) -> Catalogue:
    check_is_store(directory)
    return sync_with_shards(directory, read_saved_catalogue(directory))


def sync_with_shards(directory: Path, saved: Catalogue | None) -> Catalogue:
    """Check the sizes of the shards in `saved`, and replay those that were committed after it."""
    for name, shard in saved.shards.items() if saved else ():
        if not (path := directory / name).exists():
            raise make_damage_error(path, "is missing")
        if (file_bytes := path.stat().st_size) != shard.file_bytes:
            raise make_damage_error(path, f"has {file_bytes:,} bytes, expected {shard.file_bytes:,}")
    return replay_shards(directory, saved, list_shard_names(directory))


def load_head(directory: Path) -> Catalogue | None:
    """Load only the settings and origin, even if a shard is damaged. Return None if `directory` is not a store."""
    if not is_store(directory):
        return None
    return read_saved_catalogue(directory, with_videos=False) or load_catalogue(directory)


def read_lazy_catalogue(directory: Path) -> LazyCatalogue | None:
    """Return None unless `ARRAYS_FILE` exists and matches the catalogue file."""
    if not (directory / ARRAYS_FILE).is_file() or not (directory / CATALOGUE_FILE).is_file():
        return None
    content = (directory / CATALOGUE_FILE).read_bytes()
    if (loaded := VideoArrays.load(directory / ARRAYS_FILE, zlib_ng.crc32(content))) is None:
        return None
    arrays, head = loaded
    return LazyCatalogue(_decode_head(head, directory), arrays, content)


def _decode_head(line: bytes, directory: Path) -> Catalogue:
    check_version(msgspec.json.decode(line, type=_Version).format_version, FORMAT_VERSION, directory)
    return msgspec.json.decode(line, type=Catalogue)


def read_saved_catalogue(directory: Path, *, with_videos: bool = True) -> Catalogue | None:
    """Read the catalogue file of either format. Return None if it is missing or damaged."""
    if lazy := read_lazy_catalogue(directory):
        return replace(lazy.head, videos={v.id: v for v in lazy.decode_videos()} if with_videos else {})
    with suppress(FileNotFoundError, zlib_ng.error, msgspec.DecodeError):  # type: ignore[arg-type]
        content = zlib_ng.decompress((directory / CATALOGUE_FILE).read_bytes(), _GZIP_WBITS)
        head_end = content.find(b"\n")
        catalogue = _decode_head(content[:head_end], directory)
        if with_videos:
            videos = msgspec.json.Decoder(StoredVideo).decode_lines(memoryview(content)[head_end:])
            catalogue.videos = {video.id: video for video in videos}
        return catalogue
    with (
        suppress(FileNotFoundError, zstandard.ZstdError, msgspec.DecodeError),
        zstandard.open(directory / FORMAT_1_CATALOGUE) as file,
    ):
        catalogue = msgspec.json.decode(file.read(), type=Catalogue)
        return replace(catalogue, videos={v.id: migrate_video(v) for v in catalogue.videos.values()})
    return None


def replay_shards(directory: Path, catalogue: Catalogue | None, shard_names: Iterable[str]) -> Catalogue:
    """Apply those of `shard_names` that `catalogue` does not list yet."""
    new_names = sorted(set(shard_names).difference(catalogue.shards if catalogue else ()))
    shards = [(directory / name, *read_header(directory / name)) for name in new_names]
    shards.sort(key=lambda shard: shard[1].generation)
    if catalogue is None:
        if not shards:
            raise InputError(f"{directory} has no shard or readable catalogue. Remove it and extract again.")
        catalogue = Catalogue(settings=shards[0][1].settings)
    elif shards and shards[0][1].generation < catalogue.next_generation - 1:
        # A slow job committed a shard after newer ones, so all shards must be replayed in order.
        empty = replace(catalogue, shards={}, videos={})
        return replay_shards(directory, empty, [*catalogue.shards, *new_names])
    for shard in shards:
        catalogue.apply_shard(*shard)
    return catalogue
