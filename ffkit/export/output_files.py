"""The files of an export. A format lists them, and the missing ones are written, with the index files last."""

import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import cv2
import numpy as np
from msgspec import UNSET
from msgspec.structs import replace
from tqdm import tqdm

from ffkit.core.records import VideoRecord
from ffkit.datasets.layouts.exports import INDEX_FILENAME, encode_index
from ffkit.store import Store, StoredVideo
from ffkit.system.files import translate_write_errors, write_atomically, write_bytes
from ffkit.system.prefetch import map_with_prefetch

_PNG_TRAILER = b"IEND\xaeB`\x82"
_FACES_PER_BATCH = 32
_SYNC_THREADS = 32  # fsync is I/O-bound, and concurrent calls share disk commits


class OutputFile(NamedTuple):
    name: str
    """The POSIX path relative to the output directory."""
    write: Callable[[Path], None]
    face_count: int = 0
    """For the progress bar."""
    is_written: Callable[[Path], bool] = Path.exists


class ExportFiles(NamedTuple):
    data_files: Iterable[OutputFile]
    indexes: Sequence[OutputFile] = ()
    """The CSV or JSON files that list the other files. Their presence marks the export as complete."""


def create_record(
    store: Store, video: StoredVideo, images: Sequence[str], kind: str, masks: bool, landmarks: bool = False
) -> VideoRecord:
    """Describe an exported video. `masks/` and `landmarks/` are siblings of the image directory `kind`."""
    directory = posixpath.commonpath({posixpath.dirname(image) for image in images})
    return replace(
        VideoRecord(**{name: getattr(video, name) for name in VideoRecord.__struct_fields__}),
        root="",
        images=tuple(images),
        mask=directory.replace(kind, "masks", 1) if masks else None,
        landmarks=directory.replace(kind, "landmarks", 1) if landmarks else None,
        precropped=store.settings.crop,
        splits={**video.splits, "official": video.split},  # the exported split becomes the official one
        drawn_among=(),
        listed_in=(),
        distortions=(),
        listed_segments=UNSET
        if video.split == "train"
        else video.listed_segments,  # train has only altered faces
    )


def create_index_file(records: Iterable[VideoRecord]) -> OutputFile:
    """Create the index from which ffkit reads the export as a dataset."""
    get_content = cache(lambda: encode_index(records))

    def is_current(path: Path) -> bool:
        """The index is stale if landmarks were added to the store after an earlier export."""
        return path.exists() and path.read_bytes() == get_content()

    return OutputFile(INDEX_FILENAME, lambda path: write_bytes(path, get_content()), is_written=is_current)


def create_png_file(name: str, read_pixels: Callable[[], np.ndarray], *, face_count: int = 0) -> OutputFile:
    def write_png(path: Path) -> None:
        with write_atomically(path, sync=False) as file:  # `_sync_files` syncs in bulk
            file.write(encode_png(read_pixels()))

    return OutputFile(name, write_png, face_count, _is_complete_png)


def encode_png(image: np.ndarray) -> bytes:
    """Encode an RGB image or a mask. Run-length matching is used only for masks; on faces it saves little."""
    if image.ndim == 2:
        return cv2.imencode(".png", image)[1].tobytes()
    options = [cv2.IMWRITE_PNG_STRATEGY, cv2.IMWRITE_PNG_STRATEGY_HUFFMAN_ONLY]
    return cv2.imencode(".png", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), options)[1].tobytes()


def _is_complete_png(path: Path) -> bool:
    """Also detects a file that a power failure truncated."""
    if not path.exists() or path.stat().st_size < len(_PNG_TRAILER):
        return False
    with path.open("rb") as file:
        file.seek(-len(_PNG_TRAILER), os.SEEK_END)
        return file.read() == _PNG_TRAILER


def write_missing_files(files: ExportFiles, directory: Path, workers: int, progress: tqdm) -> None:
    """Write the files that `directory` lacks. The index files follow once all other files are durable."""

    def write_batch(batch: list[OutputFile]) -> list[OutputFile]:
        for file in batch:
            if not file.is_written(path := directory / file.name):
                file.write(path)
        return batch

    names = []
    for batch in map_with_prefetch(
        write_batch, _batch_files(files.data_files), threads=workers, prefetch_count=workers - 1
    ):
        names += [file.name for file in batch]
        progress.update(sum(file.face_count for file in batch))
    if missing := [index for index in files.indexes if not index.is_written(directory / index.name)]:
        _sync_files(directory, names)
        for index in missing:
            index.write(directory / index.name)


def _batch_files(files: Iterable[OutputFile]) -> Iterator[list[OutputFile]]:
    """Batch small files, because dispatching each to a thread costs a tenth of encoding it."""
    batch: list[OutputFile] = []
    face_count = 0
    for file in files:
        batch.append(file)
        if (face_count := face_count + file.face_count) >= _FACES_PER_BATCH:
            yield batch
            batch, face_count = [], 0
    yield batch


def _sync_files(directory: Path, names: Sequence[str]) -> None:
    """Sync these files and their parent directories. `os.sync` would also wait for other programs' writes."""

    def sync_group(group: Sequence[str]) -> None:
        with translate_write_errors(directory):
            for name in group:
                descriptor = os.open(f"{directory}/{name}", os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    leaves = map(PurePosixPath, set(map(posixpath.dirname, names)))
    paths = [*names, *{str(parent) for leaf in leaves for parent in (leaf, *leaf.parents)}]
    groups = [paths[start::_SYNC_THREADS] for start in range(_SYNC_THREADS)]
    with ThreadPoolExecutor(_SYNC_THREADS) as pool:
        list(pool.map(sync_group, groups))
