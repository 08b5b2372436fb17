"""Matching by frame hashes, on synthetic hashes whose groups are known."""

from pathlib import Path

import numpy as np

from ffkit.statistics.footage import Footage, find_comparable, group_footage, match_footage


def draw_hashes(rng, *shape):
    bits = rng.random((*shape, 256)) < 0.5
    bits[..., 0] = False
    return np.packbits(bits, axis=-1)


def flip_bits(rng, hashes, expected_count):
    is_flipped = rng.random((*hashes.shape[:-1], 256)) < expected_count / 256
    is_flipped[..., 0] = False
    return hashes ^ np.packbits(is_flipped, axis=-1)


def test_noisy_and_trimmed_copies_match_their_originals_only():
    rng = np.random.default_rng(0)
    originals = draw_hashes(rng, 500, 8)
    copies = [*flip_bits(rng, originals[:200], 28), *flip_bits(rng, originals[200:400, 2:5], 16)]
    unrelated = list(draw_hashes(rng, 100, 8))
    Footage.from_videos(originals).save(Path("footage.npz"))
    reference, queries = Footage.load(Path("footage.npz")), Footage.from_videos(copies + unrelated)
    assert match_footage(reference, queries).tolist() == [*range(400), *[-1] * 100]
    groups = group_footage(Footage.concatenate([reference, queries]))
    assert groups.tolist() == [*range(500), *range(400), *range(900, 1000)]


def test_shared_title_card_merges_nothing():
    rng = np.random.default_rng(0)
    videos, card = draw_hashes(rng, 20, 8), draw_hashes(rng, 1)
    videos[:, :4] = card
    assert group_footage(Footage.from_videos([*videos, card])).tolist() == list(range(21))
    assert (match_footage(Footage.from_videos(videos[:10]), Footage.from_videos(videos[10:])) == -1).all()


def test_crops_and_unhashed_videos_are_not_comparable_with_frames():
    frames = draw_hashes(np.random.default_rng(0), 2)
    crops = frames.copy()
    crops[:, 0] |= 0x80
    reference, queries = Footage.from_videos([frames]), Footage.from_videos([frames, crops, frames * 0])
    assert match_footage(reference, queries).tolist() == [0, -1, -1]
    assert find_comparable(reference, queries).tolist() == [True, False, False]
    assert not find_comparable(Footage.from_videos([frames, frames[:0]]), queries).any()
