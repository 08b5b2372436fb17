"""The processes that `torchrun` starts. A single process is a group of one, so callers need no special case."""

import atexit
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import distributed, nn

from ffkit.core.errors import FfkitError, InputError

HOST_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1

    @property
    def is_rank_zero(self) -> bool:
        """Only rank 0 writes and logs."""
        return self.index == 0

    def get_slice(self, total: int) -> slice:
        """Return this rank's part of `total` items. Unlike `DistributedSampler`, this repeats none."""
        return slice(total * self.index // self.count, total * (self.index + 1) // self.count)

    def run_on_rank_zero[T](self, job: Callable[[], T]) -> T:
        """Run a job on rank 0. Every rank receives its result or its error."""
        return self._run_where(job, self.is_rank_zero)

    def run_once_per_machine(self, job: Callable[[], None]) -> None:
        """Run an idempotent job on rank 0, and then on the other machines, which may share its file system."""
        self.run_on_rank_zero(job)
        self._run_where(job, not self.is_rank_zero and os.environ.get("LOCAL_RANK") == "0")

    def _run_where[T](self, job: Callable[[], T], is_selected: bool) -> T:
        outcome: Any = None
        try:
            outcome = job() if is_selected else None
        except (FfkitError, OSError) as error:
            outcome = error
        outcomes = self.gather(outcome)
        if errors := [item for item in outcomes if isinstance(item, Exception)]:
            raise errors[0]
        return outcomes[0]

    def gather[T](self, part: T) -> list[T]:
        """Return every rank's value. This waits for them on the host, outside NCCL and its timeout."""
        parts = [part] * self.count
        if self.count > 1:
            distributed.all_gather_object(parts, part, _get_host_group())
        return parts

    def check_same_faces(self, fingerprint: str) -> None:
        """Ranks divide the faces by index, and each machine reads a local copy of the stores."""
        if len(set(self.gather(fingerprint))) > 1:
            raise InputError(
                "Some processes have other faces, labels or splits than rank 0. "
                "Copy the same stores to every machine."
            )

    def broadcast_buffers(self, model: nn.Module) -> None:
        """Batch norms' statistics drift apart between ranks, and the checkpoint holds rank 0's."""
        if self.count > 1:
            for buffer in model.buffers():
                distributed.broadcast(buffer, src=0)


SINGLE_RANK = Ranks()


@cache
def _get_host_group() -> Any:
    """NCCL aborts after ten minutes, which a download or an extraction on one rank can exceed."""
    return distributed.new_group(backend="gloo", timeout=HOST_TIMEOUT)


@contextmanager
def join_ranks(device: torch.device) -> Iterator[Ranks]:
    """Join the other processes, if `torchrun` started any. The group lasts as long as the process."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield SINGLE_RANK
        return
    if not distributed.is_initialized():
        # Imported later, its default arguments would hold on to the group, whose threads can then abort the exit.
        import_module("torch.distributed.nn")
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave_group)
    ranks = Ranks(distributed.get_rank(), distributed.get_world_size())
    level = (logger := logging.getLogger(__package__)).level
    logger.setLevel(level if ranks.is_rank_zero else logging.ERROR)
    try:
        yield ranks
    except BaseException:
        # The others may be inside a collective. NCCL would wait for them, and torchrun would never end the job.
        atexit.unregister(_leave_group)
        raise
    finally:
        logger.setLevel(level)


def _leave_group() -> None:
    has_crashed = hasattr(sys, "last_value")  # set by an exception that the calling program did not catch
    if distributed.is_initialized() and not has_crashed:
        _get_host_group.cache_clear()
        distributed.destroy_process_group()
