"""Detectors that return probabilities instead of logits, whose output must not get a second sigmoid."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .detector import get_clip_length, get_input_size, run_detector, to_detector_input

_ACTIVATIONS = ("sigmoid", "sigmoid_", "special_expit", "hardsigmoid", "softmax", "special_softmax")
_EPSILON = 1e-12


class _ActivationRecorder(TorchFunctionMode):
    """Keeps the results of the activations that give one or two values per sample."""

    def __init__(self, max_size: int):
        super().__init__()
        self.values, self._max_size = [torch.zeros(0)], max_size

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _ACTIVATIONS and result.numel() <= self._max_size:
            self.values.append(result.flatten().float().cpu())
        return result


def create_probe_crops(size: int, clip_length: int) -> np.ndarray:
    """Return nine noisy images, or constant clips: the corners of the RGB cube, and grey."""
    colours = np.vstack([np.indices((2, 2, 2)).reshape(3, -1).T * 191, (96, 96, 96)])
    crops = (colours[:, None, None] + np.random.default_rng(0).integers(65, size=(9, size, size, 3))).astype(
        np.uint8
    )
    return crops[:, None].repeat(clip_length, axis=1) if clip_length else crops


@torch.inference_mode()
def detect_probabilities(model: nn.Module, device: torch.device) -> bool:
    """Return whether the detector's output is a probability. Small logits also lie in [0, 1], so that is not enough."""
    crops = create_probe_crops(get_input_size(model), get_clip_length(model))
    with _ActivationRecorder(2 * len(crops)) as recorder:
        outputs = run_detector(model, to_detector_input(model, crops, device)).logits.float().cpu()
    fake = outputs[:, 1]
    if not is_in_unit_interval(outputs):
        return False
    is_activation = torch.isin(fake, torch.cat(recorder.values)).all()
    is_normalised = outputs[:, 0].any() and torch.allclose(outputs.sum(dim=1), torch.ones(()), atol=1e-5)
    return bool(is_activation or is_normalised or (fake.min() < 0.01 and fake.max() > 0.99))


def is_in_unit_interval(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def to_logits(outputs: Tensor) -> Tensor:
    """Convert N x 2 probabilities. A single probability of fake arrives paired with 0 for real."""
    real, fake = outputs.float().unbind(dim=1)
    return torch.stack([torch.where(real > 0, real, 1 - fake), fake], dim=1).clamp(min=_EPSILON).log()
