"""Corrupted lists, tables and manifests give a result or an `InputError`, never another exception."""

import json
import random
from collections import Counter
from importlib.resources import files

import pytest

from ffkit.core.errors import InputError
from ffkit.datasets import scan_dataset
from tests.datasets.trees import create_small_celebdf, create_small_ffpp, touch_files, write_text

MUTATION_COUNT = 150

INSERTED_BYTES = [
    *(bytes([byte]) for byte in b"\0\xff\n\r\"'\\/,{}[]()*.0 "),
    b"../",
    b"[" * 5000,
    b"9" * 5000,
]


def create_celebdf_list(root):
    return create_small_celebdf(root) / "List_of_testing_videos.txt", lambda: scan_dataset("celebdf", root)


def create_ffpp_pairs(root):
    return create_small_ffpp(root) / "splits/train.json", lambda: scan_dataset("ffpp", root)


def create_table(root):
    text = "path,label,split,group\na.mp4,real,train,x\nb.mp4,fake,test,y\n"
    return write_text(touch_files(root, ["a.mp4", "b.mp4"]) / "videos.csv", text), lambda: scan_dataset(
        "folder", root
    )


def create_dfdc_metadata(root):
    text = json.dumps({"a.mp4": {"label": "FAKE", "original": "b.mp4"}, "b.mp4": {"is_fake": 0}})
    return write_text(touch_files(root, ["a.mp4", "b.mp4"]) / "metadata.json", text), lambda: scan_dataset(
        "dfdc", root
    )


def create_distortion_list(root):
    fake = "manipulated_videos/end_to_end_level_1/000_M101.mp4"
    meta = "lists/manipulated_videos_distortions_meta/manipulated_videos_end_to_end_level_1_meta.txt"
    path = write_text(touch_files(create_small_ffpp(root), [fake]) / meta, f"{fake} CS:1 VC:2\n")
    return path, lambda: scan_dataset("deeperforensics", root, ffpp_root=root, subset="end_to_end_level_1")


def create_manifest(root):
    path = write_text(
        create_small_celebdf(root) / "custom.toml",
        files("ffkit.manifests").joinpath("celebdf.toml").read_text(),
    )
    return path, lambda: scan_dataset(str(path), root)


def mutate_bytes(content, rng):
    start = rng.randrange(len(content))
    end = start + rng.choice([0, 1, 1, 8, len(content)])
    return content[:start] + rng.choice([b"", rng.choice(INSERTED_BYTES), rng.randbytes(1)]) + content[end:]


@pytest.mark.parametrize(
    "build",
    [
        create_celebdf_list,
        create_ffpp_pairs,
        create_table,
        create_dfdc_metadata,
        create_distortion_list,
        create_manifest,
    ],
)
def test_mutated_file_gives_records_or_input_error(build, tmp_path):
    path, scan = build(tmp_path / "root")
    content, rng, outcomes = path.read_bytes(), random.Random(0), Counter()
    for _ in range(MUTATION_COUNT):
        path.write_bytes(mutate_bytes(content, rng))
        try:
            outcomes["result"] += bool(scan().videos)
        except InputError:
            outcomes["error"] += 1
    assert outcomes["result"] > 0 < outcomes["error"]
    assert outcomes.total() == MUTATION_COUNT
