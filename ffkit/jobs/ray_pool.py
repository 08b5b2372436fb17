"""Workers on a Ray cluster."""

import logging
import os
import socket
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ffkit import __version__
from ffkit.core.errors import FfkitError, InputError
from ffkit.store.format import ShardTarget
from ffkit.system.cpu import count_usable_cores
from ffkit.system.environment import override_environment

from .local_pool import WORKER_ENVIRONMENT
from .supervisor import Batch, BatchFailure, Event
from .worker import Job, Progress, Task, UnexpectedError, run_batch, wrap_unexpected_errors

_CONNECT_TIMEOUT_SECONDS = 5
_CHECK_TIMEOUT_SECONDS = 120


def block_metadata_queries() -> AbstractContextManager[None]:
    """A Ray head queries cloud metadata addresses even with usage statistics off. A proxy with no host stops that."""
    return override_environment(http_proxy="http://", no_proxy="", NO_PROXY="")


@contextmanager
def connect_ray(address: str | None, worker_count: int | None) -> Iterator[Any]:
    """Yield the `ray` module, connected to `address` or to a new local Ray. An existing session is reused."""
    if not find_spec("ray"):
        raise InputError('`executor="ray"` requires Ray. Run `pip install ray`.')
    address = address or os.environ.get("RAY_ADDRESS")
    variables = {"RAY_USAGE_STATS_ENABLED": "0"}
    if not address and "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in os.environ:
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # a local Ray listens only on loopback
    with override_environment(**variables):
        import ray

        if ray.is_initialized():
            yield ray
            return
        if address and address != "auto":
            _check_reachable(address)
        local_options = {"num_cpus": worker_count or count_usable_cores(), "include_dashboard": False}
        options: Any = {} if address else local_options
        try:
            with block_metadata_queries():
                ray.init(address or "local", log_to_driver=False, logging_level=logging.ERROR, **options)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(f"Cannot connect to Ray at {address or 'this machine'}: {error}") from error
        try:
            with redirect_stdout(sys.stderr):  # Ray reports lost nodes on stdout
                yield ray
        finally:
            ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself would retry for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not parts.port:
            raise ValueError("expected HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach Ray at {address} ({error}). Run `ray start --head`.") from error


def check_nodes(ray: Any, video_paths: Sequence[Path], targets: Sequence[ShardTarget]) -> None:
    """Check that every node has this ffkit version, sees the videos, and can write to this machine's stores."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    markers = [target.scratch_directory / f"marker-{uuid.uuid4().hex}" for target in targets]
    for marker in markers:
        marker.touch()
    check, checks = ray.remote(num_cpus=0, max_retries=0)(_check_node), []
    for node in ray.nodes():
        if node["Alive"] and node["Resources"].get("CPU"):
            strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            pinned = check.options(scheduling_strategy=strategy)
            checks.append((node, pinned.remote(video_paths, markers, __version__)))
    if not checks:
        raise InputError("No node of the Ray cluster offers a CPU.")
    for node, future in checks:
        try:
            problem = ray.get(future, timeout=_CHECK_TIMEOUT_SECONDS)
        except (ray.exceptions.TaskUnschedulableError, ray.exceptions.NodeDiedError):
            continue  # the node has left the cluster
        except ray.exceptions.RayError as error:
            problem = f"cannot run ffkit ({str(error).strip().splitlines()[-1]})"
        if problem:
            raise InputError(
                f"Ray node {node['NodeManagerHostname']} ({node['NodeManagerAddress']}) {problem}. Every node needs "
                "the same ffkit, and the videos and the store on shared storage under the same paths."
            )


def _check_node(video_paths: Sequence[Path], markers: Sequence[Path], version: str) -> str:
    if version != __version__:
        return f"has ffkit {__version__}, not {version}"
    unreachable = [path for path in video_paths if not path.exists()]
    unreachable += [marker.parent for marker in markers if not os.access(marker, os.W_OK)]
    return f"cannot reach {unreachable[0]}" if unreachable else ""


class RayPool:
    """At most `slot_count` tasks are in flight. Ray's retries are off, because the supervisor decides what to retry."""

    start_timeout_seconds = float("inf")  # a busy cluster queues tasks

    def __init__(self, ray: Any, job: Job, thread_count: int, slot_count: int, gpu_share: float):
        self._ray, self.thread_count, self.slot_count = ray, thread_count, slot_count
        self._arguments = (uuid.uuid4().hex, [ray.put(job)], thread_count, 0 if gpu_share else None)
        # Without `max_calls`, Ray would start a new worker for every task that uses a GPU.
        options = {"max_retries": 0, "max_calls": 0, "runtime_env": {"env_vars": WORKER_ENVIRONMENT}}
        self._remote = ray.remote(num_cpus=thread_count, num_gpus=gpu_share, **options)(_run_on_node)
        self._running: dict[Any, Batch] = {}

    def submit(self, batch: Batch, targets: Sequence[ShardTarget]) -> None:
        self._running[self._remote.remote(*self._arguments, targets, batch.tasks)] = batch

    def abort(self, batch: Batch) -> None:
        stream = next(stream for stream, running in self._running.items() if running is batch)
        self._ray.cancel(stream, force=True)
        del self._running[stream]

    def poll(self, timeout_seconds: float) -> Iterator[tuple[Batch, Event]]:
        ready, _ = self._ray.wait(list(self._running), timeout=timeout_seconds)
        for stream in ready:
            event = self._read_event(stream)
            has_ended = event is Progress.COMMITTED or isinstance(event, BatchFailure)
            yield self._running.pop(stream) if has_ended else self._running[stream], event

    def _read_event(self, stream: Any) -> Event:
        errors = self._ray.exceptions
        try:
            message = self._ray.get(next(stream))
        except StopIteration:
            return Progress.COMMITTED
        except (errors.NodeDiedError, errors.ObjectLostError, errors.LocalRayletDiedError):
            return BatchFailure("its node was lost", is_external=True)
        except (errors.WorkerCrashedError, errors.OutOfMemoryError) as error:
            return BatchFailure(f"it crashed its worker ({type(error).__name__})")
        except errors.RayError as error:
            raise FfkitError(f"Ray failed: {str(error).strip().splitlines()[-1]}") from error
        if isinstance(message, FfkitError):
            raise message
        return message


_started_jobs: dict[str, Job] = {}


def _run_on_node(
    job_id: str,
    job_reference: list[Any],
    thread_count: int,
    gpu: int | None,
    targets: Sequence[ShardTarget],
    tasks: list[Task],
) -> Iterator[Progress | UnexpectedError | FfkitError]:
    import ray

    try:
        with wrap_unexpected_errors():
            if job_id not in _started_jobs:  # Ray reuses its workers, so each loads the models once
                job = ray.get(job_reference[0])
                job.start(gpu)
                _started_jobs.clear()
                _started_jobs[job_id] = job
            yield from run_batch(_started_jobs[job_id], thread_count, targets, tasks)
    except FfkitError as error:
        yield error
