"""Shared helpers: timing, scratch data and a description of the hardware."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import psutil

from benchmarks.clips import SHARED_ROOT, WORK_ROOT
from ffkit.store import Settings, VideoFaces
from ffkit.store.shard_writer import ShardWriter
from ffkit.store.writer import open_for_writing

TIME_SLICE_SECONDS = 1.5


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float
    """User and system time of the command and all of its workers."""
    wall_seconds: float
    peak_megabytes: float
    """Peak resident memory of the largest process."""


def time_ffkit(*arguments: object, on_pause: Callable[[], None] | None = None) -> Cost:
    """Run an ffkit command. With `on_pause`, suspend it after each time slice and call that, to cancel speed drift."""
    command = [sys.executable, "-m", "ffkit", *map(str, arguments)]
    start = time.perf_counter()
    environment = {"FFKIT_MODELS": str(SHARED_ROOT / "models")} | dict(os.environ)
    with tempfile.TemporaryFile("w+") as stderr:
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=stderr, env=environment)
        while not (wait_result := os.wait4(process.pid, os.WNOHANG if on_pause else 0))[0]:
            with _suspend_process_tree(process):
                on_pause()
            time.sleep(TIME_SLICE_SECONDS)
        _, status, usage = wait_result
        if status:
            stderr.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{stderr.read()}")
    return Cost(usage.ru_utime + usage.ru_stime, time.perf_counter() - start, usage.ru_maxrss / 1024)


@contextmanager
def _suspend_process_tree(process: psutil.Process) -> Iterator[None]:
    process.suspend()
    workers = process.children()
    for worker in workers:
        worker.suspend()
    try:
        yield
    finally:
        for suspended in (*workers, process):
            suspended.resume()


@contextmanager
def create_scratch_directory(name: str) -> Iterator[Path]:
    directory = WORK_ROOT / name
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    try:
        yield directory
    finally:
        shutil.rmtree(directory)


def create_symlink_tree(root: Path, video_paths: Sequence[Path], copy_count: int) -> Path:
    (root / "real").mkdir(parents=True)
    for copy_index in range(copy_count):
        for video in video_paths:
            (root / "real" / f"{copy_index:03}-{video.name}").symlink_to(video)
    return root


def write_store(path: Path, settings: Settings, videos: Iterable[VideoFaces], videos_per_shard: int) -> None:
    with open_for_writing(path, settings) as store:
        store.commit()
        for batch in batched(videos, videos_per_shard):
            with ShardWriter(store.target) as shard:
                for faces in batch:
                    shard.add(faces)
                shard.commit()
        store.commit()


def describe_hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{model[1] if model else platform.processor()}, {os.cpu_count()} cores, Python {platform.python_version()}"
