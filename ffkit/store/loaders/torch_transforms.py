"""The torch-dependent part of `transforms.py`: v2 pipelines and thread-local random numbers."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# The sampling functions and tensor methods that accept a `generator`.
_SAMPLER_NAME = re.compile(
    r"_?(rand(n|int|perm|om)?|normal|uniform|bernoulli|multinomial|sample_dirichlet)_?"
)
_IN_PLACE_SAMPLERS: dict[Any, Any] = {torch.rand_like: Tensor.uniform_, torch.randn_like: Tensor.normal_}


class SeededGeneratorMode(TorchFunctionMode):
    """A context in which this thread's torch random numbers come from a seeded generator.

    torchvision accepts no generator, and would share the global one with other threads and the model's dropout.
    """

    def __init__(self, seed: int):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function in _IN_PLACE_SAMPLERS and "generator" not in kwargs:
            return _IN_PLACE_SAMPLERS[function](torch.empty_like(*args, **kwargs), generator=self.generator)
        if _SAMPLER_NAME.fullmatch(getattr(function, "__name__", "")) and kwargs.get("generator") is None:
            kwargs["generator"] = self.generator
        return function(*args, **kwargs)


def apply_v2(
    pipeline: Any, image: np.ndarray, mask: np.ndarray | None, points: np.ndarray
) -> tuple[Any, Tensor | None, np.ndarray]:
    """Apply a v2 pipeline to an image, and its geometric steps to the mask and the points."""
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    inputs = {"image": image, "points": tv_tensors.KeyPoints(points, canvas_size=image.shape[:2])}
    if mask is not None:
        inputs["mask"] = tv_tensors.Mask(mask.copy())
    for step in _flatten_steps(pipeline):
        if not isinstance(step, v2.Transform) or isinstance(step, v2.Lambda | v2.ToTensor | v2.ToPILImage):
            inputs["image"] = step(inputs["image"])
            continue
        if isinstance(inputs["image"], np.ndarray):  # v2 would skip an array, but transform the other inputs
            inputs["image"] = v2.functional.to_image(inputs["image"].copy())
        inputs = step(inputs)
    outputs = {
        k: value.as_subclass(Tensor) if isinstance(value, Tensor) else value for k, value in inputs.items()
    }
    return outputs["image"], outputs.get("mask"), outputs["points"].numpy()


def _flatten_steps(pipeline: Any) -> Iterator[Callable[..., Any]]:
    from torchvision.transforms import v2

    if isinstance(pipeline, v2.Compose):
        for step in pipeline.transforms:
            yield from _flatten_steps(step)
    else:
        yield pipeline
