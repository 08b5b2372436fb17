"""Times the import of face crops against decoding them, and opening a store of a million stills.

python -m benchmarks.stills import TREE [OPTION...]    the options are those of `ffkit extract`
python -m benchmarks.stills million
"""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from PIL import Image

from benchmarks.measuring import create_scratch_directory, describe_hardware, time_ffkit, write_store
from ffkit import Store
from ffkit.core.image_names import is_image
from ffkit.core.records import SCHEMES, SPLITS
from ffkit.datasets.tree import walk_files
from ffkit.store import FACE_DTYPE, Settings, StoredVideo, VideoFaces

STILL_COUNT, STILLS_PER_SHARD, SIZE = 1_000_000, 16384, 16
TEMPLATE = StoredVideo(
    id="", root="/data/stills", dataset="folder", sampled_frames=1, frame_count=1, people=1
)
_OPEN_SCRIPT = """
import resource, sys, time
start = time.process_time()
import ffkit
faces = ffkit.FaceDataset(sys.argv[1], "train")
for step, action in (("open and read a face", lambda: faces[0]), ("then list `videos`", lambda: faces.videos)):
    action()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{step}: {time.process_time() - start:.2f} CPU s cumulative, {peak} MB")
"""


def compare_with_decoding(tree: Path, options: list[str], directory: Path) -> None:
    paths = [tree / path for path in walk_files(tree) if is_image(path)]
    start = time.process_time()
    for path in paths:
        with Image.open(path) as image:
            np.asarray(image)
    decode_seconds = time.process_time() - start
    cost = time_ffkit("extract", "--root", tree, *options, "--workers", 1, "--out", directory / "store")
    print(f"{len(paths):,} images: {decode_seconds:.2f} CPU s to decode, {cost.cpu_seconds:.2f} to import")


def create_still(index: int) -> VideoFaces:
    method = ("real", "fake")[index % 2]
    video = replace(
        TEMPLATE,
        id=(name := f"{method}/{index:07d}.jpg"),
        label=index % 2,
        method=method,
        target=f"folder-0123abcd/{name}",
        splits=dict.fromkeys(SCHEMES, SPLITS[max(0, index // 2 % 10 - 7)]),
        digest=f"{index % 9000:x}-{index * 2654435761 % 2**32:08x}",
        modified_ns=time.time_ns(),
    )
    return VideoFaces(video, np.zeros(1, FACE_DTYPE), np.zeros((1, SIZE, SIZE, 3), np.uint8))


def build_large_store(out: Path) -> None:
    settings = Settings(size=SIZE, crop="none", precropped=True)
    write_store(out, settings, map(create_still, range(STILL_COUNT)), STILLS_PER_SHARD)


def measure_large_store(directory: Path) -> None:
    code = f"from benchmarks.stills import *; build_large_store(Path({str(directory)!r}))"
    # Built in a subprocess, because a child process inherits its parent's peak memory.
    subprocess.run([sys.executable, "-c", code], check=True)
    print(f"{Store(directory)} in {len(Store(directory).shard_bytes)} shards")
    subprocess.run([sys.executable, "-c", _OPEN_SCRIPT, directory], check=True)


if __name__ == "__main__":
    print(describe_hardware(), flush=True)
    with create_scratch_directory("stills") as directory:
        if sys.argv[1] == "million":
            measure_large_store(directory / "store")
        else:
            compare_with_decoding(Path(sys.argv[2]), sys.argv[3:], directory)
