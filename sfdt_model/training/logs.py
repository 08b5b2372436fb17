"""Training's progress, and its history as a table, as curves and as scalars."""

import logging
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from msgspec import structs
from tqdm import tqdm

from ffkit.system.files import write_csv, write_figure
from sfdt_model.runs.checkpoints import Epoch, get_best_epoch

from .loggers import Scalar

logger = logging.getLogger(__name__)

STEPS_BEFORE_ESTIMATE = 5
CURVES = {
    "Loss": {"train_loss": "training", "val_loss": "validation"},
    "Validation AUC": {"val_frame_auc": "by frame", "val_video_auc": "by video"},
}


class ProgressBar:
    """Also logs the estimated remaining time, so that a log file has it too."""

    def __init__(self, steps: range, epochs: int, *, visible: bool):
        self._bar = tqdm(
            desc="Training",
            initial=steps.start,
            total=steps.stop,
            unit="step",
            smoothing=0.05,
            leave=False,
            disable=None if visible else True,
        )
        self._step, self._total_steps, self._epochs = steps.start, steps.stop, epochs
        self._timed_steps = -1  # the first step may compile the model, so timing starts after it
        self._start_time = time.monotonic()

    def close(self) -> None:
        self._bar.close()

    def advance(self, step_count: int, loss: float) -> None:
        self._step += step_count
        self._timed_steps += step_count
        if self._timed_steps == 0:
            self._start_time = time.monotonic()
        elif self._timed_steps - step_count < STEPS_BEFORE_ESTIMATE <= self._timed_steps:
            _log_line(f"Estimated remaining time: {self._estimate_remaining_time()}, plus validation.")
        self._bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
        self._bar.update(step_count)

    def report(self, epoch: Epoch) -> None:
        position = (
            f"Epoch {epoch.epoch}/{self._epochs}"
            if self._epochs
            else f"Step {epoch.step}/{self._total_steps}"
        )
        extras = "".join(f", {name} {loss:.3f}" for name, loss in epoch.extra_losses.items())
        has_estimate = self._timed_steps and self._step < self._total_steps
        _log_line(
            f"{position}: loss {epoch.train_loss:.3f}{extras}; validation loss {epoch.val_loss:.3f}, video AUC "
            f"{epoch.val_video_auc:.1%}{f'; {self._estimate_remaining_time()} remaining' if has_estimate else ''}"
        )

    def _estimate_remaining_time(self) -> timedelta:
        step_seconds = (time.monotonic() - self._start_time) / self._timed_steps
        return timedelta(seconds=round(step_seconds * (self._total_steps - self._step)))


def _log_line(line: str) -> None:
    with tqdm.external_write_mode():
        logger.info(line)


def write_history(path: Path, history: Sequence[Epoch]) -> None:
    rows = [_to_columns(epoch) for epoch in history]
    header = list(dict.fromkeys(name for row in rows for name in row))
    write_csv(path, header, ([row.get(name, "") for name in header] for row in rows))


def _to_columns(epoch: Epoch) -> dict[str, float]:
    columns = {name: value for name, value in structs.asdict(epoch).items() if value is not None}
    del columns["on_blends"]
    return columns | {f"train_{name}": loss for name, loss in columns.pop("extra_losses").items()}


def list_scalars(
    epoch: Epoch, step_losses: Sequence[float], get_rate: Callable[[int], float]
) -> list[Scalar]:
    """List an interval's values for the loggers. `get_rate` maps a step, counted from 0, to its learning rate."""
    scalars = []
    for step, loss in enumerate(step_losses, epoch.step - len(step_losses) + 1):
        scalars += [("train/step_loss", step, loss), ("train/learning_rate", step, get_rate(step - 1))]
    return scalars + [
        (name.replace("_", "/", 1), epoch.step, value)
        for name, value in _to_columns(epoch).items()
        if name.startswith(("train_", "val_"))
    ]


def plot_history(path: Path, history: Sequence[Epoch]) -> None:
    figure = Figure(figsize=(9, 3.6))
    # An automatic layout would take nearly as long as the drawing.
    figure.subplots_adjust(0.08, 0.14, 0.98, 0.91, wspace=0.2)
    numbers = [epoch.epoch for epoch in history]
    for axes, (title, curves) in zip(figure.subplots(1, 2), CURVES.items(), strict=True):
        for field, label in curves.items():
            axes.plot(numbers, [getattr(epoch, field) for epoch in history], marker=".", label=label)
        axes.axvline(get_best_epoch(history).epoch, color="grey", linestyle=":", label="chosen epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(title=title, xlabel="Epoch")
        axes.legend()
    write_figure(path, figure)
