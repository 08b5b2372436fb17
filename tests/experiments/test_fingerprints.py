"""Finished work is looked up by directory name. These names are from a released version: never edit them."""

from pathlib import Path

import pytest
from msgspec import defstruct

from ffkit.experiments.model_steps import TrainingStep
from ffkit.experiments.sources import Source, StoreCache, Subset
from ffkit.experiments.steps import EvaluationSpec
from ffkit.perturb import Variant
from ffkit.store import Settings
from sfdt_model.settings import EvalSettings, ModelSpec, TrainSettings
from tests.experiments.support import BLUR_PIPELINE, run_pipeline, write_pipeline

STORE = Path(__file__).parents[1] / "store/format_v1/raw"


def add_field(settings):
    return defstruct(settings.__name__, [("new", int, 7)], bases=(settings,), kw_only=True)


def get_scores_directory(training, evaluation, variant=None):
    subset = Subset(Source(STORE, Settings(), "folder", "", StoreCache()), "official", (), ())
    model = TrainingStep(Path(), "", training.seed, (subset,), training)
    return EvaluationSpec(model, subset, evaluation).get_scores_path(variant).parent.as_posix()


@pytest.mark.parametrize("transform", [lambda settings: settings, add_field], ids=["current", "new field"])
def test_model_and_score_directory_names_are_stable(transform):
    spec, training, evaluation = map(transform, (ModelSpec, TrainSettings, EvalSettings))
    default = training(model=spec(name="sfdt-tiny"))
    modified = training(model=spec(name="sfdt-nano", asff=False), seed=3, epochs=2, methods=("swap",))
    assert (
        get_scores_directory(default, evaluation(split="test", scheme="official"))
        == "folder-sfdt-tiny-seed0-549a0a225c/eval/folder-732b7ef8cd"
    )
    assert (
        get_scores_directory(modified, evaluation(split="test", scheme="official"), Variant("blur", 2))
        == "folder-sfdt-nano-no-asff-seed3-c0a1c7299e/eval/folder-blur-2-497562fb79"
    )


def test_new_field_changes_the_name_when_set():
    training = add_field(TrainSettings)
    assert get_scores_directory(training(new=8), EvalSettings()) != get_scores_directory(
        training(), EvalSettings()
    )


def test_store_directory_name_is_stable(celebdf):
    assert run_pipeline(write_pipeline(BLUR_PIPELINE), "--dry-run")["steps"][0]["step"].endswith(
        "celebdf-7d2cd000a9"
    )
