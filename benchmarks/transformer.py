"""DINOv2-S with LoRA: a training step beside timm with peft, and scoring beside a plain loop.

python -m benchmarks.transformer        needs peft, and runs on the GPU if there is one
"""

import time
from collections.abc import Callable
from statistics import median

import numpy as np
import timm
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from benchmarks.backbone import BATCH_SIZE, DEVICE, ROUNDS, WARM_UP_ROUNDS, create_training_step
from benchmarks.measuring import describe_hardware
from sfdt_model import build_model, to_input
from sfdt_model.hardware import describe_device
from sfdt_model.models.scoring import Scorer
from sfdt_model.models.transformers import SHORT_NAMES

RANK, SIZE = 16, 224
FACES = np.random.default_rng(0).integers(0, 256, (2 * BATCH_SIZE, 256, 256, 3), np.uint8)


def build_with_ffkit() -> nn.Module:
    return build_model("linear:dinov2", init="random", arguments={"lora_rank": RANK, "size": SIZE})


def build_with_peft(transformer: str = "dinov2", size: int = SIZE) -> nn.Module:
    """The same weights train as in `build_with_ffkit`: LoRA on the attention, the LayerNorms and the head."""
    model = timm.create_model(SHORT_NAMES[transformer][0], num_classes=2, img_size=size)
    inject_adapter_in_model(LoraConfig(r=RANK, target_modules=r".*attn\.(qkv|proj)"), model)
    for module in model.modules():
        if isinstance(module, nn.LayerNorm) or module is model.head:
            module.requires_grad_(True)
    return model


def create_timer(function: Callable[[], object]) -> Callable[[], float]:
    def measure_seconds() -> float:
        start_time = time.perf_counter()
        function()
        return time.perf_counter() - start_time

    return measure_seconds


def print_costs(title: str, timers: dict[str, Callable[[], float]], image_count: int) -> None:
    """The timers alternate, and the first is the baseline."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(WARM_UP_ROUNDS + ROUNDS)]
    costs = {
        name: 1000 * median(costs[name] for costs in rounds[WARM_UP_ROUNDS:]) / image_count for name in timers
    }
    first = next(iter(costs.values()))
    print(f"{title}: " + ", ".join(f"{name} {ms:.3g} ms ({first / ms:.2f}x)" for name, ms in costs.items()))


def main() -> None:
    print(
        f"{describe_hardware()}; on {describe_device(DEVICE)} with {torch.get_num_threads()} threads, per image"
    )
    for precision in ("fp32", "bf16"):
        models = {"timm with peft": build_with_peft(), "ffkit": build_with_ffkit()}
        steps = {
            name: create_training_step(model, bf16=precision == "bf16") for name, model in models.items()
        }
        print_costs(f"Training in {precision}", steps, BATCH_SIZE)

    model = build_model("sfdt:dinov2", init="random").to(DEVICE).eval()
    plain = torch.no_grad()(lambda: model(to_input(FACES, model.input_size).to(DEVICE)).softmax(1).cpu())
    timers = {"a plain fp32 loop": create_timer(plain)}
    for precision in ("fp32", "bf16"):
        scorer = Scorer(model, DEVICE, precision=precision)
        timers[f"ffkit in {precision}"] = create_timer(lambda scorer=scorer: scorer.score(FACES))
    print_costs("Scoring with sfdt:dinov2", timers, len(FACES))


if __name__ == "__main__":
    main()
