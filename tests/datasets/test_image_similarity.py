"""Numbered images are stills or frames, by their pixels or by the option `images`."""

from collections import Counter

import numpy as np
import pytest
from PIL import Image

from ffkit.datasets import scan_dataset
from tests.datasets.trees import get_scan_error, write_text


def write_images(root, template, scenes):
    """Write one image per entry of `scenes`. Equal entries differ only by noise."""
    for index, scene in enumerate(scenes):
        pixels = np.random.default_rng(scene).integers(0, 240, (8, 8, 3), np.uint8)
        (path := root / template.format(index)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels + np.random.default_rng(index).integers(0, 16, (8, 8, 3), np.uint8)).save(path)


def count_items(root, **options):
    return Counter((v.method, len(v.images)) for v in scan_dataset("folder", root, **options).videos)


def test_only_similar_images_are_frames(tmp_path):
    write_images(tmp_path, "fake/model_a/{:05}.png", range(6))
    write_images(tmp_path, "fake/model_b/images/sd15_{}.png", range(6, 12))
    write_images(tmp_path, "fake/interview/{:05}.png", [20, 21] * 3)
    assert count_items(tmp_path) == {("model_a", 0): 6, ("model_b", 0): 6, ("fake", 6): 1}
    assert count_items(tmp_path, images="stills") == {
        (name, 0): 6 for name in ("model_a", "model_b", "interview")
    }
    assert count_items(tmp_path, images="frames") == {("fake", 6): 3}
    previous_options = scan_dataset("folder", tmp_path, images="frames").options
    assert count_items(tmp_path, previous_options=previous_options) == {("fake", 6): 3}


@pytest.mark.parametrize(("scenes", "video_count"), [([0, 1, 2], 60), ([0, 0, 0], 20)])
def test_many_directories_follow_a_sample(tmp_path, scenes, video_count):
    for number in range(20):
        write_images(tmp_path, f"real/{number}/{{}}.png", scenes)
    assert count_items(tmp_path).total() == video_count


def test_listed_unrelated_stills_are_not_one_group(tmp_path):
    write_images(tmp_path, "model_a/{}.png", range(6))
    write_text(tmp_path / "videos.csv", "path,label\n" + "".join(f"model_a/{n}.png,fake\n" for n in range(6)))
    assert len({video.target for video in scan_dataset("folder", tmp_path).videos}) == 6


def test_built_in_dataset_rejects_the_option(celebdf_root):
    assert "does not support --images" in get_scan_error(
        "celebdf", "--root", celebdf_root, "--images", "stills"
    )
