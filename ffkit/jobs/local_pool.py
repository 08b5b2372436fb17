"""Worker processes on this machine."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from typing import Self

from ffkit.core.errors import FfkitError, InternalError
from ffkit.store.format import ShardTarget

from .supervisor import Batch, BatchFailure, Event
from .worker import Job, Progress

WORKER_ENVIRONMENT = {
    # One core per worker: these libraries would each size a thread pool by the host's cores.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    # Make glibc reuse frame buffers, in huge pages, instead of mapping and faulting them in for each video.
    "GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456:"
    "glibc.malloc.hugetlb=1",
}
_MAX_FAILED_STARTS = 3


class _Worker:
    """A new interpreter: `fork` is unsafe with threads and CUDA, and `spawn` would rerun the user's script."""

    def __init__(self, job: Job, thread_count: int, gpu: int | None):
        self.gpu = gpu
        self.batch: Batch | None = None
        self.has_started = False
        self.connection, worker_end = Pipe()
        program = "from ffkit.jobs.worker import main; main()"
        with worker_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program, str(worker_end.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[worker_end.fileno()],
                env=os.environ | WORKER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # only the supervisor receives Ctrl-C
            )
        self._first_message = [(job, thread_count, gpu)]

    def send(self, batch: Batch, targets: Sequence[ShardTarget]) -> None:
        self.batch = batch
        with suppress(OSError):  # the next poll detects that the worker has exited
            while self._first_message:
                self.connection.send(self._first_message.pop())
            self.connection.send((targets, batch.tasks))

    def stop(self) -> str:
        """Kill the process, and describe its exit status."""
        self._process.kill()
        self._process.communicate()
        self.connection.close()
        status = self._process.returncode
        return f"signal {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"


class LocalPool:
    """One worker per entry of `gpu_indices`. None means a CPU worker."""

    start_timeout_seconds = 600.0

    def __init__(self, job: Job, thread_count: int, gpu_indices: Sequence[int | None]):
        self._job, self.thread_count, self.slot_count = job, thread_count, len(gpu_indices)
        self._workers = [_Worker(job, thread_count, gpu) for gpu in gpu_indices]
        self._failed_starts = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.stop()

    def submit(self, batch: Batch, targets: Sequence[ShardTarget]) -> None:
        next(worker for worker in self._workers if worker.batch is None).send(batch, targets)

    def abort(self, batch: Batch) -> None:
        self._restart_worker(next(worker for worker in self._workers if worker.batch is batch))

    def poll(self, timeout_seconds: float) -> Iterator[tuple[Batch, Event]]:
        busy = [(worker, worker.batch) for worker in self._workers if worker.batch]
        ready = wait([worker.connection for worker, _ in busy], timeout_seconds)
        for worker, batch in busy:
            if worker.connection not in ready:
                continue
            try:
                message = worker.connection.recv()
            except (EOFError, OSError):
                yield batch, self._handle_exit(worker)
                continue
            if isinstance(message, FfkitError):
                raise message
            worker.has_started, self._failed_starts = True, 0
            if message is Progress.COMMITTED:
                worker.batch = None
            yield batch, message

    def _handle_exit(self, worker: _Worker) -> BatchFailure:
        exit_reason = self._restart_worker(worker)
        self._failed_starts += not worker.has_started
        if self._failed_starts >= _MAX_FAILED_STARTS * self.slot_count:
            raise InternalError(f"Workers exit with {exit_reason} at startup. Run `ffkit doctor`.")
        return BatchFailure(f"it crashed its worker ({exit_reason})", is_external=not worker.has_started)

    def _restart_worker(self, worker: _Worker) -> str:
        exit_reason = worker.stop()
        self._workers[self._workers.index(worker)] = _Worker(self._job, self.thread_count, worker.gpu)
        return exit_reason
