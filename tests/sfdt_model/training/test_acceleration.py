"""The speed-ups of a transformer change no result. The GPU's memory is simulated."""

from dataclasses import replace

import pytest

from tests.support import require_module

torch = require_module("torch")
require_module("timm")

from sfdt_model import build_model  # noqa: E402
from sfdt_model.training.acceleration import accelerate_model  # noqa: E402
from sfdt_model.training.compute import ComputePlan, scale_batch_size  # noqa: E402

PLAN = ComputePlan(device=torch.device("cpu"), micro_batch=2)


def compute_gradients(model, plan):
    model.zero_grad()
    with plan.autocast():
        images = torch.linspace(-2, 2, 2 * 3 * 32 * 32).sin().view(2, 3, 32, 32)
        model(images).features[:, 0].sum().backward()
    return torch.cat([weights.grad.flatten() for weights in model.parameters() if weights.grad is not None])


@pytest.fixture
def model():
    return build_model("linear:test_vit", init="random", arguments={"size": 32, "lora_rank": 2})


def test_frozen_weights_in_bf16_give_the_same_gradients_and_are_restored(model):
    plan, state = replace(PLAN, precision="bf16"), {name: t.clone() for name, t in model.state_dict().items()}
    expected = compute_gradients(model, plan)
    with accelerate_model(model, plan):
        assert model.transformer.blocks[0].mlp.fc1.weight.dtype == torch.bfloat16
        assert expected.any() and compute_gradients(model, plan).equal(expected)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_blocks_share_their_graph_and_validation_compiles_nothing(model):
    graphs = []

    def record_graph(graph, _inputs):
        graphs.append(graph)
        return graph

    expected = compute_gradients(model, PLAN)
    with (
        torch.compiler.set_stance(force_backend=record_graph),
        accelerate_model(model, replace(PLAN, compile=True)),
    ):
        torch.testing.assert_close(compute_gradients(model, PLAN), expected)
        model.eval()(torch.zeros(3, 3, 32, 32))
    # The first block differs, as its input requires no gradient.
    assert len(graphs) == 2 < len(model.transformer.blocks)
    assert "forward" not in vars(model.transformer.blocks[0])


@pytest.mark.parametrize(
    ("gigabytes", "rank_count", "face_count", "expected"),
    [
        (80, 1, 128_000, 64),
        (15, 1, 128_000, 32),
        (8, 1, 128_000, 16),
        (80, 8, 128_000, 256),
        (80, 1, 9_600, 16),
    ],
)
def test_batch_size_follows_the_gpus_and_the_data(monkeypatch, gigabytes, rank_count, face_count, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, gigabytes * 2**30))
    assert scale_batch_size(16, face_count, torch.device("cuda"), rank_count) == expected
    assert scale_batch_size(16, face_count, torch.device("cpu"), rank_count) == 16
