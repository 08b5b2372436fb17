"""Schedules batches, and handles worker crashes, timeouts and unexpected exceptions."""

import logging
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from tqdm import tqdm

from ffkit.core.errors import InternalError
from ffkit.store.format import ShardTarget
from ffkit.store.writer import SHARD_BYTES
from ffkit.system.files import write_bytes

from .worker import Progress, Task, UnexpectedError, get_max_in_flight, make_failed_result, write_results

logger = logging.getLogger(__name__)

INTERNAL_ERROR = "internal error"
"""The prefix of `reason` for a video that failed with an unexpected exception."""
_BATCH_FILE_BYTES = 1 << 30  # input bytes per decoding thread; bounds the work that a kill can lose
_MIN_STILLS, _MAX_TASKS = 4096, 16384  # per shard, whose header has a record for each
_MAX_INITIAL_ERRORS = 5


@dataclass(eq=False)
class Batch:
    """The videos that become one shard."""

    tasks: list[Task]
    is_retry: bool = False
    finished_count: int = 0
    deadline: float = float("inf")


@dataclass(frozen=True)
class BatchFailure:
    reason: str
    is_external: bool = False
    """Whether the cause is unrelated to the videos, such as a lost node."""


type Event = Progress | UnexpectedError | BatchFailure


class Pool(Protocol):
    slot_count: int
    thread_count: int
    """The number of videos that each worker decodes at once."""
    start_timeout_seconds: float

    def submit(self, batch: Batch, targets: Sequence[ShardTarget]) -> None: ...
    def abort(self, batch: Batch) -> None: ...
    def poll(self, timeout_seconds: float) -> Iterator[tuple[Batch, Event]]:
        """Yield new events. Raise a worker's FfkitError."""


