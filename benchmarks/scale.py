"""Times a store of 100,000 videos and 3.2 million 16 px faces: `python -m benchmarks.scale`."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks.clips import prepare_videos
from benchmarks.measuring import create_scratch_directory, describe_hardware, time_ffkit, write_store
from ffkit import FaceDataset, Store
from ffkit.datasets import scan_dataset
from ffkit.jobs.sources import stat_video
from ffkit.store import StoredVideo, VideoFaces

VIDEO_COUNT, VIDEOS_PER_SHARD = 100_000, 1000


def build_store(root: Path, out: Path, command: tuple[object, ...]) -> None:
    """Extract one video, and store its faces under VIDEO_COUNT different ids."""
    for label in ("real", "fake"):
        (root / label).mkdir(parents=True)
    source = prepare_videos("168px")[0]
    (root / "real/0.mp4").symlink_to(source)
    time_ffkit(*command, "--out", out.with_name("template"))
    template = Store(out.with_name("template"))
    faces = template.read(template.videos[0])
    field_names = ("digest", "sampled_frames", "frame_count", "width", "height")
    fields = {name: getattr(faces.video, name) for name in field_names}
    for index in range(1, VIDEO_COUNT):
        (root / ("real", "fake")[index % 2] / f"{index}.mp4").symlink_to(source)
    records = (StoredVideo.from_record(stat_video(v), **fields) for v in scan_dataset("folder", root).videos)
    entries = (VideoFaces(record, faces.rows, faces.images) for record in records)
    write_store(out, template.settings, entries, VIDEOS_PER_SHARD)


def measure_worker_memory(store: Path) -> list[int]:
    """Return the unique set size in MB of a DataLoader worker, after each 20% of an epoch."""
    loader = torch.utils.data.DataLoader(FaceDataset(store), 1024, shuffle=True, num_workers=1)
    sampled_steps = np.linspace(20, len(loader) - 5, 6, dtype=int)
    return [
        psutil.Process().children()[-1].memory_full_info().uss >> 20
        for step, _ in enumerate(loader)
        if step in sampled_steps
    ]


def main(directory: Path) -> None:
    store = directory / "store"
    command = ("extract", "--dataset", "folder", "--root", directory / "tree", "--size", 16)
    build_store(directory / "tree", store, command)
    print(f"{describe_hardware()}; {Store(store)}")
    start = time.perf_counter()
    subprocess.check_call([sys.executable, "-c", f"import ffkit; ffkit.FaceDataset({str(store)!r})[0]"])
    print(f"open and read one face in a new process: {time.perf_counter() - start:.2f} s")
    print(f"info: {time_ffkit('info', store).wall_seconds:.1f} s")
    print(f"rerun with no pending videos: {time_ffkit(*command, '--out', store).wall_seconds:.1f} s")
    print(f"ffkit --help: {min(time_ffkit('--help').wall_seconds for _ in range(5)):.2f} s")
    print(f"private memory of a loader worker during an epoch: {measure_worker_memory(store)} MB")


if __name__ == "__main__":
    with create_scratch_directory("scale") as directory:
        main(directory)
