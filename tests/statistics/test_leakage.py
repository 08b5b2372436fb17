"""Counting the overlap between test videos and training videos."""

import numpy as np
import pytest
from hypothesis import given
from msgspec.structs import replace

from ffkit.statistics.footage import Footage
from ffkit.statistics.leakage import Overlap, OverlapChecker, TrainingSet
from ffkit.statistics.split_leakage import count_leakage
from tests.datasets.trees import RECORD_ROWS, create_records
from tests.stores import make_synthetic_video

NO_HASHES = np.zeros((0, 32), np.uint8)


@given(RECORD_ROWS)
def test_leakage_equals_pairwise_comparison(rows):
    videos = create_records(rows)
    training = [video for video in videos if video.splits["official"] in ("train", "val")]
    test = [video for video in videos if video.splits["official"] == "test"]
    leakage = count_leakage(videos, "official")
    assert leakage.videos_sharing_target == sum(
        any(v.target in (t.target, t.source) for t in training) for v in test
    )
    assert leakage.fakes_with_target_in_training == sum(
        any((v.label, t.label, v.target) == (1, 0, t.target) for t in training) for v in test
    )


def create_video(digest, target, dataset="ffpp", **fields):
    video = make_synthetic_video(
        digest, split="test", dataset=dataset, digest=digest, target=target, **fields
    ).video
    return replace(video, face_count=4)


def create_checker(training, videos):
    return OverlapChecker(
        TrainingSet.from_videos(training), videos, Footage.from_videos([NO_HASHES] * len(videos))
    )


def test_shared_target_is_excluded_only_from_another_dataset():
    training = create_video("a", "ffpp/0", splits={"official": "train"})
    shared, unrelated = create_video("b", "ffpp/0"), create_video("c", "ffpp/1")
    external = create_video("d", "ffpp/0", "faceshifter")
    videos = [shared, unrelated, external]
    guard = create_checker([training], [training, *videos])
    is_excluded = guard.create_exclusion_predicate("test", "official")
    assert {rule: [is_excluded(video, rule) for video in videos] for rule in ("auto", "keep", "drop")} == {
        "auto": [False, False, True],
        "keep": [False, False, False],
        "drop": [True, False, True],
    }
    assert guard.count_overlap([training, *videos], excluded_count=1) == Overlap(
        trained_on=1, target_trained_on=2, left_out=1
    )


@pytest.mark.parametrize(
    ("dataset", "fields", "split", "scheme", "expected"),
    [
        ("ffpp", {}, "test", "official", False),
        ("folder", {}, "test", "paper", False),
        ("ffpp", {}, "all", "official", True),
        ("ffpp", {}, "test", "grouped", True),
        ("ffpp", {"drawn_among": ("train", "val", "test")}, "test", "official", True),
        ("folder", {}, "test", "official", True),
    ],
)
def test_only_published_split_keeps_shared_footage(dataset, fields, split, scheme, expected):
    training, video = (
        create_video("a", f"{dataset}/0", dataset),
        create_video("b", f"{dataset}/0", dataset, **fields),
    )
    assert (
        create_checker([training], [video]).create_exclusion_predicate(split, scheme)(video, "auto")
        is expected
    )


@pytest.mark.parametrize(
    ("dataset", "target", "expected"),
    [
        ("folder", "folder-1/0", 1),
        ("ffpp_c40", "ffpp_c40/1", 1),
        ("faceshifter", "ffpp/1", 0),
        ("ffpp", "ffpp/1", 0),
    ],
)
def test_overlap_without_hashes_is_known_only_for_shared_target_names(dataset, target, expected):
    videos = [create_video("b", target, dataset)]
    overlap = create_checker([create_video("a", "ffpp/0")], videos).count_overlap(videos, excluded_count=0)
    assert overlap.unknown == expected and ("nor on their footage" in str(overlap)) is not bool(expected)


def test_union_contains_both_training_sets():
    videos = [create_video("a", "ffpp/0"), create_video("b", "celebdf/0", "celebdf")]
    hashes = np.random.default_rng(0).integers(1, 128, (2, 3, 32), np.uint8)
    first, second = (
        TrainingSet.from_videos([v], Footage.from_videos([h])) for v, h in zip(videos, hashes, strict=True)
    )
    assert first.union(second) == TrainingSet.from_videos(videos, Footage.from_videos(hashes))
