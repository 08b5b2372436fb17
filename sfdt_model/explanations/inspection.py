"""Inspect a network on one face: Grad-CAM, the last feature grid, and ASFF's weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import isqrt

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ffkit.core.errors import InputError
from ffkit.core.records import FAKE, REAL
from sfdt_model.models.detector import to_detector_input
from sfdt_model.models.scoring import Scorer
from sfdt_model.nn.adapted import PretrainedSFDT
from sfdt_model.nn.asff import LevelWeights


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Inspection:
    crop: np.ndarray
    visible_crop: np.ndarray
    """The region of the crop that the grids below cover."""
    score: float
    layer: str
    """The name of the network's last grid of features."""
    heatmap: np.ndarray
    """That layer's Grad-CAM of the fake logit minus the real logit, at the crop's size and not normalised."""
    channels: np.ndarray
    """That layer's C x H x W activations."""
    channel_weights: np.ndarray
    """Each channel's weight in Grad-CAM."""
    level_weights: np.ndarray | None
    """ASFF's weights, stages x H x W. None for a network without ASFF."""


def inspect_face(scorer: Scorer, crop: np.ndarray) -> Inspection:
    """Record a network's activations and gradients while it scores one face.

    Args:
        scorer: A loaded detector.
        crop: One RGB uint8 face. Or a clip, whose middle frame is inspected.

    Returns:
        The score, Grad-CAM and the last grid's activations.
    """
    model = scorer.model.eval()
    with _record_outputs(model) as outputs, torch.enable_grad(), _disable_cudnn():
        images = to_detector_input(model, crop[None], scorer.device).requires_grad_()
        logits = replace(scorer, precision="fp32").run_model(images).logits[0]
        layer, grid, gradient = _find_last_grid(model, outputs, logits[FAKE] - logits[REAL])
    score = float(scorer.score([crop])[0])
    if crop.ndim == 4:
        middle = len(grid) // 2
        crop, grid, gradient = crop[len(crop) // 2], grid[middle, None], gradient[middle, None]
    weights = gradient.mean(dim=(2, 3), keepdim=True)
    evidence = (weights * grid).sum(dim=1, keepdim=True).relu()
    heatmap = F.interpolate(_pad_to_input(model, evidence), crop.shape[:2], mode="bilinear")[0, 0]
    asff_outputs = [output for name, output in outputs if isinstance(model.get_submodule(name), LevelWeights)]
    return Inspection(
        crop=crop,
        visible_crop=_get_visible_crop(model, crop),
        score=score,
        layer=layer,
        heatmap=_to_array(heatmap),
        channels=_to_array(grid[0]),
        channel_weights=_to_array(weights.flatten()),
        level_weights=_to_array(asff_outputs[0][0]) if asff_outputs else None,
    )


@contextmanager
def _disable_cudnn() -> Iterator[None]:
    """cuDNN's RNNs have no backward pass in evaluation mode. `cudnn.flags` would also reset the precision."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


@contextmanager
def _record_outputs(model: nn.Module) -> Iterator[list[tuple[str, Tensor]]]:
    """Collect each layer's name and output, in order of completion."""
    outputs: list[tuple[str, Tensor]] = []

    def record_output(name: str, module: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            outputs.append((name, output))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(record_output, name)))
        yield outputs


def _find_last_grid(
    model: nn.Module, outputs: list[tuple[str, Tensor]], margin: Tensor
) -> tuple[str, Tensor, Tensor]:
    """Return the name, activations and gradient of the last spatial features that `margin` depends on.

    A transformer's first half is skipped: Grad-CAM of its patch embedding is unrelated to the score.
    """
    start = len(outputs) // 2 if any(output.ndim == 3 for _, output in outputs) else 0
    candidates = [(name, output) for name, output in reversed(outputs[start:]) if output.requires_grad]
    grids = [(name, grid) for name, grid in candidates if grid.ndim == 4 and grid.size(2) == grid.size(3) > 1]
    norms = {name for name, module in model.named_modules() if isinstance(module, nn.LayerNorm)}
    tokens = [(name, output) for name, output in candidates if output.ndim == 3 and name in norms]
    for name, output in grids or tokens:
        (gradient,) = torch.autograd.grad(margin, output, retain_graph=True, allow_unused=True)
        if gradient is not None and output.ndim == 3:
            output, gradient = _to_grid(output), _to_grid(gradient)
        if gradient is not None and output.shape[2] > 1 and (grids or gradient.any()):
            return name, output, gradient
    raise InputError(
        f"Grad-CAM requires a grid of channels in the last layers, and {type(model).__name__} has none. "
        "Explain SFDT, a convolutional network or a vision transformer."
    )


def _get_visible_crop(model: nn.Module, crop: np.ndarray) -> np.ndarray:
    if not isinstance(model, PretrainedSFDT):
        return crop
    planes = F.interpolate(torch.tensor(crop).permute(2, 0, 1)[None], model.input_size)
    return model.crop_window(planes)[0].permute(1, 2, 0).numpy()


def _pad_to_input(model: nn.Module, evidence: Tensor) -> Tensor:
    """Pad the map with zeros if the detector uses only a window of its input."""
    if not isinstance(model, PretrainedSFDT):
        return evidence
    padded = evidence.new_zeros(1, 1, model.input_size, model.input_size)
    window = model.crop_window(padded)
    window.copy_(F.interpolate(evidence, window.shape[2:], mode="bilinear").detach())
    return padded


def _to_grid(tokens: Tensor) -> Tensor:
    """Reshape a vision transformer's patch tokens, which follow its class token and any registers."""
    side = isqrt(tokens.shape[1])
    return tokens[:, -(side**2) :].transpose(1, 2).unflatten(2, (side, side))


def _to_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy()
