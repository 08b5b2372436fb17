"""Map-style datasets: one dict per face, or per clip of consecutive frames."""

import copy
import logging
import operator
import os
import struct
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from ffkit.core.errors import InputError, check_choice
from ffkit.core.records import CLASS_NAMES, FAKE, REAL
from ffkit.core.selection import Selection
from ffkit.landmarks import points_68
from ffkit.store.format import FACE_DTYPE, StoredVideo
from ffkit.store.shards import Shards
from ffkit.store.store import Store, compute_faces_fingerprint
from ffkit.system.files import StrPath

from .clips import ALIGNMENTS, Sample, find_clip_starts, stabilise_clip, stack_frames
from .transforms import SampleTransform
from .video_arrays import VideoArrays

logger = logging.getLogger(__name__)

UNLABELLED = -1  # a DataLoader cannot collate None
MASK_NOISE_LEVEL = 16  # compression raises a mask video's black up to this level

_INDICES = struct.Struct("<3i")  # frame, requested frame and track
_INDICES_START = FACE_DTYPE.fields["frame"][1]  # type: ignore[index]


class FaceDataset:
    """The faces of one or more stores, as a map-style dataset.

    A sample is a dict: `image` (uint8 HxWx3 RGB), `label` (1 fake, 0 real, -1 unknown), `video` (its id), `frame`,
    `track` (the person's index), `landmarks` (5x2, in crop coordinates) and `affine` (2x3, from frame to crop).

    Args:
        stores: A `Store`, its directory, or a sequence of them.
        split: One or more of `train`, `val` and `test`. None selects every video.
        scheme: The split scheme: `official`, `grouped` or `paper`.
        label: Select only `real` (0) or `fake` (1) videos.
        method: Select only these methods. `real` matches all real videos.
        where: Select only the videos for which this predicate is true.
        transform: A function of `image`, or a torchvision v2 or albumentations pipeline, which also transforms the
            mask and the landmarks. An object with the method `apply_to_face` receives the whole sample.
        sample_transform: Maps a sample to a sample, before `transform`. A second parameter receives a NumPy generator.
        masks: Add `mask` (uint8 HxW, 0 or 255) and `has_mask`, which is false for a fake without a stored mask.
        landmarks: Add `mesh` (468x2) and `landmarks68` (68x2), or only the latter if imported from DeepfakeBench.
        timestamps: Add `timestamp`, in seconds from the first frame, or NaN if the store has none.
        altered_only: From fakes, select only the people known to be altered, and only within their faked `segments`.
            The default is true if `split` includes `train`.
        verify: Verify each face's checksum.
    """

    def __init__(
        self,
        stores: StrPath | Store | Sequence[StrPath | Store],
        split: str | Collection[str] | None = None,
        *,
        scheme: str = "official",
        label: int | str | None = None,
        method: str | Collection[str] | None = None,
        where: Callable[[StoredVideo], bool] | None = None,
        transform: Callable[..., Any] | None = None,
        sample_transform: Callable[..., Sample] | None = None,
        masks: bool = False,
        landmarks: bool = False,
        timestamps: bool = False,
        altered_only: bool | None = None,
        verify: bool = True,
    ):
        selection = Selection.from_arguments(split, scheme, label, method)
        stores = [stores] if isinstance(stores, str | os.PathLike | Store) else stores
        self.stores = [store if isinstance(store, Store) else Store(store, verify=verify) for store in stores]
        _check_compatible(self.stores)
        self.settings = self.stores[0].settings
        self.transform = transform
        self._sample_transforms = (
            [SampleTransform(sample_transform, takes_sample=True)] if sample_transform else []
        )
        self._set_keys(masks=masks, landmarks=landmarks, timestamps=timestamps)

        self._selection = selection
        # Reads access only arrays: reference counting would copy Python objects into every forked worker.
        if len(self.stores) == 1 and not where:  # avoids decoding up to a million records
            self._video_indices = _select_video_indices(self.stores[0], selection)
            self._arrays = self.stores[0].arrays.take(self._video_indices)
            self._store_of_video = np.zeros(len(self._video_indices), np.int32)
        else:
            entries = _merge_videos(self.stores, selection)
            selection.check_videos([video for _, video in entries])
            entries = [(i, v) for i, v in entries if selection.includes_video(v) and (not where or where(v))]
            self.videos = [video for _, video in entries]
            self._arrays = VideoArrays.from_videos(self.videos)
            self._store_of_video = np.array([store_index for store_index, _ in entries], np.int32)
        self._video_labels = self._arrays.map_kinds(lambda v: UNLABELLED if v.label is None else v.label, int)
        if "test" in selection.splits and self._arrays.map_kinds(lambda v: v.is_val_used_as_test, bool).any():
            logger.warning(
                "FFIW's val split serves as its official test split, because the test release is missing."
            )
        altered_only = "train" in selection.splits if altered_only is None else altered_only
        self.video_of_face, self._row_of_face = self._index_faces(altered_only)

    @cached_property
    def videos(self) -> list[StoredVideo]:
        """Every selected video, including those without faces."""
        records = map(self.stores[0].videos.__getitem__, self._video_indices.tolist())
        return [replace(video, split=video.splits.get(self._selection.scheme)) for video in records]

    def __len__(self) -> int:
        return len(self.video_of_face)

    def __repr__(self) -> str:
        video_count = len(self._arrays.ids)
        return f"FaceDataset({len(self):,} faces of {self.settings.size} px from {video_count:,} videos)"

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Sample:
        sample = self.read(index)
        for transform in self.transforms:
            sample = transform(sample)
        return _wrap_in_worker(sample)

    @property
    def transform(self) -> Any:
        return self._transform

    @transform.setter
    def transform(self, transform: Any) -> None:
        self._transform = transform
        self._image_transforms = [] if transform is None else [SampleTransform(transform, takes_sample=False)]

    @property
    def transforms(self) -> list[SampleTransform]:
        return self._sample_transforms + self._image_transforms

    def copy_with_keys(self, **keys: bool) -> Self:
        """Return a shallow copy with these values of `masks`, `landmarks` and `timestamps`."""
        faces = copy.copy(self)
        faces._set_keys(**keys)
        return faces

    def _set_keys(self, masks: bool = False, landmarks: bool = False, timestamps: bool = False) -> None:
        for store in self.stores if landmarks else ():
            if not store.has_column("mesh") and not store.has_column("dlib81"):
                remedy = f"Add them: ffkit extract --out {store.path} --landmarks"
                raise InputError(f"{store.path} lacks dense landmarks. {remedy}")
        self._with_masks, self._with_landmarks, self._with_timestamps = masks, landmarks, timestamps

    def read(self, index: int) -> Sample:
        """Read a sample without applying any transform."""
        video_index, shards, shard, row_index = self._locate_face(index)
        row = shards.read_row(shard, row_index)
        frame, _, track = _INDICES.unpack_from(row, _INDICES_START)
        sample = {
            "image": shards.read_image(shard, row),
            "label": self._video_labels.item(video_index),
            "video": self._arrays.ids.item(video_index).decode(),
            "frame": frame,
            "track": track,
            "landmarks": np.ndarray((5, 2), "<f4", row[:40]),
            "affine": np.ndarray((2, 3), "<f4", row[40:64]),
        }
        if self._with_masks:
            mask = shards.read_mask(shard, row)
            sample["mask"] = binarise_mask(mask, self.settings.size)
            sample["has_mask"] = mask is not None or sample["label"] == REAL
        if self._with_landmarks:
            sample |= self._read_dense_landmarks(video_index, shard, row_index)
        if self._with_timestamps:
            sample["timestamp"] = shards.read_timestamp(shard, row_index)
        return sample

    def read_images(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """Read only the pixels, as NxHxWx3, without applying any transform."""
        images = np.empty((len(indices), self.settings.size, self.settings.size, 3), np.uint8)
        for index, image in zip(indices, images, strict=True):
            _, shards, shard, row_index = self._locate_face(index)
            shards.read_image(shard, shards.read_row(shard, row_index), image)
        return images

    def get_store(self, video_index: int) -> Store:
        return self.stores[self._store_of_video[video_index]]

    def read_rows(self, video_index: int) -> np.ndarray:
        """Read the `FACE_DTYPE` rows of a video's selected faces."""
        video = self.videos[video_index]
        first, end = self.video_of_face.searchsorted(np.array([video_index, video_index + 1], np.int32))
        return self.get_store(video_index).read_rows(video)[self._row_of_face[first:end] - video.first_row]

    @cached_property
    def labels(self) -> np.ndarray:
        """Each face's label, for samplers."""
        return self._video_labels[self.video_of_face]

    @cached_property
    def fingerprint(self) -> str:
        return compute_faces_fingerprint([store.settings for store in self.stores], self.videos)

    @cached_property
    def _landmark_columns(self) -> list[list[str]]:
        return [list(filter(store.has_column, ("mesh", "dlib81"))) for store in self.stores]

    def _read_dense_landmarks(self, video_index: int, shard: str, row_index: int) -> Sample:
        """`mesh` is included only if every store has it, because a batch requires uniform keys."""
        store_index = self._store_of_video.item(video_index)
        shards, names = self.stores[store_index].shards, self._landmark_columns[store_index]
        columns = {name: shards.read_column(shard, name, row_index)[0] for name in names}
        mesh = {"mesh": columns["mesh"]} if all("mesh" in n for n in self._landmark_columns) else {}
        points = columns["dlib81"][:68] if "dlib81" in columns else points_68(columns["mesh"])
        return {**mesh, "landmarks68": points}

    def _index_faces(self, altered_only: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return each face's index into `videos`, and its row index in that video's shard."""
        counts = self._arrays.face_counts
        starts = np.cumsum(counts) - counts
        offsets = self._arrays.first_rows - starts
        videos = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        rows = (np.arange(len(videos)) + offsets[videos]).astype(np.int32)
        is_selected = np.ones(len(videos), bool)
        is_mixed = self._arrays.map_kinds(lambda video: altered_only and is_partly_altered(video), bool)
        for video_index in np.flatnonzero(is_mixed).tolist():
            video, start = self.videos[video_index], starts[video_index]
            is_selected[start : start + video.face_count] = find_altered_faces(
                self.get_store(video_index), video
            )
        return videos[is_selected], rows[is_selected]

    def _locate_face(self, index: Any) -> tuple[int, Shards, str, int]:
        """Return a face's video index, shard reader, shard name and row index."""
        video = self.video_of_face.item(index := operator.index(index))
        shards = self.stores[self._store_of_video.item(video)].shards
        shard = self._arrays.shards[self._arrays.shard_numbers.item(video)]
        return video, shards, shard, self._row_of_face.item(index)


class RunDataset:
    """The clips of a store extracted with `run_length`: `FaceDataset` samples, stacked along a new first axis.

    `label`, `video` and `track` remain scalars. A clip with a missing face is skipped. A transform uses the same
    random parameters for all frames of a clip.

    Args:
        faces: The source of the frames, including its transforms.
        length: The number of frames per clip. The default is the store's `run_length`.
        alignment: `frame` aligns each frame independently, `smooth` filters that over time, and `fixed` uses its mean.
    """

    def __init__(self, faces: FaceDataset, length: int | None = None, alignment: str = "frame"):
        check_choice("alignment", alignment, ALIGNMENTS)
        self.faces, self.alignment = faces, alignment
        run_length = min(store.settings.run_length for store in faces.stores)
        self.length = length or run_length
        if run_length == 1 or not 0 < self.length <= run_length:
            contents = "single frames" if run_length == 1 else f"clips of {run_length} frames"
            remedy = f"Extract it with a `run_length` of {max(self.length, 2)} or more."
            raise InputError(f"`length` is {self.length}, but the store holds {contents}. {remedy}")
        starts: list[int] = []
        first_face = 0
        for video_index in range(len(faces.videos)):
            rows = faces.read_rows(video_index)
            starts += [first_face + start for start in find_clip_starts(rows, self.length)]
            first_face += len(rows)
        self._starts = np.array(starts, np.int64)
        self.video_of_clip, self.labels = faces.video_of_face[self._starts], faces.labels[self._starts]

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Sample:
        indices = self._starts[index] + np.arange(self.length)
        frames = stabilise_clip(list(map(self.faces.read, indices.tolist())), self.alignment)
        for transform in self.faces.transforms:
            frames = transform.apply_to_frames(frames)
        return _wrap_in_worker(stack_frames(frames))


def is_partly_altered(video: StoredVideo) -> bool:
    """Whether this is a fake that may have unaltered faces: of another person, or outside its `segments`."""
    return video.may_show_unaltered_faces or (video.label == FAKE and bool(video.segments))


def find_altered_faces(store: Store, video: StoredVideo) -> np.ndarray:
    """Return whether each face of a fake is known to be altered. With `segments`, that requires a timestamp."""
    is_altered = np.ones(video.face_count, bool)
    if video.may_show_unaltered_faces:
        is_altered &= np.isin(store.read_rows(video)["track"], video.altered)
    if video.segments and video.face_count:
        if "timestamp" not in store.shards.list_columns(video.shard) or video.is_images:
            return np.zeros_like(is_altered)
        seconds = store.shards.read_column(video.shard, "timestamp", video.first_row, video.face_count)[
            :, None
        ]
        starts, ends = np.array(video.segments, seconds.dtype).T  # rounded like the timestamps
        is_altered &= ((starts <= seconds) & (seconds < ends)).any(axis=1)
    return is_altered


def binarise_mask(mask: np.ndarray | None, size: int) -> np.ndarray:
    """Map a stored mask to 0 and 255, and None to zeros.

    Some FaceForensics++ masks are shaded renders of the face, in which any level above black means altered.
    """
    return np.zeros((size, size), np.uint8) if mask is None else (mask > MASK_NOISE_LEVEL) * np.uint8(255)


def _wrap_in_worker(sample: Any) -> Any:
    torch_data = sys.modules.get("torch.utils.data")  # reading must not import torch
    if torch_data is None or torch_data.get_worker_info() is None or type(sample) is not dict:
        return sample
    from .worker_batches import WorkerSample

    return WorkerSample(sample)


def _check_compatible(stores: Sequence[Store]) -> None:
    if not stores:
        raise InputError("`stores` is empty. Pass at least one store.")
    first = stores[0]
    for store in stores:
        if changes := first.settings.describe_crop_differences(
            store.settings, str(first.path), str(store.path)
        ):
            remedy = "Extract one again with the other's settings."
            raise InputError(f"The stores have different crop settings: {'; '.join(changes)}. {remedy}")
        if count := len(store.pending):
            remedy = "Rerun the command that made it."
            logger.warning("%s is unfinished: %d videos are missing. %s", store.path, count, remedy)


def _select_video_indices(store: Store, selection: Selection) -> np.ndarray:
    try:
        selection.check_videos(store.arrays.kinds)
    except InputError:
        selection.check_videos(store.videos)  # raises the same error, with counts of videos instead of kinds
    return np.flatnonzero(store.arrays.map_kinds(selection.includes_video, bool))


def _merge_videos(stores: Sequence[Store], selection: Selection) -> list[tuple[int, StoredVideo]]:
    """List each distinct video with its store's index. Stores can share videos, such as the FF++ originals."""
    entries = [
        (store_index, replace(video, split=video.splits.get(selection.scheme)))
        for store_index, store in enumerate(stores)
        for video in store.videos
    ]
    if len(stores) == 1:
        return entries
    first_seen: dict[tuple[str, str], tuple[Store, StoredVideo]] = {}
    merged: dict[object, tuple[int, StoredVideo]] = {}
    for store_index, video in entries:
        store = stores[store_index]
        first_store, first = first_seen.setdefault((video.id, video.digest), (store, video))
        if {first.label, video.label} == {REAL, FAKE}:
            raise InputError(
                f"{video.id} is {CLASS_NAMES[first.label]} in {first_store.path} and {CLASS_NAMES[video.label]} in "
                f"{store.path}. Rerun the command that made the outdated store."
            )
        if selection.splits and first.split and video.split and first.split != video.split:
            raise InputError(
                f"{video.id} is in {first.split} in {first_store.path} and in {video.split} in {store.path}, so they "
                f"would leak. Open them separately, with no `split`, or with a `scheme` other than {selection.scheme}."
            )
        key = (video.id, video.digest, video.distortions, store.settings.perturbation)
        if key not in merged or (video.split and not merged[key][1].split):
            merged[key] = (store_index, video)
    return list(merged.values())
