import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.sfdt_model.prediction.support import DETECTOR, draw_frame
from tests.sfdt_model.support import make_marked_video, run_ffkit_json
from tests.stores import write_store
from tests.support import require_module, run_ffkit

torch = require_module("torch")
require_module("onnxscript")

from sfdt_model import export_onnx, load_onnx, load_run  # noqa: E402
from sfdt_model.nn.adapted import LoRA  # noqa: E402
from sfdt_model.nn.dynamic_filter import DynamicFilter  # noqa: E402

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from ffkit.cli import main; main()"


class FilteredNetwork(torch.nn.Module):
    """Has each layer that the export rewrites."""

    input_size = 6

    def __init__(self):
        super().__init__()
        self.stem, self.filter = torch.nn.Conv2d(3, 4, 1), DynamicFilter(4, 6)
        self.head = LoRA(torch.nn.Linear(144, 2), 2)
        for weights in (self.filter.filters, self.head.up):
            torch.nn.init.normal_(weights)

    def forward(self, images):
        return self.head(self.filter(self.stem(images)).flatten(1))


def test_onnx_scores_match_torch():
    torch.manual_seed(0)
    run = load_run(FilteredNetwork())
    export_onnx(run, "net.onnx")
    crops = (
        np.random.default_rng(0).integers(256, size=(5, 4, 4, 3), dtype=np.uint8).repeat(64, 1).repeat(64, 2)
    )
    assert np.ptp(expected := run.score(crops)) > 0.1
    assert load_onnx("net.onnx").score(crops) == pytest.approx(expected, abs=1e-4)
    content = Path("net.onnx").read_bytes()
    assert isinstance(run.model.head, LoRA) and b"head.up" not in content and __file__.encode() not in content


def write_cast_store(real_count):
    """Each video has a stronger cast than the last, and the last two reals overlap the fakes."""
    videos = []
    for label, casts in enumerate((range(real_count), range(real_count - 2, real_count + 3))):
        for cast in casts:
            videos.append(video := make_marked_video(f"{label}-{cast}.mp4", label, "test"))
            video.images[:] = (130, 95 + 2 * cast + label, 100)
    return write_store(Path(f"store{real_count}"), videos)


def test_calibrated_threshold_reaches_predict_without_torch(detector, tmp_path):
    command = ("calibrate", DETECTOR, write_cast_store(9), "--trained-on", "none")
    assert "requires 99 " in run_ffkit(*command, status=2).stderr
    assert detector.read_calibration() is None
    result = run_ffkit_json(*command, "--fpr", 0.2)
    # A new real exceeds the second highest of 9 with probability 0.2. That has green 109, and the next score 110.
    assert result["threshold"] == pytest.approx(1 / (1 + np.exp(-50 * ((109.5 - 130) / 255 + 0.1))), abs=1e-4)
    assert (result["measured_fpr"], result["measured_tpr"]) == (1 / 9, 1)

    Image.fromarray(draw_frame("fake")).save("a.png")
    (expected,) = run_ffkit_json("predict", DETECTOR, "a.png")["videos"]
    assert expected["threshold"] == result["threshold"] and expected["probability"] > 0.5
    run_ffkit("export", DETECTOR, "--format", "onnx", "--out", "net.onnx")
    offline = {
        "HOME": str(tmp_path / "empty"),
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": str(Path(__file__).parents[3]),
    }
    arguments = [sys.executable, "-c", WITHOUT_TORCH, "predict", "net.onnx", "a.png", "--json"]
    (actual,) = json.loads(subprocess.check_output(arguments, env=offline))["videos"]
    assert (actual["verdict"], actual["threshold"]) == ("fake", result["threshold"])
    assert actual["score"] == pytest.approx(expected["score"], abs=1e-4)
    assert "does not apply" in run_ffkit("predict", "net.onnx", "a.png", "--device", "cuda", status=2).stderr


def test_invalid_onnx_file_is_rejected():
    Path("bad.onnx").write_text("text")
    assert "cannot load bad.onnx" in run_ffkit("predict", "bad.onnx", "bad.onnx", status=2).stderr
