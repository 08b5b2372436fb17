"""Results of detectors that were trained outside ffkit."""

from pathlib import Path

import pytest

from tests.sfdt_model.support import run_ffkit_json
from tests.support import require_module

torch = require_module("torch")

from sfdt_model import read_evaluation  # noqa: E402

SOURCE = """
import torch

class Net(torch.nn.Linear):
    input_size = 32

    def __init__(self, checkpoint=None):
        super().__init__(3, 1, bias=False)
        if checkpoint:
            self.load_state_dict(torch.load(checkpoint))

    def forward(self, images):
        return super().forward(images.mean(dim=(2, 3)))
"""


@pytest.mark.parametrize("options", [("--weights", "best.pth"), ("--model-arg", "checkpoint=best.pth")])
def test_results_are_keyed_by_weights_digest(store, options):
    Path("net.py").write_text(SOURCE)
    results = []
    for sign in (1.0, -1.0, 1.0):
        torch.save({"weight": torch.tensor([[sign, -sign, 0]])}, "best.pth")
        results.append(run_ffkit_json("eval", "net.py:Net", store, *options, "--trained-on", "none"))
    assert results[0] == results[2]
    for result, expected_auc in zip(results[:2], (1, 0), strict=True):
        saved = read_evaluation(result["out"])
        assert saved.video.auc == expected_auc
        assert len(saved.weights_digest) == 16 and result["out"].endswith(saved.weights_digest)
