"""Experiment trackers. TensorBoard's files are always written; W&B and MLflow receive the same values."""

import io
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import msgspec
from PIL import Image, ImageDraw
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from ffkit.core.errors import FfkitError, InputError, get_first_line
from ffkit.system.environment import override_environment
from ffkit.system.files import write_bytes
from sfdt_model.libraries import get_install_instruction
from sfdt_model.runs.records import RunRecord

from .batches import Batch

type Scalar = tuple[str, int, float]
"""A name, a step and a value."""

PICTURE_NAME = "batch"
MAX_PICTURE_COLUMNS, TILE_PX, CAPTION_PX = 8, 160, 16


class ExperimentLogger(Protocol):
    def log_scalars(self, scalars: Sequence[Scalar], epoch: int) -> None:
        """Log the values of one validation interval, which are sorted by step."""

    def log_picture(self, picture: Image.Image) -> None: ...


class TensorBoardLogger:
    """Writes one whole file per call. Unlike `SummaryWriter`'s appends from a thread, that fails cleanly on a full
    disk, and an interval that a killed run repeats is replaced, not duplicated.
    """

    def __init__(self, directory: Path):
        self._directory = directory

    def log_scalars(self, scalars: Sequence[Scalar], epoch: int) -> None:
        self._write_events(
            epoch, [(step, {"tag": name, "simple_value": value}) for name, step, value in scalars]
        )

    def log_picture(self, picture: Image.Image) -> None:
        picture.save(png := io.BytesIO(), "PNG")
        image = {"width": picture.width, "height": picture.height, "encoded_image_string": png.getvalue()}
        self._write_events(0, [(1, {"tag": PICTURE_NAME, "image": image})])

    def _write_events(self, file_number: int, values: Sequence[tuple[int, dict[str, Any]]]) -> None:
        records = RecordWriter(content := io.BytesIO())
        for step, value in values:
            event = Event(wall_time=time.time(), step=step, summary={"value": [value]})
            records.write(event.SerializeToString())
        write_bytes(self._directory / f"events.out.tfevents.{file_number:06d}", content.getvalue())


class WandbLogger:
    def __init__(self, run_id: str | None, name: str, config: dict[str, Any], directory: Path):
        import wandb

        self._run = wandb.init(
            id=run_id, resume="allow", name=name, config=config, dir=directory, reinit="create_new"
        )
        self.run_id = self._run.id
        # W&B's own step must increase, which a resumed run's need not.
        self._run.define_metric("*", step_metric="step")

    def log_scalars(self, scalars: Sequence[Scalar], epoch: int) -> None:
        rows: dict[int, dict[str, float]] = {}
        for name, step, value in scalars:
            rows.setdefault(step, {"step": step})[name] = value
        for row in rows.values():
            self._run.log(row)

    def log_picture(self, picture: Image.Image) -> None:
        import wandb

        self._run.log({PICTURE_NAME: wandb.Image(picture), "step": 1})

    def close(self, *, is_finished: bool) -> None:
        self._run.finish(exit_code=0 if is_finished else 1)


class MlflowLogger:
    def __init__(self, run_id: str | None, name: str, config: dict[str, Any], directory: Path):
        import mlflow

        self._client = mlflow.MlflowClient()
        if run_id is None:
            # Only the fluent API resolves the experiment from $MLFLOW_EXPERIMENT_NAME or `set_experiment`.
            with mlflow.start_run(run_name=name, nested=bool(mlflow.active_run())) as run:
                mlflow.log_params(config)
            run_id = run.info.run_id
        self.run_id = run_id
        self._client.update_run(run_id, status="RUNNING")

    def log_scalars(self, scalars: Sequence[Scalar], epoch: int) -> None:
        from mlflow.entities import Metric

        milliseconds = time.time_ns() // 10**6
        metrics = [Metric(name, value, milliseconds, step) for name, step, value in scalars]
        self._client.log_batch(self.run_id, metrics)

    def log_picture(self, picture: Image.Image) -> None:
        self._client.log_image(self.run_id, picture, f"{PICTURE_NAME}.png")

    def close(self, *, is_finished: bool) -> None:
        self._client.set_terminated(self.run_id, "FINISHED" if is_finished else "KILLED")


TRACKERS: dict[str, type[WandbLogger | MlflowLogger]] = {"wandb": WandbLogger, "mlflow": MlflowLogger}


def check_logger(name: str) -> None:
    if not find_spec(name):
        raise InputError(f'`logger="{name}"` requires {name}. {get_install_instruction(name)}')


@contextmanager
def open_loggers(name: str, directory: Path, record: RunRecord) -> Iterator[list[ExperimentLogger]]:
    """Yield TensorBoard's logger, and the tracker `name`. A resumed run continues the tracker's run."""
    tensorboard = TensorBoardLogger(directory / "tensorboard")
    if name not in TRACKERS:
        yield [tensorboard]
        return
    id_path = directory / f"{name}-run-id.txt"
    run_id = id_path.read_text() if id_path.is_file() else None
    with override_environment(WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true"):
        try:
            tracker = TRACKERS[name](run_id, directory.name, msgspec.to_builtins(record.settings), directory)
        except (
            Exception
        ) as error:  # the libraries raise their own, their HTTP clients' and their databases' errors
            raise FfkitError(
                f'`logger="{name}"` failed to start ({get_first_line(error)}). Check its login and address, '
                "or omit `logger`."
            ) from error
        is_finished = False
        try:
            write_bytes(id_path, tracker.run_id.encode())
            yield [tensorboard, tracker]
            is_finished = True
        finally:
            tracker.close(is_finished=is_finished)


def draw_batch(batch: Batch) -> Image.Image:
    """Draw the first faces of a batch, each real above the next fake. Fakes of every source come first."""
    sources = batch["fake_source"]
    starts = sorted(
        range(0, len(sources) - 1, 2), key=lambda start: sources[: start + 1].count(sources[start + 1])
    )
    starts = starts[:MAX_PICTURE_COLUMNS] or [0]
    picture = Image.new("RGB", (len(starts) * TILE_PX, 2 * (TILE_PX + CAPTION_PX)), "white")
    for column, start in enumerate(starts):
        for row, index in enumerate(range(start, min(start + 2, len(sources)))):
            pixels = batch["image"][index].numpy()
            face = Image.fromarray(pixels.reshape(-1, *pixels.shape[-3:])[0])  # of a clip, the first frame
            left, top = column * TILE_PX, row * (TILE_PX + CAPTION_PX)
            picture.paste(face.resize((TILE_PX, TILE_PX)), (left, top + CAPTION_PX))
            caption = (batch["method"][index] or "fake") if sources[index] else "real"
            ImageDraw.Draw(picture).text((left + 2, top + 2), caption, "black")
    return picture
