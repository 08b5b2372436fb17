"""Times extraction against the baselines in `scripts.py`, in CPU time per video.

python -m benchmarks.extraction [NAME...]      a key of VIDEO_SPECS, or the directory of a FaceForensics++ download

ffkit is timed as a whole command, including start-up and fsync. The scripts are timed without start-up, and with the
allocator settings of ffkit's workers. They alternate with ffkit in short time slices, to cancel speed drift.
"""

import itertools
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median

from benchmarks.clips import VIDEO_SPECS, prepare_videos
from benchmarks.measuring import (
    TIME_SLICE_SECONDS,
    Cost,
    create_scratch_directory,
    create_symlink_tree,
    describe_hardware,
    time_ffkit,
)
from benchmarks.scripts import SCRFD
from ffkit import Store
from ffkit.datasets import scan_dataset
from ffkit.jobs.local_pool import WORKER_ENVIRONMENT

ROUNDS = 3


class BaselineProcess:
    """A subprocess of `benchmarks.scripts`, which processes one video per request."""

    def __init__(self, name: str, paths: list[Path], directory: Path):
        self._paths, self._path_cycle, self._seconds = paths, itertools.cycle(paths), defaultdict(list)
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.scripts", name, directory / name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | WORKER_ENVIRONMENT | {"OPENCV_LOG_LEVEL": "ERROR"},
        )

    @property
    def total_seconds(self) -> float:
        return sum(map(sum, self._seconds.values()))

    def process_next_video(self) -> None:
        path = next(self._path_cycle)
        print(path, file=self._process.stdin, flush=True)
        self._seconds[path].append(float(self._process.stdout.readline()))

    def finish(self) -> float:
        """Stop the subprocess, and return the mean CPU seconds per video, with equal weight for each video."""
        while len(self._seconds) < len(self._paths):
            self.process_next_video()
        self._process.communicate()
        return fmean(map(fmean, self._seconds.values()))


def time_extraction(root: Path, *options: object, scripts: Sequence[BaselineProcess] = ()) -> Cost:
    slice_numbers = itertools.count(1)

    def run_scripts() -> None:
        # Skip a script that has used more time than ffkit.
        budget_seconds = next(slice_numbers) * TIME_SLICE_SECONDS
        for script in scripts:
            if script.total_seconds < budget_seconds:
                script.process_next_video()

    store = root.with_name("store")
    command = ("extract", "--dataset", "folder", "--root", root, "--out", store, "--device", "cpu")
    cost = time_ffkit(*command, *options, on_pause=run_scripts if scripts else None)
    shutil.rmtree(store)
    return cost


def time_round(spec_name: str, root: Path, names: Sequence[str], detector: object) -> dict[str, float]:
    paths = prepare_videos(spec_name)
    scripts = {name: BaselineProcess(name, paths, root.parent) for name in names}
    options = ("--workers", 1, "--detector", detector, "--face", VIDEO_SPECS[spec_name].face)
    cost = time_extraction(root, *options, scripts=list(scripts.values()))
    seconds = {name: script.finish() for name, script in scripts.items()}
    video_count = len(paths) * VIDEO_SPECS[spec_name].copies
    return seconds | {"ffkit": cost.cpu_seconds / video_count, "peak": cost.peak_megabytes}


def compare_scripts(
    spec_name: str, root: Path, names: Sequence[str], detector: object = "yunet", round_count: int = 1
) -> None:
    results = [time_round(spec_name, root, names, detector) for _ in range(round_count)]
    medians = {name: median(result[name] for result in results) for name in results[0]}
    title = f"{spec_name}, {Path(str(detector)).stem}"
    print(f"{title}: ffkit {medians['ffkit']:.3f} s, peak {medians['peak']:.0f} MB")
    for name in names:
        slower, faster = ("ffkit", name) if name == "floor" else (name, "ffkit")
        ratios = [result[slower] / result[faster] for result in results]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"  {name} {medians[name]:.4f} s; {slower} / {faster} = {spread}", flush=True)


def compare_on_clips(spec_name: str, directory: Path) -> None:
    root = create_symlink_tree(directory / "tree", prepare_videos(spec_name), VIDEO_SPECS[spec_name].copies)
    if spec_name != "ffpp":
        compare_scripts(spec_name, root, ("floor", "opencv"))
        return
    compare_scripts(spec_name, root, ("floor", "opencv", "insightface", "dlib"), round_count=ROUNDS)
    compare_scripts(spec_name, root, ("floor",), "yunet-builtin")
    compare_scripts(spec_name, root, ("insightface",), SCRFD)
    serial, parallel = (time_extraction(root, "--workers", n, "--face", "track").wall_seconds for n in (1, 2))
    print(f"two workers are {serial / parallel:.2f}x as fast as one, in wall time", flush=True)


def compare_on_download(root: Path, directory: Path) -> None:
    paths = [video.path for video in scan_dataset("ffpp", root).videos]
    floor, store = BaselineProcess("floor", paths, directory), directory / "store"

    def run_floor() -> None:
        deadline = floor.total_seconds + TIME_SLICE_SECONDS
        while floor.total_seconds < deadline:
            floor.process_next_video()

    options = ("--out", store, "--device", "cpu", "--workers", 1)
    cost = time_ffkit("extract", "--dataset", "ffpp", "--root", root, *options, on_pause=run_floor)
    seconds = cost.cpu_seconds / len(paths)
    print(f"{Store(store)}: {seconds:.3f} s per video, {seconds / floor.finish():.2f}x the floor")


if __name__ == "__main__":
    print(describe_hardware())
    for argument in sys.argv[1:] or VIDEO_SPECS:
        with create_scratch_directory("extraction") as directory:
            if argument in VIDEO_SPECS:
                compare_on_clips(argument, directory)
            else:
                compare_on_download(Path(argument), directory)
