"""Determine what test videos share with a detector's training set.

"Training" includes the val split throughout, because validation also influences a model.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Protocol, Self

import numpy as np
from msgspec import Struct

from ffkit.core.records import VideoRecord

from .footage import HASH_BYTES, Footage, find_comparable, match_footage

_CUSTOM_DATASET = "folder"


class HashedVideo(Protocol):
    """The attributes of a stored video that this module reads."""

    @property
    def id(self) -> str: ...
    @property
    def dataset(self) -> str: ...
    @property
    def target(self) -> str: ...
    @property
    def group_known(self) -> bool: ...
    @property
    def has_named_group(self) -> bool: ...
    @property
    def splits(self) -> dict[str, str | None]: ...
    @property
    def drawn_among(self) -> tuple[str, ...]: ...
    @property
    def digest(self) -> str: ...
    @property
    def face_count(self) -> int: ...


def get_dataset_identity(video: VideoRecord | HashedVideo) -> str:
    """Return the dataset's name or, since custom datasets share one, its target prefix: `folder-3f2a9c01`."""
    prefix, slash, _ = video.target.partition("/")
    return prefix if video.dataset == _CUSTOM_DATASET and slash else video.dataset


def is_published_test_video(video: HashedVideo, scheme: str) -> bool:
    """Whether a dataset's lists, or the SFDT paper's protocol, assign the video to the test split."""
    is_listed = video.dataset != _CUSTOM_DATASET and "test" not in video.drawn_among
    return video.splits.get(scheme) == "test" and (scheme == "paper" or (scheme == "official" and is_listed))


class TrainingSet(Struct, frozen=True, kw_only=True):
    """A run's record of its training and validation videos."""

    datasets: frozenset[str]
    digests: frozenset[str]
    """Content hashes, which match a renamed copy but not a different video with the same name."""
    targets: frozenset[str]
    frame_hashes: frozenset[bytes] = frozenset([b""])
    """Each video's concatenated frame hashes. An empty entry means that some videos have none."""

    @classmethod
    def from_videos(cls, videos: Sequence[HashedVideo], footage: Footage | None = None) -> Self:
        """Record `videos`, of which `footage` has the hashes. Without it, only copies and names are recognised."""
        hashes = [b""] * len(videos)
        if footage is not None:
            hashes = [part.tobytes() for part in np.split(footage.hashes, np.cumsum(footage.counts))[:-1]]
        return cls(
            datasets=frozenset(video.dataset for video in videos),
            digests=frozenset(video.digest for video in videos if video.digest),
            targets=frozenset(video.target for video in videos if video.target),
            frame_hashes=frozenset(
                entry for entry, video in zip(hashes, videos, strict=True) if video.face_count
            ),
        )

    def union(self, *others: "TrainingSet") -> Self:
        """Return the record of a detector that has seen all of these sets."""
        return type(self)(
            **{
                name: getattr(self, name).union(*(getattr(other, name) for other in others))
                for name in self.__struct_fields__
            }
        )

    def decode_footage(self) -> Footage:
        return Footage.from_videos(
            np.frombuffer(entry, np.uint8).reshape(-1, HASH_BYTES) for entry in sorted(self.frame_hashes)
        )


