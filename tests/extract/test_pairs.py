"""Real/fake pairs, compared with a sequential decode of the original."""

import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from ffkit import FaceDataset, Store
from ffkit.core.errors import InputError
from ffkit.extract import extract_pairs
from ffkit.store import PairDataset
from tests.support import run_ffkit
from tests.videos import decode_sequentially, load_portrait, render_scene, write_video

FRAMES = 8


def run_extract(root, store):
    run_ffkit("extract", "--dataset", "folder", "--root", root, "--out", store, "--frames", 6, "--size", 96)


@pytest.fixture(scope="module")
def paired(tmp_path_factory):
    root = tmp_path_factory.mktemp("pairs") / "videos"
    altered = load_portrait().copy()
    altered[190:260, 160:240, 2] //= 2
    real, fake = (
        [render_scene((170 + 12 * n, 135, 200, face)) for n in range(FRAMES)]
        for face in (load_portrait(), altered)
    )
    fakes = {
        "same": fake,
        "trimmed": [frame[:, 16:-16] for frame in fake],
        "rewound": fake + fake[-3::-1],
        "late": fake[3:],
    }
    write_video(root / "real.mp4", real, crf="12")
    rows = ["path,label,split,group", "real.mp4,real,train,one"]
    for name, frames in fakes.items():
        write_video(root / f"{name}.mp4", frames, crf="12")
        rows.append(f"{name}.mp4,fake,train,one")
    (root / "videos.csv").write_text("\n".join(rows))
    run_extract(root, root.parent / "store")
    extract_pairs(root.parent / "store")
    return root, root.parent / "store"


def test_pair_is_same_frame_of_original_under_fake_affine(paired):
    root, store = paired
    original, pairs = decode_sequentially(root / "real.mp4"), list(PairDataset(store, "train"))
    original_indices = [*range(FRAMES), *range(FRAMES - 3, -1, -1)]
    for pair in pairs:
        frame = original[original_indices[pair["frame"]]]
        frame = frame[:, 16:-16] if pair["video"] == "trimmed.mp4" else frame
        expected = cv2.warpAffine(frame, pair["affine"], (96, 96))
        assert np.abs(expected.astype(int) - pair["original"]).mean() < 1
        assert pair["label"] == 1 and cv2.absdiff(pair["image"], pair["original"]).max() > 20
    videos = [pair["video"] for pair in pairs]
    assert {video: videos.count(video) for video in videos} == {
        "same.mp4": 6,
        "trimmed.mp4": 6,
        "rewound.mp4": 6,
    }


def test_pairs_are_extracted_once_and_labelled_real(paired):
    _, store = paired
    before = sorted((store / "pairs").glob("*.h5"))
    extract_pairs(store)
    assert sorted((store / "pairs").glob("*.h5")) == before
    assert set(FaceDataset(store / "pairs").labels) == {0}
    assert len(Store(store).videos) == 5
    run_ffkit("verify", store)


def test_original_in_another_split_is_excluded(paired):
    root, store = (shutil.copytree(directory, Path(directory.name)) for directory in paired)
    table = root / "videos.csv"
    table.write_text(table.read_text().replace("real,train", "real,test"))
    run_extract(root, store)
    assert len(PairDataset(store)) == 18
    with pytest.raises(InputError, match="would not apply to"):
        PairDataset(store, sample_transform=dict)
    with pytest.raises(InputError, match="has a stored pair"):
        PairDataset(store, "train")


def test_changed_fake_does_not_get_stale_pairs(paired):
    root, store = (shutil.copytree(directory, Path(directory.name)) for directory in paired)
    write_video(root / "same.mp4", decode_sequentially(root / "late.mp4"))
    run_extract(root, store)
    with pytest.raises(InputError, match="stale"):
        PairDataset(store)
    extract_pairs(store)
    assert {pair["video"] for pair in PairDataset(store)} == {"trimmed.mp4", "rewound.mp4"}


def test_pairs_of_read_only_store_go_to_cache(paired, monkeypatch):
    store = shutil.copytree(paired[1], Path("store"), ignore=shutil.ignore_patterns("pairs"))
    files, check_access = sorted(store.rglob("*")), os.access  # permissions do not bind the root user
    monkeypatch.setattr(os, "access", lambda path, mode, **_: path != store and check_access(path, mode))
    assert Path(".cache").resolve() in extract_pairs(store).path.parents
    assert (len(PairDataset(store)), sorted(store.rglob("*"))) == (18, files)


def test_pairs_option_names_missing_originals_and_accepts_their_root(paired):
    root = shutil.copytree(paired[0], Path("videos"))
    shutil.copytree(paired[1], "store", ignore=shutil.ignore_patterns("pairs"))
    run_extract(root, "store")
    root.rename("moved")
    assert (
        "real.mp4, are not on this machine"
        in run_ffkit("extract", "--pairs", "--out", "store", status=2).stderr
    )
    run_ffkit("extract", "--pairs", "--out", "store", "--root", "moved")
    shutil.rmtree("moved")
    Path("store").rename("copy")
    assert len(PairDataset("copy", "train")) == 18
