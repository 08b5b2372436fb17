"""`--init RUN` and `--val-store`."""

import json
from pathlib import Path

from tests.sfdt_model.support import (
    QUICK_OPTIONS,
    get_vit_options,
    make_marked_video,
    run_ffkit_json,
)
from tests.stores import write_store
from tests.support import require_module, run_ffkit

torch = require_module("torch")

from sfdt_model import load_run  # noqa: E402

UNCHANGED_WEIGHTS = ("--steps", 1, "--learning-rate", 1e-12)


def write_other_store(path):
    videos = [
        make_marked_video(f"other/{split}{index}.mp4", index % 2, split, dataset="celebdf")
        for split in ("train", "val", "test")
        for index in range(4)
    ]
    return write_store(path, videos)


def get_parameters(run):
    return torch.cat([weights.flatten() for weights in load_run(run, "cpu").model.parameters()])


def test_fine_tuning_starts_from_the_run_and_inherits_its_training_videos(finished_run, store):
    other = write_other_store(Path("other"))
    trained = run_ffkit_json("train", other, "--init", finished_run, *UNCHANGED_WEIGHTS, "--batch-size", 4)
    assert trained["settings"]["model"]["name"] == "sfdt-pico"
    torch.testing.assert_close(get_parameters(trained["path"]), get_parameters(finished_run))
    parent, child = (
        json.loads(Path(run, "seen.json").read_text()) for run in (finished_run, trained["path"])
    )
    assert set(parent["digests"]) < set(child["digests"])
    overlap = run_ffkit_json("eval", trained["path"], store, "--split", "all")["overlap"]
    assert overlap["trained_on"] == len(parent["digests"])


def test_fine_tuned_transformer_loads_without_its_parent(store, vit_weights):
    run_ffkit("train", store, *get_vit_options(vit_weights), "--steps", 1, "--out", "parent")
    run_ffkit("train", store, "--init", "parent", *UNCHANGED_WEIGHTS, "--out", "child")
    expected = get_parameters("parent")
    Path("parent").rename("moved")
    torch.testing.assert_close(get_parameters("child"), expected)


def test_init_with_another_model_is_rejected(finished_run, store):
    error = run_ffkit("train", store, "--init", finished_run, "--model", "meso4", status=2).stderr
    assert "is a run of sfdt-pico, not of meso4" in error
    assert "is not a training run" in run_ffkit("train", store, "--init", store, status=2).stderr


def test_val_store_replaces_the_val_split_and_counts_as_seen(store):
    other = write_other_store(Path("other"))
    log = run_ffkit("train", store, *QUICK_OPTIONS, "--steps", 1, "--val-store", other, "--out", "run").stderr
    assert "48 training and 16 validation faces" in log
    assert run_ffkit_json("eval", "run", other, "--split", "all")["overlap"]["trained_on"] == 4
    assert run_ffkit_json("eval", "run", store, "--split", "val")["overlap"]["trained_on"] == 0
