"""Finds the videos that show the same footage, by perceptual hashes of their frames.

A video is contained in another if most of its frames are near one of the other's, so a shared intro is no match.
Candidate pairs are neighbours in `_SORT_COUNT` random sort orders, which takes O(n log n) for n hashes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Self

import numpy as np

HASH_BYTES = 32
"""The first bit marks the hash of an imported face crop, and the other 255 are DCT signs. All zeros means no hash."""
_MAX_DISTANCE = 48
"""In bits. Copies and fakes differ from their original by up to 32, and different people before one backdrop by 72."""
_CROP_FLAG = 0x80
_MAX_HASHES_PER_VIDEO = 32
_MAX_CONTAINER_COUNT = 3
"""An image that occurs in more groups than this, such as a title card, does not merge them."""
_SORT_COUNT = 64
_BATCH_SIZE = 1 << 18


@dataclass(frozen=True, eq=False)
class Footage:
    """The frame hashes of a sequence of videos."""

    hashes: np.ndarray
    """uint8, with `HASH_BYTES` columns, in video order."""
    counts: np.ndarray
    """The number of hashes of each video. It is 0 if the video's footage is unknown."""

    @classmethod
    def from_videos(cls, videos: Iterable[np.ndarray]) -> Self:
        """Build from one array of hashes per video."""
        content, counts = bytearray(), []
        for hashes in videos:
            hashes = hashes[hashes.any(axis=1)]
            if len(hashes) > _MAX_HASHES_PER_VIDEO:
                hashes = hashes[np.linspace(0, len(hashes) - 1, _MAX_HASHES_PER_VIDEO, dtype=int)]
            content += hashes.tobytes()
            counts.append(len(hashes))
        return cls(np.frombuffer(content, np.uint8).reshape(-1, HASH_BYTES), np.array(counts, np.int64))

    @classmethod
    def concatenate(cls, parts: Iterable["Footage"]) -> Self:
        parts = [cls.from_videos([]), *parts]
        return cls(np.concatenate([p.hashes for p in parts]), np.concatenate([p.counts for p in parts]))

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as arrays:
            return cls(arrays["hashes"], arrays["counts"])

    def save(self, file: Path | IO[bytes]) -> None:
        np.savez(file, hashes=self.hashes, counts=self.counts)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts

    @cached_property
    def video_indices(self) -> np.ndarray:
        """The video of each hash."""
        return np.repeat(np.arange(len(self.counts), dtype=np.int32), self.counts)

    @cached_property
    def has_whole_frames(self) -> np.ndarray:
        """Whether each video has hashes, and they are not those of imported face crops."""
        has_whole_frames = np.zeros(len(self.counts), bool)
        has_whole_frames[self.video_indices] = self.hashes[:, 0] < _CROP_FLAG
        return has_whole_frames


def group_footage(footage: Footage) -> np.ndarray:
    """Return, for each video, the lowest index among the videos that are connected to it by shared footage."""
    groups, containments = np.arange(len(footage.counts)), [np.zeros((2, 0), np.int64)]
    for order in _generate_sort_orders(footage):
        pairs = _select_near_pairs(footage, order[:-1], order[1:])
        pairs = _deduplicate_pairs(np.sort(pairs[:, groups[pairs[0]] != groups[pairs[1]]], axis=0))
        is_first_contained, is_second_contained = _check_containment(footage, pairs)
        groups = _merge_groups(groups, pairs[:, is_first_contained & is_second_contained])
        containments += [pairs[:, is_first_contained], pairs[::-1, is_second_contained]]
    pairs = _deduplicate_pairs(groups[np.hstack(containments)])
    pairs = pairs[:, pairs[0] != pairs[1]]
    return _merge_groups(groups, pairs[:, np.bincount(pairs[0])[pairs[0]] <= _MAX_CONTAINER_COUNT])


def match_footage(reference: Footage, queries: Footage) -> np.ndarray:
    """Return, for each video of `queries`, the index of a video of `reference` with the same footage, or -1."""
    footage, reference_count = Footage.concatenate([reference, queries]), len(reference.counts)
    matches = np.full(len(footage.counts), -1)
    for order in _generate_sort_orders(footage) if len(reference.hashes) else ():
        is_reference = order < len(reference.hashes)
        reference_rows, query_rows = order[is_reference], order[~is_reference]
        is_unmatched = matches[footage.video_indices[query_rows]] < 0
        successors = np.cumsum(is_reference)[~is_reference][is_unmatched]
        neighbours = reference_rows.take(np.concatenate([successors - 1, successors]), mode="clip")
        pairs = _select_near_pairs(footage, neighbours, np.tile(query_rows[is_unmatched], 2))
        pairs = _deduplicate_pairs(pairs)
        reference_indices, query_indices = pairs[:, _check_containment(footage, pairs).any(axis=0)]
        matches[query_indices] = reference_indices
    return matches[reference_count:]