class Supervisor:
    """After a crash or timeout, each in-flight video is retried alone, and fails only if that recurs."""

    def __init__(
        self, pool: Pool, targets: Sequence[ShardTarget], tasks: Sequence[Task], timeout_seconds: float | None
    ):
        self._pool, self._targets, self._timeout_seconds = pool, targets, timeout_seconds
        self._waiting = deque(tasks)
        self._retries: deque[Batch] = deque()
        self._running: set[Batch] = set()
        self._min_batch_size = max(self._pool.thread_count, len(tasks) // (40 * pool.slot_count))
        if all(task.video.is_images and not task.video.images for task in tasks):
            self._min_batch_size = max(self._min_batch_size, min(_MIN_STILLS, len(tasks) // pool.slot_count))
        self._errors: dict[str, tuple[Task, UnexpectedError]] = {}
        self._has_succeeded = False
        interval = 0.1 if sys.stderr.isatty() else 60  # a log file gets a line a minute
        self._progress = tqdm(
            total=len(tasks), unit="video", smoothing=0.05, mininterval=interval, maxinterval=interval
        )

    def run(self) -> None:
        with self._progress:
            while self._waiting or self._retries or self._running:
                while len(self._running) < self._pool.slot_count and (self._retries or self._waiting):
                    batch = self._retries.popleft() if self._retries else self._take_batch()
                    self._running.add(batch)
                    batch.deadline = time.monotonic() + self._pool.start_timeout_seconds
                    self._pool.submit(batch, self._targets)
                for batch, event in self._pool.poll(0.5):
                    self._handle_event(batch, event)
                for batch in [batch for batch in self._running if batch.deadline < time.monotonic()]:
                    self._pool.abort(batch)
                    timeout_seconds = self._get_timeout_seconds(batch)
                    self._handle_event(batch, BatchFailure(f"it timed out after {timeout_seconds:.0f} s"))
        if self._errors:
            self._record_errors()

    def _take_batch(self) -> Batch:
        """Take at most one shard of tasks. Batches shrink towards the end, so that the workers finish together."""
        batch_size = max(len(self._waiting) // (3 * self._pool.slot_count), self._min_batch_size)
        settings = self._targets[0].settings
        tasks: list[Task] = []
        file_bytes = shard_bytes = 0
        while self._waiting and len(tasks) < min(batch_size, _MAX_TASKS):
            tasks.append(task := self._waiting.popleft())
            file_bytes += task.video.file_bytes
            shard_bytes += settings.estimate_bytes(task.video)
            if shard_bytes >= SHARD_BYTES or file_bytes >= _BATCH_FILE_BYTES * self._pool.thread_count:
                break
        return Batch(tasks)

    def _handle_event(self, batch: Batch, event: Event) -> None:
        if isinstance(event, BatchFailure):
            self._running.remove(batch)
            self._progress.update(-batch.finished_count)
            self._retry_batch(batch, event)
        elif event is Progress.COMMITTED:
            self._running.remove(batch)
        else:
            if isinstance(event, UnexpectedError):
                self._add_error(batch.tasks[batch.finished_count], event)
            if event is not Progress.STARTED:
                self._has_succeeded |= event is Progress.DONE
                batch.finished_count += 1
                self._progress.update()
            batch.deadline = time.monotonic() + self._get_timeout_seconds(batch)

    def _retry_batch(self, batch: Batch, failure: BatchFailure) -> None:
        if failure.is_external:
            self._retries.append(Batch(batch.tasks, batch.is_retry))
        elif batch.is_retry:
            self._record_failures([(batch.tasks[0], failure.reason)])
            self._progress.update()
        else:
            first = min(batch.finished_count, len(batch.tasks) - 1)
            end = first + get_max_in_flight(self._pool.thread_count)
            self._retries.extend(Batch([task], is_retry=True) for task in batch.tasks[first:end])
            self._waiting.extendleft(reversed(batch.tasks[:first] + batch.tasks[end:]))

    def _add_error(self, task: Task, error: UnexpectedError) -> None:
        self._errors[task.video.id] = task, error
        if not self._has_succeeded and len(self._errors) >= _MAX_INITIAL_ERRORS:
            raise self._make_abort_error()

    def _record_errors(self) -> None:
        """Mark the videos as failed, but only if others succeeded. The next job retries them."""
        if not self._has_succeeded:
            raise self._make_abort_error()
        errors = self._errors.values()
        self._record_failures([(task, f"{INTERNAL_ERROR} ({error.summary})") for task, error in errors])
        logger.warning("%d videos raised an internal error. %s", len(errors), self._save_tracebacks())

    def _make_abort_error(self) -> InternalError:
        _, first = next(iter(self._errors.values()))
        error = InternalError(
            f"Internal error, at every video so far ({len(self._errors)}): {first.summary}. The cause is in ffkit or "
            f"its installation, which `ffkit doctor` checks. No video is marked as failed. {self._save_tracebacks()}"
        )
        error.add_note(first.traceback)
        return error

    def _save_tracebacks(self) -> str:
        scratch = self._targets[0].scratch_directory
        path = scratch.with_name(f"traceback-{scratch.name}.txt")
        ids_by_traceback = {error.traceback: name for name, (_, error) in self._errors.items()}
        content = "\n".join(f"At {name}:\n{text}" for text, name in ids_by_traceback.items())
        write_bytes(path, content.encode(errors="replace"))
        return f"The traceback is in {path}."

    def _record_failures(self, failures: Sequence[tuple[Task, str]]) -> None:
        results = [(task, make_failed_result(task, reason)) for task, reason in failures]
        list(write_results(self._targets, results))

    def _get_timeout_seconds(self, batch: Batch) -> float:
        end = batch.finished_count + get_max_in_flight(self._pool.thread_count)
        in_flight = batch.tasks[batch.finished_count : end]
        megabytes = max((task.video.file_bytes for task in in_flight), default=SHARD_BYTES) / 1e6
        return self._timeout_seconds or (300 + 5 * megabytes) * len(self._targets)