class Overlap(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The overlap between a run's training videos and its test videos."""

    trained_on: int
    """Test videos that are in the training set."""
    target_trained_on: int
    """Other test videos whose footage is in the training set, by its frame hashes or its target."""
    left_out: int
    """How many of these two kinds are excluded from the metrics."""
    unknown: int = 0
    """Other test videos, whose overlap cannot be determined."""

    def __str__(self) -> str:
        total = self.trained_on + self.target_trained_on
        unknown = f" Overlap with training is unknown for {self.unknown:,} videos, for lack of comparable frame hashes."
        if not total and self.unknown:
            return f"None of these files is one that the detector trained on.{unknown}"
        if not total:
            return "The detector did not train on any of these videos, nor on their footage."
        return (
            f"The detector trained on {self.trained_on:,} of these videos, and on the footage of "
            f"{self.target_trained_on:,} more. Of those {total:,}, the metrics exclude {self.left_out:,} and "
            f"include {total - self.left_out:,}.{unknown if self.unknown else ''}"
        )


class OverlapChecker:
    """Determines which stored videos overlap with a run's training set, and which to exclude from its test.

    Args:
        training_set: The run's record.
        videos: The stores' videos in all splits, because a training video among them identifies its group.
        footage: The frame hashes of `videos`.
    """

    def __init__(self, training_set: TrainingSet, videos: Sequence[HashedVideo], footage: Footage):
        self._digests, self._datasets = training_set.digests, training_set.datasets
        self._prefixes = set(_group_by_prefix(training_set.targets))
        self._drawn_identities = {get_dataset_identity(v) for v in videos if "test" in v.drawn_among}
        training_footage = training_set.decode_footage()
        matched = list(compress(videos, match_footage(training_footage, footage) >= 0))
        self._matched_keys = set(map(_get_key, matched))
        self._compared_keys = set(map(_get_key, compress(videos, find_comparable(training_footage, footage))))
        self._duplicates = duplicates = [video for video in videos if video.digest in self._digests]
        seen = [*duplicates, *filter(_has_listed_group, matched)]
        self._targets = {*training_set.targets, *(video.target for video in seen)} - {""}
        self._identities = set(self._datasets - {_CUSTOM_DATASET})
        if _CUSTOM_DATASET not in self._datasets:
            return
        trained = _group_by_prefix(t for t in training_set.targets if t.startswith(_CUSTOM_DATASET))
        self._identities.update(trained)
        # A custom dataset with another prefix is the same dataset if it contains most of the training targets.
        stored = _group_by_prefix(video.target for video in duplicates if video.dataset == _CUSTOM_DATASET)
        for prefix, stored_names in stored.items():
            for names in trained.values():
                if 2 * len(stored_names & names) > len(names):
                    self._identities.add(prefix)
                    self._targets.update(f"{prefix}/{name}" for name in names)

    def is_training_dataset(self, video: HashedVideo) -> bool:
        return get_dataset_identity(video) in self._identities

    def is_split_unused(self, video: HashedVideo) -> bool:
        """Whether ffkit drew the splits of the video's dataset, and the detector trained on none of them."""
        return get_dataset_identity(video) in self._drawn_identities and not self.is_training_dataset(video)

    def has_overlap(self, video: HashedVideo) -> bool:
        """Whether the video or its footage is in the training set."""
        return (
            video.digest in self._digests
            or video.target in self._targets
            or _get_key(video) in self._matched_keys
        )

    def create_exclusion_predicate(self, split: str, scheme: str) -> Callable[[HashedVideo, str], bool]:
        """Create a predicate for whether a video is excluded under the rule `auto`, `keep` or `drop`.

        Args:
            split: The split that is evaluated, or `all`.
            scheme: The scheme that defines it.
        """
        # A training video in the test split shows that its group changed splits, so the whole group is excluded.
        moved = {video.target for video in self._duplicates if video.splits.get(scheme) == "test"} - {""}

        def is_excluded(video: HashedVideo, rule: str) -> bool:
            if rule == "auto" and self.is_training_dataset(video):
                if split in ("train", "val"):  # the training videos were requested by name
                    return False
                if split == "test" and is_published_test_video(video, scheme):
                    # A published split keeps its shared footage, but a training video is never a test video.
                    return video.digest in self._digests or video.target in moved
            return rule != "keep" and self.has_overlap(video)

        return is_excluded

    def count_overlap(self, videos: Sequence[HashedVideo], *, excluded_count: int) -> Overlap:
        trained_on = sum(video.digest in self._digests for video in videos)
        return Overlap(
            trained_on=trained_on,
            target_trained_on=sum(map(self.has_overlap, videos)) - trained_on,
            left_out=excluded_count,
            unknown=sum(
                not self._is_checked(video) and not self.has_overlap(video)
                for video in videos
                if video.face_count
            ),
        )

    def _is_checked(self, video: HashedVideo) -> bool:
        """Without frame hashes, targets can be compared only within one dataset and those derived from it."""
        if not self._datasets or _get_key(video) in self._compared_keys:
            return True
        prefix = video.target.partition("/")[0]
        return (
            _has_listed_group(video)
            and self._prefixes <= {prefix}
            and self._datasets <= {video.dataset, prefix}
        )


def _has_listed_group(video: HashedVideo) -> bool:
    """Whether its dataset defines its target. The file names of a custom dataset may match by chance."""
    return video.group_known and (video.dataset != _CUSTOM_DATASET or video.has_named_group)


def _get_key(video: HashedVideo) -> tuple[str, str]:
    return video.id, video.digest


def _group_by_prefix(targets: Iterable[str]) -> dict[str, set[str]]:
    names = defaultdict(set)
    for prefix, _, name in (target.partition("/") for target in targets):
        names[prefix].add(name)
    return names
