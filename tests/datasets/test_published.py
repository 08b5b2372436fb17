"""The published counts, on trees that are built from the datasets' lists."""

import json
from collections import Counter
from pathlib import Path

import pytest

from ffkit.datasets import count_leakage, scan_dataset
from tests.datasets.trees import (
    LISTS,
    METHODS,
    create_full_celebdf,
    create_full_deeperforensics,
    create_full_ffpp,
    generate_ffpp_paths,
    load_published_pairs,
    touch_files,
)
from tests.support import needs_shared, run_ffkit

pytestmark = [needs_shared, pytest.mark.usefixtures("default_roots")]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    create_full_ffpp(directory / "ffpp")
    create_full_celebdf(directory / "celebdf")
    create_full_deeperforensics(directory / "deeperforensics")
    return directory


@pytest.fixture
def default_roots(data_directory, monkeypatch):
    monkeypatch.setenv("FFKIT_DATA", str(data_directory))


def scan_json(*options):
    return json.loads(run_ffkit("scan", "--json", "--dataset", *options).stdout)


def get_splits(scan, scheme):
    return {(video.method, Path(video.id).stem): video.splits[scheme] for video in scan.videos}


def test_celebdf_counts_and_test_list():
    report = scan_json("celebdf")
    videos = report["videos"]
    assert Counter(video["label"] for video in videos) == {0: 890, 1: 5639}
    lines = (LISTS / "celebdf/List_of_testing_videos.txt").read_text().splitlines()
    published = {path: 1 - int(label) for label, path in map(str.split, lines)}
    assert {video["id"]: video["label"] for video in videos if video["split"] == "test"} == published
    assert Counter(published.values()) == {0: 178, 1: 340}
    assert len({video["id"] for video in videos}) == len(videos)
    assert report["leakage"][0]["fakes_with_target_in_training"] == 234
    assert not report["missing"] + report["empty"] + report["unlisted"] + report["notes"]


def test_celebdf_validation_is_a_tenth_by_target():
    videos = scan_dataset("celebdf").videos
    train, val = ({v.target for v in videos if v.splits["official"] == split} for split in ("train", "val"))
    assert not train & val
    assert 0.07 < len(val) / len(train | val) < 0.13


@pytest.mark.parametrize(("dataset", "methods"), [("ffpp", METHODS), ("faceshifter", ["FaceShifter"])])
def test_ffpp_counts(dataset, methods):
    counts = Counter((video["method"], video["split"]) for video in scan_json(dataset)["videos"])
    sizes = {"train": 720, "val": 140, "test": 140}
    assert counts == {(method, split): size for method in ("real", *methods) for split, size in sizes.items()}


def test_deeperforensics_uses_ffpp_reals(data_directory):
    videos = scan_dataset("deeperforensics").videos
    sizes = {"train": 703, "val": 96, "test": 201}
    assert Counter((v.label, v.splits["official"]) for v in videos) == {
        (label, split): size for label in (0, 1) for split, size in sizes.items()
    }
    assert not any("source_videos" in video.id or video.distortions for video in videos)
    assert {video.root for video in videos if video.label == 0} == {str(data_directory / "ffpp")}
    training_targets = {v.target for v in scan_dataset("ffpp").videos if v.splits["official"] != "test"}
    assert len(training_targets & {v.target for v in videos if v.splits["official"] == "test"}) == 171


def test_reals_have_the_distortions_of_their_fakes():
    scan = scan_dataset("deeperforensics", subset="end_to_end_mix_2_distortions")
    steps = {video.target: video.distortions for video in scan.videos if video.label == 0}
    assert steps["ffpp/000"] == (("saturation", 3), ("compression", 5))
    assert steps["ffpp/002"] == (("pixel", 1), ("block", 5))
    assert all(len(video.distortions) == (0 if video.label else 2) for video in scan.videos)
    celebdf_root = scan_dataset("deeperforensics", subset="end_to_end_mix_2_distortions", clean_reals=True)
    assert not any(video.distortions for video in celebdf_root.videos)
    assert len({"", scan.variant, celebdf_root.variant}) == 3


def test_originals_have_the_same_target_in_three_datasets():
    ffpp, faceshifter, deeper = (
        [video for video in scan_dataset(name).videos if video.label == 0]
        for name in ("ffpp", "faceshifter", "deeperforensics")
    )
    assert [(v.id, v.target, v.splits) for v in ffpp] == [(v.id, v.target, v.splits) for v in faceshifter]
    assert [(v.id, v.target) for v in ffpp] == [(v.id, v.target) for v in deeper]


@pytest.mark.parametrize("dataset", ["ffpp", "celebdf", "deeperforensics"])
def test_grouped_scheme_keeps_footage_in_one_split(dataset):
    videos = scan_dataset(dataset).videos
    assignments = {(video.target, video.splits["grouped"]) for video in videos}
    if dataset != "celebdf":
        assignments |= {(video.source, video.splits["grouped"]) for video in videos if video.source}
    assert len(assignments) == len(dict(assignments))
    counts = Counter(video.splits["grouped"] for video in videos)
    shares = {split: count / len(videos) for split, count in counts.items()}
    assert shares == pytest.approx({"train": 0.7, "val": 0.1, "test": 0.2}, abs=0.06)


def test_paper_scheme_counts():
    videos = [video for video in scan_dataset("ffpp", methods=["FaceSwap"]).videos if video.splits["paper"]]
    assert Counter((v.label, v.splits["paper"] == "test") for v in videos) == {
        (label, is_test): 300 if is_test else 700 for label in (0, 1) for is_test in (False, True)
    }
    assert count_leakage(videos, "paper").fakes_with_target_in_training == pytest.approx(210, abs=20)
    celeb = Counter(v.id.split("/")[0] for v in scan_dataset("celebdf").videos if v.splits["paper"])
    assert celeb == {"Celeb-real": 590, "Celeb-synthesis": 1000}


def test_ffpp_splits_are_independent_of_compression_method_and_download(tmp_path):
    pairs = [pair for split in load_published_pairs().values() for pair in split[::7]]
    root = touch_files(tmp_path / "part", generate_ffpp_paths(pairs, "c40", ["FaceSwap"]))
    full, without_lists = scan_dataset("ffpp"), scan_dataset("ffpp", root, compression="c40")
    part = scan_dataset("ffpp", root, compression="c40", splits_dir=LISTS / "ffpp/splits")
    one_method = scan_dataset("ffpp", methods=["face2face"])
    for scheme in ("official", "grouped", "paper"):
        assert get_splits(part, scheme).items() < get_splits(full, scheme).items()
        assert get_splits(one_method, scheme).items() < get_splits(full, scheme).items()
    assert get_splits(without_lists, "grouped") == get_splits(part, "grouped")


def test_celebdf_splits_are_independent_of_download(tmp_path):
    full = scan_dataset("celebdf")
    root = touch_files(tmp_path / "part", [video.id for video in full.videos[::9]])
    part = scan_dataset("celebdf", root, splits_dir=LISTS / "celebdf")
    for scheme in ("official", "grouped", "paper"):
        in_full = get_splits(full, scheme)
        assert all(in_full[name] in (split, None) for name, split in get_splits(part, scheme).items())
    assert get_splits(scan_dataset("celebdf", split_seed=1), "grouped") != get_splits(full, "grouped")
