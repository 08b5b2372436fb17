"""Times a training step of SFDT's backbone against timm's `mvitv2_tiny`: `python -m benchmarks.backbone`.

Requires timm. Runs on the GPU if there is one.
"""

import time
from collections.abc import Callable
from statistics import median

import timm
import torch
from torch import Tensor, nn

from benchmarks.measuring import describe_hardware
from ffkit.cli.output import print_table
from sfdt_model import build_model
from sfdt_model.hardware import choose_device, describe_device, has_fast_bf16
from sfdt_model.models.detector import to_detector_output

DEVICE = choose_device("auto")
IS_GPU = DEVICE.type == "cuda"
BATCH_SIZE = 64 if IS_GPU else 8
WARM_UP_ROUNDS, ROUNDS = (5, 30) if IS_GPU else (1, 5)


class BackboneClassifier(nn.Module):
    """SFDT's backbone with a head like timm's, so that both run the same computation."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone, self.head = build_model("sfdt-tiny").backbone, nn.Linear(768, 2)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images)[1][-1].mean(dim=(2, 3)))


def create_training_step(model: nn.Module, *, bf16: bool, compiled: bool = False) -> Callable[[], float]:
    """Create a function that runs forward, backward and fused Adam, and returns the elapsed seconds."""
    optimiser = torch.optim.Adam(model.to(DEVICE).parameters(), lr=1e-5, fused=True)
    forward = torch.compile(model) if compiled else model
    images, labels = (
        torch.randn(BATCH_SIZE, 3, 224, 224, device=DEVICE),
        torch.arange(BATCH_SIZE, device=DEVICE) % 2,
    )

    def run_step() -> float:
        start = time.perf_counter()
        with torch.autocast(DEVICE.type, torch.bfloat16, bf16):
            loss = nn.functional.cross_entropy(to_detector_output(forward(images)).logits, labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        loss.item()  # synchronises with the GPU
        return time.perf_counter() - start

    return run_step


def time_steps() -> dict[tuple[str, str], float]:
    """Return the median milliseconds per image. The models are interleaved to cancel speed drift."""
    steps = {}
    for precision in ["fp32"] * (not IS_GPU) + ["bf16"] * (IS_GPU or has_fast_bf16(DEVICE)):
        bf16 = precision == "bf16"
        reference = timm.create_model("mvitv2_tiny", num_classes=2, drop_path_rate=0.1)
        steps["timm", precision] = create_training_step(reference, bf16=bf16)
        steps["backbone", precision] = create_training_step(BackboneClassifier(), bf16=bf16, compiled=IS_GPU)
        if not IS_GPU:  # compiling it would take minutes
            steps["SFDT", precision] = create_training_step(build_model("sfdt-tiny"), bf16=bf16)
    rounds = [{name: step() for name, step in steps.items()} for _ in range(WARM_UP_ROUNDS + ROUNDS)]
    return {
        name: 1000 * median(times[name] for times in rounds[WARM_UP_ROUNDS:]) / BATCH_SIZE for name in steps
    }


def report_steps(timings: dict[tuple[str, str], float]) -> None:
    baseline = "bf16" if IS_GPU else "fp32"
    rows = [(*name, round(ms, 2), round(timings["timm", baseline] / ms, 2)) for name, ms in timings.items()]
    print_table(("model", "precision", "ms per image", f"speed against timm in {baseline}"), rows)
    for (model, precision), ms in timings.items():
        if model == "SFDT":
            print(f"In {precision}, SFDT timings {ms / timings['backbone', precision]:.2f}x its backbone.")


if __name__ == "__main__":
    print(f"{describe_hardware()}; torch {torch.__version__}, timm {timm.__version__}")
    print(
        f"{describe_device(DEVICE)}, {torch.get_num_threads()} threads, {BATCH_SIZE} images of 224 px per step\n"
    )
    report_steps(time_steps())
