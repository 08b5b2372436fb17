"""Kill extraction at random times, and check that every resumed store equals an uninterrupted run's.

python -m benchmarks.stress [KILL_COUNT]      the default is 100
"""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.clips import SHARED_ROOT, prepare_videos
from benchmarks.measuring import create_scratch_directory, create_symlink_tree, time_ffkit
from ffkit import Store
from ffkit.store import verify_store


def send_random_signal(process: subprocess.Popen, rng: random.Random) -> None:
    """Send SIGKILL to the supervisor, SIGKILL to all of its processes as a scheduler does, or SIGINT."""
    mode = rng.choice(("supervisor", "all", "interrupt"))
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        workers = psutil.Process(process.pid).children() if mode == "all" else []
        os.kill(process.pid, signal.SIGINT if mode == "interrupt" else signal.SIGKILL)
        for worker in workers:
            worker.kill()


def main(directory: Path, min_kills: int) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    os.environ.setdefault("FFKIT_MODELS", str(SHARED_ROOT / "models"))
    root = create_symlink_tree(directory / "tree", prepare_videos("168px"), 30)
    arguments = ["extract", "--dataset", "folder", "--root", root, "--out"]
    seconds = time_ffkit(*arguments, directory / "reference").wall_seconds
    expected, store = Store(directory / "reference"), directory / "store"
    rng, kill_count, store_count = random.Random(0), 0, 0
    while kill_count < min_kills or store.exists():
        command = [sys.executable, "-m", "ffkit", *arguments, store]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        time.sleep(rng.uniform(0, seconds * 0.7))
        should_kill = kill_count < min_kills and process.poll() is None
        if should_kill:
            send_random_signal(process, rng)
        stderr = process.communicate()[1]  # returns only after every worker has closed the pipe
        if process.returncode:
            assert should_kill and "Error:" not in stderr, stderr
            kill_count += 1
            continue
        result = verify_store(store)
        assert (result.damaged, result.faces) == ({}, expected.face_count), result
        assert (Store(store).fingerprint, Store(store).pending) == (expected.fingerprint, [])
        shutil.rmtree(store)
        store_count += 1
    print(f"{kill_count} kills; all {store_count} stores equal the reference, with no duplicate face")


if __name__ == "__main__":
    with create_scratch_directory("stress") as directory:
        main(directory, int(sys.argv[1]) if sys.argv[1:] else 100)
