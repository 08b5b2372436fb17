"""From a batch on the device to its losses."""

from traceback import extract_tb
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ffkit.core.errors import InputError
from ffkit.store import POINT_KEYS
from sfdt_model.models.detector import (
    capture_features,
    create_vector,
    get_input_size,
    get_normalisation,
    to_detector_input,
    to_detector_output,
)
from sfdt_model.nn.output import DetectorOutput
from sfdt_model.recipes import CrossEntropy
from sfdt_model.recipes.recipe import get_part_name

from .batches import Batch
from .compute import ComputePlan, list_repeated_blocks
from .parts import TrainingParts


class Objective(nn.Module):
    """The detector with its losses. Ranks replicate both as one module, since a detector's loss may use weights."""

    def __init__(self, model: nn.Module, parts: TrainingParts, plan: ComputePlan):
        super().__init__()
        self.model, self._parts, self._plan, self._losses = model, parts, plan, parts.losses
        self._batch_transforms = [part for part in parts.recipe.transforms if hasattr(part, "apply_to_batch")]
        self._requires_features = any(
            "features" in getattr(loss, "requires", ["features"]) for loss in self._losses
        )
        compiles_whole = plan.compile and not list_repeated_blocks(model)
        self._forward = torch.compile(model.__call__) if compiles_whole else model.__call__

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the batch's mean losses. `loss` is minimised, and the others are only logged."""
        batch = to_model_batch(batch, self.model)
        for transform in self._batch_transforms:
            batch = transform.apply_to_batch(batch, get_normalisation(self.model)[1])
        with self._plan.autocast(), capture_features(self.model, enabled=self._requires_features) as features:
            raw_output = _to_fp32(self._forward(batch["image"]))
        output = to_detector_output(raw_output, len(batch["image"]))
        output = output._replace(features=features[-1].float()) if features else output
        hook = self._parts.detector_loss
        means = _check_means(hook(raw_output, batch), "The detector's loss", output) if hook else {}
        terms = [means["loss"] if "loss" in means else sum(means.values())]
        for loss, weight in self._losses.items():
            name = get_part_name(loss)
            mean = _check_means({name: _call_loss(loss, output, batch)}, f"The loss {name}", output)
            terms.append(weight * mean[name])
            means |= {} if isinstance(loss, CrossEntropy) else mean
        return means | {"loss": torch.as_tensor(sum(terms))}


def to_model_batch(batch: Batch, detector: nn.Module) -> Batch:
    """Resize and normalise `image`, and bring the points and `mask` (then floats from 0 to 1) to its new size."""
    stored, size = batch["image"], get_input_size(detector)
    batch = {**batch, "image": to_detector_input(detector, stored, stored.device)}
    if "mask" in batch:
        masks = batch["mask"] / 255 if batch["mask"].dtype == torch.uint8 else batch["mask"].float()
        resized = F.interpolate(
            masks.reshape(-1, 1, *masks.shape[-2:]), size, mode="bilinear", antialias=True
        )
        batch["mask"] = resized.reshape(*masks.shape[:-2], size, size).clamp(0, 1)
    if stored.shape[-3:-1] != (size, size) and batch.keys() & {*POINT_KEYS, "affine"}:
        scale = create_vector([size / stored.shape[-2], size / stored.shape[-3]], batch["image"])
        shift = (scale - 1) / 2  # a pixel's coordinates are those of its centre
        batch |= {key: batch[key] * scale + shift for key in POINT_KEYS if key in batch}
        if "affine" in batch:
            batch["affine"] = batch["affine"] * scale[:, None] + F.pad(shift[:, None], (2, 0))
    return batch


def _call_loss(loss: Any, output: DetectorOutput, batch: Batch) -> Any:
    """A plain function declares no requirements, so a missing one surfaces here, in the first forward pass."""
    try:
        return loss(output, batch)
    except (TypeError, AttributeError, KeyError) as error:
        frame = extract_tb(error.__traceback__)[:2][-1]
        missing = [name for name in ("features", "heatmap") if getattr(output, name) is None]
        raise InputError(
            f"The loss {get_part_name(loss)} failed at {frame.filename}:{frame.lineno} with {error!r}. "
            + f"The detector gives no {' and no '.join(missing)}. " * bool(missing)
            + f"The batch has: {', '.join(batch)}."
        ) from error


def _check_means(result: Any, subject: str, output: DetectorOutput) -> dict[str, Tensor]:
    means = result if isinstance(result, dict) else {"loss": result}
    if not means or any(
        not isinstance(mean, Tensor | float | int) or np.shape(mean) for mean in means.values()
    ):
        raise InputError(f"{subject} must return one number for the batch, not {str(result)[:200]}.")
    return {
        name: mean if isinstance(mean, Tensor) else output.logits.new_full((), mean)
        for name, mean in means.items()
    }


def _to_fp32(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.is_floating_point() else value
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))(map(_to_fp32, value))  # `_make`: a named tuple
    return {key: _to_fp32(item) for key, item in value.items()} if type(value) is dict else value
