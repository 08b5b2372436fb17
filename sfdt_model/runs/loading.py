"""Resolve the RUN argument of a command to a loaded detector."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ffkit.core.errors import InputError, check_choice
from ffkit.system.files import StrPath, expand_user_path
from sfdt_model.hardware import choose_device, explain_out_of_memory, has_fast_bf16
from sfdt_model.models.published import PUBLISHED_DETECTORS
from sfdt_model.models.scoring import has_fp32_head
from sfdt_model.settings import PRECISIONS
from sfdt_model.user_code import is_code_name

from .external import load_published_detector, load_user_detector
from .records import RECORD_FILENAME
from .run import Detector, load_best_checkpoint


@explain_out_of_memory()
@torch.random.fork_rng(devices=[])  # initialising a network would advance the caller's generator
def load_run(
    path: StrPath | nn.Module,
    device: str = "auto",
    *,
    model: str | nn.Module | None = None,
    arguments: Mapping[str, Any] | None = None,
    weights: StrPath | None = None,
    trained_on: str | Sequence[str] = (),
    precision: str = "auto",
) -> Detector:
    """Load a run's best checkpoint, or an external detector. Only code that the caller names is executed.

    Args:
        path: A run directory; a published detector, such as `gend-clip`; a user-defined detector, as
            `my_net.py:MyNet` or as a module; or a weights file for `model`.
        device: `auto`, `cpu` or `cuda`.
        model: For a run of a user-defined detector, or a weights file: its name, or a module to load into.
        arguments: The constructor arguments of an external detector.
        weights: An external detector's weights file. For a run, the frozen weights of its transformer.
        trained_on: An external detector's training data: datasets or stores, such as `ffpp` or
            `shards/mine:train`, or `none`. `evaluate` requires it, to exclude those videos from the test.
        precision: `fp32`, or `bf16`, which is faster with hardware support and changes scores slightly.
            `auto` selects bf16 for a run on a pretrained transformer, as its validation did.

    Returns:
        The detector, for `score`, `evaluate` and `predict`.
    """
    check_choice("precision", precision, PRECISIONS)
    sources = (trained_on,) if isinstance(trained_on, str) else tuple(trained_on)
    name = path if isinstance(path, nn.Module) else str(path)
    if isinstance(name, str) and name.lower().endswith(".onnx"):
        raise InputError(
            f"{name} works only with `ffkit predict` and `load_onnx`. Pass the run that it came from."
        )
    if isinstance(name, str) and expand_user_path(name).is_file():
        weights, name, model = name, _infer_model(expand_user_path(name)) if model is None else model, None
    weights_path = expand_user_path(weights) if weights else None
    if weights_path and not weights_path.is_file():
        raise InputError(f"`weights` must be a file, and {weights} is not one.")
    detector: Detector
    if isinstance(name, str) and _is_run_name(name):
        if arguments or sources:
            raise InputError(f"A run records its `arguments` and `trained_on`. Omit them for {name}.")
        detector = load_best_checkpoint(expand_user_path(name), choose_device(device), model, weights_path)
    elif model is not None:
        raise InputError("`model` applies only to a run directory or a weights file. Omit it.")
    elif isinstance(name, str) and name in PUBLISHED_DETECTORS:
        if arguments:
            raise InputError(f"{name} takes no `arguments`, got {', '.join(arguments)}. Omit them.")
        detector = load_published_detector(name, choose_device(device), weights_path, sources)
    else:
        detector = load_user_detector(name, choose_device(device), arguments or {}, weights_path, sources)
    return replace(detector, precision=get_default_precision(detector) if precision == "auto" else precision)


def get_default_precision(detector: Detector) -> str:
    """Return the precision of its validation. Without one, return fp32, as used for published results."""
    is_mixed = detector.epoch and has_fp32_head(detector.model) and has_fast_bf16(detector.device)
    return "bf16" if is_mixed else "fp32"


def _is_run_name(name: str) -> bool:
    """Return whether to load `name` as a run directory. A misspelt published detector is an error."""
    path = expand_user_path(name)
    if name in PUBLISHED_DETECTORS or is_code_name(name):
        return (path / RECORD_FILENAME).is_file()
    if (
        not path.exists()
        and len(path.parts) == 1
        and (similar := get_close_matches(name, PUBLISHED_DETECTORS, cutoff=0.5))
    ):
        raise InputError(f"{name} is not a run directory. Similar published detectors: {', '.join(similar)}.")
    return True


def _infer_model(weights: Path) -> str:
    for name, published in PUBLISHED_DETECTORS.items():
        if published.file == weights.name:
            return name
    raise InputError(
        f"{weights} is a file. Pass a run directory, or specify the model of these weights: "
        f'`model="my_net.py:MyNet"`, or one of {", ".join(PUBLISHED_DETECTORS)}.'
    )
