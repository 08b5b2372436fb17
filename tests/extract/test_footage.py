"""Drawn splits follow what videos show, whatever their names, and however the extraction is divided."""

import shutil
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
import pytest

from ffkit import Store
from ffkit.core.errors import InputError
from ffkit.extract.frame_hashes import compute_frame_hash
from ffkit.media import Frame
from ffkit.statistics.footage import Footage, group_footage
from sfdt_model.stores import open_stores
from tests.support import run_ffkit
from tests.videos import render_scene, write_video

SCENE_COUNT = 7
FAKE_OFFSET = 3


def run_extract(root, store, *options):
    options = ("--frames", 4, "--size", 32, "--workers", 1, *options)
    return run_ffkit("extract", "--dataset", "folder", "--root", root, "--out", store, *options)


def render_frame(scene, shift=0):
    return render_scene((160 + shift, 90, 100), width=320, height=180, scene=scene)


def write_clip(path, scene, *, size=(320, 180), crf="20"):
    """Every clip starts with the same title card, which shows a face."""
    frames = [render_frame(99), *(render_frame(scene, shift) for shift in range(3))]
    write_video(Path(path), [cv2.resize(frame, size) for frame in frames], crf=crf)


def read_listings(store):
    return {video.id: (video.target, video.original, video.splits) for video in Store(store).videos}


@pytest.fixture(scope="module")
def numbered_apart(tmp_path_factory):
    """`fake_N` shows the footage of `real_{N + FAKE_OFFSET}`, and `copy.mp4` is `real_0`, rescaled and recompressed."""
    root = tmp_path_factory.mktemp("footage") / "videos"
    for index in range(SCENE_COUNT):
        write_clip(root / f"real/real_{index}.mp4", index)
        write_clip(root / f"fake/fake_{index}.mp4", (index + FAKE_OFFSET) % SCENE_COUNT, crf="28")
    write_clip(root / "real/copy.mp4", 0, size=(240, 136), crf="38")
    run_extract(root, root.parent / "store")
    return root, root.parent / "store"


def test_splits_follow_footage_and_not_names(numbered_apart):
    listings = read_listings(numbered_apart[1])
    for index in range(SCENE_COUNT):
        real_index = (index + FAKE_OFFSET) % SCENE_COUNT
        target, original, splits = listings[f"fake/fake_{index}.mp4"]
        real_target, _, real_splits = listings[f"real/real_{real_index}.mp4"]
        assert (target, splits["official"]) == (real_target, real_splits["official"])
        assert splits["grouped"] == real_splits["grouped"]
        assert original == (f"real/real_{real_index}.mp4" if real_index else None)  # scene 0 has two reals
    assert listings["real/copy.mp4"][0] == listings["real/real_0.mp4"][0]
    assert len({target for target, *_ in listings.values()}) == SCENE_COUNT
    assert {splits["official"] for *_, splits in listings.values()} == {"train", "val", "test"}


def test_parts_give_same_store_and_unfinished_store_is_refused(numbered_apart):
    root, store = numbered_apart
    run_extract(root, "my store", "--part", "2/2")
    with pytest.raises(InputError, match=r"videos are missing.*`ffkit extract --out 'my store'`"):
        open_stores("my store")
    assert "is unfinished" in run_ffkit("perturb", "my store", "--kind", "blur", status=2).stderr
    shutil.copytree("my store", "abandoned")
    run_ffkit("extract", "--out", "abandoned", "--drop-pending")
    assert 0 < len(open_stores("abandoned")[0].videos) < len(Store(store).videos)
    run_extract(root, "my store", "--part", "1/2")
    assert read_listings("my store") == read_listings(store)
    assert open_stores("my store")[0].fingerprint == Store(store).fingerprint


def test_rerun_moves_no_video_and_new_copy_joins_its_footage(numbered_apart):
    root, store = (shutil.copytree(directory, Path(directory.name)) for directory in numbered_apart)
    before = read_listings(store)
    test_id = next(i for i, (*_, splits) in before.items() if "real_" in i and splits["official"] == "test")
    scene = int(test_id[-5])
    write_clip(root / f"fake/{(scene + 1) % SCENE_COUNT}_new.mp4", scene, crf="33")
    run_extract(root, store)
    after = read_listings(store)
    assert after.items() > before.items()
    assert after[f"fake/{(scene + 1) % SCENE_COUNT}_new.mp4"][2]["official"] == "test"


def test_store_and_copy_without_hashes_gain_them_where_videos_exist(numbered_apart):
    root, store = (shutil.copytree(directory, Path(directory.name)) for directory in numbered_apart)
    commands = [
        ("extract", "--out", store, "--root", root),
        ("perturb", store, "--kind", "blur", "--out", "blurred"),
    ]

    def update_and_read_footage():
        for command in commands:
            run_ffkit(*command, "--workers", 1)
        return [opened.read_footage(opened.videos) for opened in map(Store, (store, "blurred"))]

    expected, _ = update_and_read_footage()
    fingerprint = Store(store).fingerprint
    for path in Path().glob("*/*.frame_hash.npy"):
        path.unlink()
    (root / "real/copy.mp4").rename("copy.mp4")
    for footage in update_and_read_footage():
        assert footage.counts.tolist() == [4] * SCENE_COUNT + [0] + [4] * SCENE_COUNT
    Path("copy.mp4").rename(root / "real/copy.mp4")
    for footage in update_and_read_footage():
        assert np.array_equal(footage.hashes, expected.hashes)
    assert Store(store).fingerprint == fingerprint


@pytest.mark.parametrize("options", [(), ("--crop", "none")])
def test_stills_of_one_video_share_a_split_under_any_names(options):
    scenes = {f"{('real', 'fake')[n % 6 % 2]}/{chr(97 + n)}.png": n % 6 for n in range(18)}
    for index, (name, scene) in enumerate(scenes.items()):
        Path("stills", name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(f"stills/{name}", render_frame(scene, index // 6)[..., ::-1])
    run_extract("stills", "store", *options)
    splits = defaultdict(set)
    for video in Store("store").videos:
        splits[scenes[video.id]].add(video.splits["official"])
    assert sorted(map(len, splits.values())) == [1] * 6
    assert set.union(*splits.values()) == {"train", "val", "test"}


def test_listed_splits_are_kept_and_only_shared_footage_is_grouped():
    scenes = {"train/real/1": 0, "train/fake/1": 0, "test/real/1": 1, "test/fake/1": 1, "test/fake/leak": 0}
    for index, (name, scene) in enumerate(scenes.items()):
        write_clip(f"videos/{name}.mp4", scene, crf=str(20 + index))
    run_extract("videos", "store")
    videos = {video.id[:-4]: video for video in Store("store").videos}
    assert all(name.startswith(video.splits["official"]) for name, video in videos.items())
    assert len({(scenes[name], video.target) for name, video in videos.items()}) == 2
    assert len({video.target for video in videos.values()}) == 2


def test_black_bars_and_black_frames_do_not_match_other_footage():
    frames = [render_frame(scene) for scene in (0, 1)]
    frames += [cv2.copyMakeBorder(frame, 0, 0, 160, 160, cv2.BORDER_CONSTANT) for frame in frames]
    frames += [np.zeros_like(frames[0])] * 2
    footage = Footage.from_videos(compute_frame_hash(Frame(0, frame))[None] for frame in frames)
    assert group_footage(footage).tolist() == [0, 1, 0, 1, 4, 5]
