"""The `webdataset` format: tar files in which the members of one face share a key."""

import io
import random
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from ffkit.core.records import REAL
from ffkit.store import FACE_DTYPE, Store, StoredVideo
from ffkit.store.loaders.dataset import UNLABELLED
from ffkit.system.files import write_atomically

from .faces import NO_SPLIT, StoredFace, list_faces
from .output_files import ExportFiles, OutputFile, encode_png

FACES_PER_TAR = 2000

type IndexedVideos = list[tuple[int, StoredVideo]]


class OptionalMembers(NamedTuple):
    """All samples of an export have a member or none has, because `to_tuple` raises on a missing one."""

    cls: bool
    mask: bool


def list_files(store: Store, videos: Sequence[StoredVideo]) -> ExportFiles:
    members = OptionalMembers(
        cls=any(video.label is not None for video in videos),
        mask=any(face.has_stored_mask for video in videos for face in list_faces(store, video)),
    )
    indexed_videos = list(enumerate(videos))
    # Readers shuffle only within a buffer, so each tar must mix the classes.
    random.Random(0).shuffle(indexed_videos)
    by_split = defaultdict(list)
    for video_index, video in indexed_videos:
        by_split[video.split or NO_SPLIT].append((video_index, video))
    return ExportFiles(
        OutputFile(
            f"{split}-{index:06d}.tar",
            partial(_write_tar, store, tar_videos, members),
            face_count=sum(video.face_count for _, video in tar_videos),
        )
        for split, split_videos in by_split.items()
        for index, tar_videos in enumerate(_partition_videos(split_videos))
    )


def _partition_videos(videos: IndexedVideos) -> Iterator[IndexedVideos]:
    start = face_count = 0
    for end, (_, video) in enumerate(videos, start=1):
        face_count += video.face_count
        if face_count >= FACES_PER_TAR or end == len(videos):
            yield videos[start:end]
            start, face_count = end, 0


def _write_tar(store: Store, videos: IndexedVideos, members: OptionalMembers, path: Path) -> None:
    with (
        write_atomically(path) as file,
        tarfile.TarFile(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT, copybufsize=1 << 20) as tar,
    ):
        for video_index, video in videos:
            for face in list_faces(store, video):
                for suffix, content in _encode_sample(face, members).items():
                    # Keys are numeric, because readers parse everything after the first dot as the type.
                    member = tarfile.TarInfo(f"{video_index:06d}_{face.face_index:04d}.{suffix}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))


def _encode_sample(face: StoredFace, members: OptionalMembers) -> dict[str, bytes]:
    video, row = face.video, np.frombuffer(face.read_row(), FACE_DTYPE)[0]
    metadata = {
        "video": video.id,
        "label": video.label,
        "method": video.method,
        "split": video.split,
        "has_mask": face.has_stored_mask or video.label == REAL,
        **{name: row[name].tolist() for name in ("frame", "track", "score", "landmarks", "affine")},
    }
    sample = {"png": encode_png(face.read_image()), "json": msgspec.json.encode(metadata)}
    if members.cls:
        sample["cls"] = str(UNLABELLED if video.label is None else video.label).encode()
    if members.mask:
        sample["mask.png"] = encode_png(face.read_mask())
    return sample
