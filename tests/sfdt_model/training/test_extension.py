"""A new detector needs only a row of the registry, and a new recipe no edit to the trainer."""

import csv
from pathlib import Path

import numpy as np
import pytest

from ffkit import FaceDataset, Store
from ffkit.core.errors import InputError
from tests.sfdt_model.support import make_marked_video, run_ffkit_json
from tests.stores import write_store
from tests.support import require_module, run_ffkit

torch = require_module("torch")

from sfdt_model import Compute, ModelSpec, Recipe, TrainSettings, load_run, settings, train  # noqa: E402
from sfdt_model.models.scoring import Scorer  # noqa: E402
from sfdt_model.training.batches import BatchSource  # noqa: E402


class OneLogit(torch.nn.Module):
    input_size, mean, std = 32, (0.5, 0.25, 0), (0.5, 0.25, 1)

    def __init__(self, spec=None, init=None):
        super().__init__()
        self.linear = torch.nn.Linear(3, 1)

    def forward(self, images):
        return self.linear(images.mean(dim=(2, 3)))[:, 0]


@pytest.fixture(autouse=True)
def registry_entry(monkeypatch):
    monkeypatch.setitem(settings.MODELS, "one-logit", f"{__name__}:OneLogit")


def train_one_logit(store, **options):
    requested = TrainSettings(model=ModelSpec(name="one-logit"), epochs=1, batch_size=16, **options)
    return train(store, "run", requested, Compute(device="cpu", precision="fp32", micro_batch=6))


def test_single_logit_detector_with_custom_normalisation_trains_and_scores(store):
    run_ffkit("train", store, "--model", "one-logit", "--epochs", 1, "--batch-size", 16, "--out", "run")
    with Path(run_ffkit_json("eval", "run")["out"], "scores.csv").open() as file:
        saved = [float(row["score"]) for row in csv.DictReader(file) if row["score"]]
    weight, bias = (tensor.detach().numpy() for tensor in load_run("run", "cpu").model.parameters())
    colours = np.array([face["image"].mean(axis=(0, 1)) for face in FaceDataset(store, "test")]) / 255
    logits = (colours - OneLogit.mean) / OneLogit.std @ weight[0] + bias
    assert saved == pytest.approx(1 / (1 + np.exp(-logits)), abs=1e-5)


def test_invalid_logit_shape_is_rejected():
    model = OneLogit()
    model.forward = lambda images: torch.zeros(len(images), 1000)
    with pytest.raises(InputError, match=r"N x 2 logits.*\(1, 1000\)"):
        Scorer(model, torch.device("cpu")).score(np.zeros((1, 32, 32, 3), np.uint8))


def test_loss_receives_all_keys_of_the_planned_samples(store, monkeypatch):
    batches = []

    def compute_constant_loss(output, batch):
        batches.append(batch)
        return output.logits.sum() * 0 + 3

    monkeypatch.setattr(BatchSource, "plan_pass", lambda *_: np.arange(48)[::-1].reshape(3, 16))
    best = train_one_logit(store, recipe=Recipe(losses={compute_constant_loss: 1})).best
    assert (best.step, best.train_loss) == pytest.approx((3, 3))
    samples = list(FaceDataset(store, "train"))[::-1]
    provenance = {"method", "dataset", "fake_source", "fake_source_index"}
    assert all(batch.keys() == samples[0].keys() | provenance for batch in batches)
    for key in ("video", "frame", "label", "landmarks"):
        actual = np.concatenate([batch[key] for batch in batches])
        np.testing.assert_array_equal(actual, [sample[key] for sample in samples])


def test_method_filter_keeps_reals_with_a_method_name():
    kinds = [(0, "youtube"), (0, "actors"), (1, "swap"), (1, "reenact")]
    videos = [
        make_marked_video(f"{method}/{split}.mp4", label, split, method=method)
        for split in ("train", "val", "test")
        for label, method in kinds
    ]
    store = write_store(Path("named"), videos)
    run_ffkit("train", store, "--model", "one-logit", "--epochs", 1, "--method", "swap", "--out", "run")
    seen = load_run("run").training_videos.digests
    assert {video.method for video in Store(store).videos if video.digest in seen} == {
        "youtube",
        "actors",
        "swap",
    }
    tested = run_ffkit_json("eval", "run", "--method", "swap")
    assert (tested["real_videos"], tested["fake_videos"]) == (2, 1)


def test_training_opens_its_store_once(store, monkeypatch):
    opened, open_store = [], Store.__init__
    monkeypatch.setattr(Store, "__init__", lambda *a, **k: opened.append(a[1]) or open_store(*a, **k))
    train_one_logit(store)
    assert opened == [store]


def test_weights_outside_the_optimiser_accumulate_no_gradients(store):
    class BiasAlone(OneLogit):
        def optimiser(self, learning_rate):
            return torch.optim.SGD([self.linear.bias], learning_rate)

        def forward(self, images):
            stale.append(self.training and self.linear.weight.grad is not None)
            return super().forward(images)

    stale = []
    train(store, "run", TrainSettings(steps=3, batch_size=4), Compute(device="cpu"), model=BiasAlone())
    assert stale and not any(stale)
