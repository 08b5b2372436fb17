"""Changes to a detector that speed up training, and are undone afterwards."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from sfdt_model.models.scoring import has_fp32_head

from .compute import ComputePlan, list_repeated_blocks


@contextmanager
def accelerate_model(model: nn.Module, plan: ComputePlan) -> Iterator[None]:
    """Within the block, keep frozen linear layers in bf16, and compile the repeated blocks, as far as `plan` allows."""
    with ExitStack() as stack:
        if plan.precision == "bf16" and has_fp32_head(model):  # then validation runs under autocast too
            # Autocast caches only trainable weights, and would cast these again in every step.
            layers = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
            for weights in (weights for layer in layers for weights in layer.parameters()):
                if not weights.requires_grad:
                    stack.callback(_restore_weights, weights, weights.data.cpu())
                    weights.data = weights.data.bfloat16()
        for block in list_repeated_blocks(model) if plan.compile else ():
            block.forward = _compile_for_training(block)
            stack.callback(delattr, block, "forward")
        yield


def _restore_weights(weights: nn.Parameter, original: torch.Tensor) -> None:
    weights.data = original.to(weights.device)


def _compile_for_training(block: nn.Module) -> Callable[..., Any]:
    """All blocks share one compiled graph. Validation stays eager, as each of its batch sizes would compile again."""
    eager, compiled = block.forward, torch.compile(block.forward, dynamic=False)
    return lambda *arguments, **keywords: (compiled if block.training else eager)(*arguments, **keywords)
