"""Every logger receives the learning rate and a picture of a batch. W&B and MLflow run offline."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.sfdt_model.support import QUICK_OPTIONS, train_until_step
from tests.support import require_module, run_ffkit

require_module("torch")

OPTIONS = (*QUICK_OPTIONS, "--recipe", "ffkit", "--steps", 4, "--learning-rate", 0.002, "--out", "run")
EXPECTED_RATES = pytest.approx([0.002, 0.002, 0.0015, 0.0005])  # one step of warm-up, then half a cosine


def test_tensorboard_and_mlflow_continue_one_run_after_an_interruption(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")  # creating a database takes ten seconds
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("mlruns").absolute().as_uri())
    client = require_module("mlflow").MlflowClient()
    train_until_step(2, store, *OPTIONS, "--logger", "mlflow")
    run_ffkit("train", store, *OPTIONS, "--logger", "mlflow")
    (run,) = client.search_runs(["0"])
    assert (run.info.status, run.data.params["recipe"]) == ("FINISHED", "ffkit")
    rates = client.get_metric_history(run.info.run_id, "train/learning_rate")
    assert [rate.value for rate in sorted(rates, key=lambda rate: rate.step)] == EXPECTED_RATES
    picture = Image.open(client.download_artifacts(run.info.run_id, "batch.png"))
    assert picture.size == (1280, 352) and np.std(picture) > 0

    accumulator = require_module("tensorboard.backend.event_processing.event_accumulator")
    events = accumulator.EventAccumulator("run/tensorboard").Reload()
    assert [event.value for event in events.Scalars("train/learning_rate")] == EXPECTED_RATES
    assert [image.width for image in events.Images("batch")] == [1280]


def test_wandb_receives_the_values_without_error_reporting(store, monkeypatch):
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(Path.cwd()))
    monkeypatch.setenv("WANDB_MODE", "offline")
    wandb, rows = require_module("wandb"), []
    log = wandb.Run.log

    def record_row(run, row):
        assert os.environ["WANDB_ERROR_REPORTING"] == "false"
        rows.append(row)
        log(run, row)

    monkeypatch.setattr(wandb.Run, "log", record_row)
    try:
        run_ffkit("train", store, *OPTIONS, "--logger", "wandb")
    finally:
        wandb.teardown()
    assert [row["train/learning_rate"] for row in rows[1:]] == EXPECTED_RATES
    assert "val/video_auc" in rows[-1]
    assert len(list(Path("run/wandb").glob("offline-run-*/files/media/images/batch*.png"))) == 1