def find_comparable(reference: Footage, queries: Footage) -> np.ndarray:
    """Return whether each video of `queries` can be compared with every video of `reference`.

    Only then does the absence of a match show that there is no overlap. Face crops never qualify: they match no
    whole frame, and a fake's crop often differs too much from its original's.
    """
    return queries.has_whole_frames & reference.has_whole_frames.all()


def _generate_sort_orders(footage: Footage) -> Iterator[np.ndarray]:
    """Yield the hash indices, sorted by four random bytes each time. Near hashes are adjacent in some orders."""
    rng = np.random.RandomState(0)  # its stream is fixed across NumPy versions
    keys = np.empty(len(footage.hashes), "<u8")
    for _ in range(_SORT_COUNT):
        # The low half holds the index, multiplied modulo 2**32 so that equal keys get another order each time.
        multiplier = 2 * int(rng.randint(1 << 31)) + 1
        keys[:] = np.arange(len(keys), dtype=np.uint32) * np.uint32(multiplier)
        keys.view(np.uint8).reshape(-1, 8)[:, 4:] = footage.hashes[:, rng.permutation(HASH_BYTES)[:4]]
        keys.sort()
        yield keys.astype(np.uint32) * np.uint32(pow(multiplier, -1, 1 << 32))


def _check_near(footage: Footage, first_rows: np.ndarray, second_rows: np.ndarray) -> np.ndarray:
    """Return whether the hashes at two broadcastable index arrays are of one kind and within `_MAX_DISTANCE`."""
    words = footage.hashes.view("<u8")
    first, second = words.take(first_rows, axis=0), words.take(second_rows, axis=0)
    distances = sum(
        (np.bitwise_count(first[..., n] ^ second[..., n]) for n in range(words.shape[1])), np.int16(0)
    )
    return (distances <= _MAX_DISTANCE) & (first[..., 0] & _CROP_FLAG == second[..., 0] & _CROP_FLAG)


def _select_near_pairs(footage: Footage, first_rows: np.ndarray, second_rows: np.ndarray) -> np.ndarray:
    """Return the video indices, as 2 x N, of the pairs of hashes that are near."""
    is_near = np.empty(len(first_rows), bool)
    for start in range(0, len(is_near), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        is_near[batch] = _check_near(footage, first_rows[batch], second_rows[batch])
    return footage.video_indices[np.stack([first_rows[is_near], second_rows[is_near]])]


def _deduplicate_pairs(pairs: np.ndarray) -> np.ndarray:
    return np.stack(np.divmod(np.unique(pairs[0].astype(np.int64) << 32 | pairs[1]), 1 << 32))


def _check_containment(footage: Footage, pairs: np.ndarray) -> np.ndarray:
    """Return, in the shape of `pairs`, whether each video is contained in the other of its pair."""
    is_contained, counts = np.zeros(pairs.shape, bool), footage.counts[pairs]
    for first_count, second_count in _deduplicate_pairs(counts).T:
        (indices,) = np.nonzero((counts[0] == first_count) & (counts[1] == second_count))
        for batch in np.array_split(indices, 1 + len(indices) * first_count * second_count // _BATCH_SIZE):
            first_starts, second_starts = footage.starts[pairs[:, batch, None, None]]
            is_near = _check_near(
                footage,
                first_starts + np.arange(first_count)[:, None],
                second_starts + np.arange(second_count),
            )
            is_contained[:, batch] = [is_near.any(axis).mean(axis=1) > 0.5 for axis in (2, 1)]
    return is_contained


def _merge_groups(groups: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Merge the groups of each pair, by vectorised union-find. A group is named by its lowest index."""
    while (roots := np.sort(groups[pairs], axis=0)).size and (roots[0] != roots[1]).any():
        np.minimum.at(groups, roots[1], roots[0])
        while ((grandparents := groups[groups]) != groups).any():
            groups = grandparents
    return groups
