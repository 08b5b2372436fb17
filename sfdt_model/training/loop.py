"""The training loop: step, validate, save."""

import logging
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from math import ceil, isfinite
from pathlib import Path
from statistics import fmean

import torch

from ffkit.core.errors import FfkitError
from sfdt_model.runs.checkpoints import Checkpoint, Epoch, Progress, get_best_epoch, write_checkpoint
from sfdt_model.runs.records import BEST_FILENAME, LAST_FILENAME

from .acceleration import accelerate_model
from .batches import Batch, BatchSource, load_batches
from .loggers import ExperimentLogger, draw_batch
from .logs import ProgressBar, list_scalars, plot_history, write_history
from .train_step import StepResult, TrainStep
from .validation import Validation

logger = logging.getLogger(__name__)

VALIDATION_COUNT = 4
"""For a run without `epochs`. The history counts each interval as an epoch."""
MIN_LOSS_SCALE = 2**-10
"""The scaler halves it after every overflow, so a lower one means that the gradients are not finite at any scale."""


class Trainer:
    def __init__(
        self,
        directory: Path,
        train_step: TrainStep,
        source: BatchSource,
        validation: Validation,
        total_steps: int,
    ):
        self.directory, self.train_step = directory, train_step
        self.source, self.validation = source, validation
        self.model, self.plan, self.ranks = train_step.model, train_step.plan, train_step.ranks
        self.total_steps, self._epochs = total_steps, train_step.parts.recipe.schedule.epochs
        self._validation_interval = ceil(total_steps / (self._epochs or VALIDATION_COUNT))
        self.progress = Progress()
        self._loggers: Sequence[ExperimentLogger] = ()
        self._saved_at = time.monotonic()

    def resume(self, checkpoint: Checkpoint) -> None:
        checkpoint.restore_model(self.model)
        checkpoint.restore_optimiser(self.train_step.optimiser)
        checkpoint.restore_scaler(self.train_step.scaler)
        averages = checkpoint.select_tensors("average/")
        for name, average in self.train_step.ema.tensors.items():
            average.copy_(averages[name])
        self.progress = checkpoint.progress

    def fit(self, start_recording: Callable[[], Sequence[ExperimentLogger]]) -> Epoch:
        """Train to the end, and return the best epoch.

        Args:
            start_recording: Writes the run's record and returns its loggers. It is called after the first step,
                so that an error in a part leaves the directory free.
        """
        progress, steps = self.progress, range(self.progress.step, self.total_steps)
        if progress.step and self._is_validation_step(progress.step):
            self.ranks.run_on_rank_zero(self._publish_epoch)  # the run may have stopped before this
        results: list[StepResult] = []
        with (
            accelerate_model(self.model, self.plan),
            _defer_interrupt() as interrupt,
            closing(ProgressBar(steps, self._epochs, visible=self.ranks.is_rank_zero)) as bar,
            closing(load_batches(self.source, steps, self.plan.device, self.plan.worker_count)) as batches,
        ):
            for step, batch in zip(steps, batches, strict=True):
                results.append(self.train_step.run(batch, step, self.total_steps))
                if step == steps.start:
                    self.ranks.run_on_rank_zero(partial(self._start_logging, start_recording, batch))
                is_validation_step = self._is_validation_step(step + 1)
                # All ranks must agree on the steps at which they synchronise.
                stops_now = interrupt.is_set() and self.ranks.count == 1
                if not (
                    is_validation_step
                    or stops_now
                    or step == steps.start
                    or (step + 1) % self.plan.sync_interval == 0
                ):
                    continue
                bar.advance(len(results), self._read_results(results))
                results.clear()
                if is_validation_step:
                    bar.report(self._end_epoch())
                is_save_due = time.monotonic() - self._saved_at >= self.plan.checkpoint_seconds
                is_interrupted = any(self.ranks.gather(interrupt.is_set()))
                if self.ranks.is_rank_zero and (is_save_due or is_interrupted) and not is_validation_step:
                    self._save_last()
                if is_interrupted:
                    self.ranks.gather(None)  # torchrun kills rank 0 once another rank has exited
                    logger.warning(
                        f"Interrupted. Saved step {progress.step:,} of {self.total_steps:,} in {self.directory}. "
                        "Run the same command again to resume."
                    )
                    raise KeyboardInterrupt
        return get_best_epoch(progress.history)

    def _start_logging(self, start_recording: Callable[[], Sequence[ExperimentLogger]], batch: Batch) -> None:
        self._loggers = start_recording()
        for experiment_logger in () if self.progress.step else self._loggers:
            experiment_logger.log_picture(draw_batch(batch))

    def _is_validation_step(self, completed_steps: int) -> bool:
        return completed_steps % self._validation_interval == 0 or completed_steps == self.total_steps

    def _read_results(self, results: list[StepResult]) -> float:
        """Copy the steps' results to the host in one transfer, and return the last loss. Every save follows this."""
        scalars = [
            scalar.float() for result in results for scalar in (result.gradient_norm, *result.losses.values())
        ]
        values = iter(torch.stack(scalars).tolist())
        local_results = [(next(values), {name: next(values) for name in result.losses}) for result in results]
        scaler = self.train_step.scaler
        for rank_results in zip(*self.ranks.gather(local_results), strict=True):
            losses: Counter[str] = Counter()
            for _, rank_losses in rank_results:
                losses.update(rank_losses)
            # In fp16, the scaler skips a step whose gradients overflow.
            has_gradient = (
                scaler.get_scale() > MIN_LOSS_SCALE if scaler.is_enabled() else isfinite(rank_results[0][0])
            )
            if not (isfinite(losses["loss"]) and has_gradient):
                raise FfkitError(
                    f"The loss or its gradient is not finite at step {self.progress.step + 1}: training has diverged. "
                    f"Start a new run with a `learning_rate` below {self.train_step.settings.learning_rate:g}."
                )
            self.progress.add_step(losses)
        return self.progress.losses[-1]

    def _end_epoch(self) -> Epoch:
        progress, step_losses = self.progress, self.progress.losses
        with self.train_step.ema.use_in_model():
            self.ranks.broadcast_buffers(self.model)
            metrics = self.validation.compute_metrics(self.model)
        epoch = Epoch(
            epoch=len(progress.history) + 1,
            step=progress.step,
            train_loss=fmean(step_losses),
            extra_losses={name: fmean(values) for name, values in progress.extra_losses.items()},
            on_blends=self.validation.is_on_blends,
            **metrics,
        )
        progress.history.append(epoch)
        progress.losses, progress.extra_losses = [], {}
        self.ranks.run_on_rank_zero(lambda: self._save_epoch(epoch, step_losses))
        return epoch

    def _save_epoch(self, epoch: Epoch, step_losses: list[float]) -> None:
        scalars = list_scalars(
            epoch, step_losses, lambda step: self.train_step.get_learning_rates(step, self.total_steps)[0]
        )
        for experiment_logger in self._loggers:
            experiment_logger.log_scalars(scalars, epoch.epoch)
        # Before the best weights: a repeated epoch can turn out worse, and must not have replaced them.
        self._save_last()
        self._publish_epoch()

    def _publish_epoch(self) -> None:
        history = self.progress.history
        if history[-1] is get_best_epoch(history):
            with self.train_step.ema.use_in_model():
                write_checkpoint(
                    self.directory / BEST_FILENAME, Checkpoint.from_model(self.progress, self.model)
                )
        write_history(self.directory / "history.csv", history)
        plot_history(self.directory / "curves.png", history)

    def _save_last(self) -> None:
        checkpoint = Checkpoint.from_model(self.progress, self.model)
        checkpoint.add_training_state(
            self.train_step.optimiser, self.train_step.scaler, self.train_step.ema.tensors
        )
        write_checkpoint(self.directory / LAST_FILENAME, checkpoint)
        self._saved_at = time.monotonic()


@contextmanager
def _defer_interrupt() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C into an event, since a half-finished step cannot be saved. A program's handler stays."""
    event = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield event
        return

    def handle_interrupt(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # Logging is not reentrant.
        os.write(2, b"\nSaving a checkpoint. Press Ctrl-C again to stop without it.\n")

    signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
