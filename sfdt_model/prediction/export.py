"""Export a detector as one ONNX file: from uint8 face crops to scores, with all that prediction requires."""

import copy
import dataclasses
from pathlib import Path

import msgspec
import numpy as np
import onnxscript  # noqa: F401 - torch imports it late, with an error that names no remedy
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ffkit import __version__
from ffkit.core.errors import FfkitError, InputError, get_first_line
from ffkit.core.records import FAKE
from ffkit.extract import load_face_detector
from ffkit.system.files import StrPath, expand_user_path, make_temporary_path, translate_write_errors
from sfdt_model.models.detector import get_input_size, get_normalisation, to_detector_output
from sfdt_model.models.probabilities import create_probe_crops, to_logits
from sfdt_model.nn.adapted import LoRA
from sfdt_model.runs.run import Detector

from .onnx_detector import INPUT_NAME, METADATA_KEY, OUTPUT_NAME, OnnxMetadata, load_onnx
from .predictor import resolve_threshold

MAX_SCORE_DIFFERENCE = 0.005


class _ScoringGraph(nn.Module):
    """Equals `Scorer.score`. Resizing is a matrix product, because runtimes differ in their antialiasing."""

    def __init__(self, run: Detector):
        super().__init__()
        self.model = _merge_lora(copy.deepcopy(run.model).cpu())
        self.returns_probabilities = run.returns_probabilities
        crop_size, size = run.profile.extraction.size, get_input_size(run.model)
        weights = F.interpolate(
            torch.eye(crop_size)[None, None], (crop_size, size), mode="bilinear", antialias=True
        )
        self.resize = None if crop_size == size else nn.Buffer(weights[0, 0])
        mean, std = (
            255 * torch.as_tensor(v).float().cpu().reshape(-1, 1, 1) for v in get_normalisation(run.model)
        )
        self.mean, self.std = nn.Buffer(mean), nn.Buffer(std)

    def forward(self, faces: Tensor) -> Tensor:
        images = faces.float().movedim(-1, -3)
        if self.resize is not None:
            images = self.resize.T @ (images @ self.resize)
        logits = to_detector_output(self.model((images - self.mean) / self.std)).logits
        return (to_logits(logits) if self.returns_probabilities else logits).double().softmax(dim=1)[:, FAKE]


def export_onnx(run: Detector, out: StrPath) -> float:
    """Write `run` with its preprocessing, crop settings, face detector and threshold to one ONNX file.

    Args:
        run: The result of `load_run`.
        out: The file, which is written only if its scores match torch's.

    Returns:
        The largest difference between its scores and torch's, on generated images.
    """
    if (path := expand_user_path(out)).suffix.lower() != ".onnx":
        raise InputError(f"`out` must end in .onnx, got {out}.")
    profile, face_detector = run.profile, load_face_detector(run.profile.extraction)
    metadata = OnnxMetadata(
        ffkit_version=__version__,
        threshold=resolve_threshold(run, None),
        profile=profile,
        calibration=run.read_calibration(),
        face_detector_name=face_detector.name,
        face_detector_weights=face_detector.content,
    )
    crops = create_probe_crops(profile.extraction.size, profile.clip_length)
    program = _trace_program(run, torch.from_numpy(crops[:2]))
    program.model.metadata_props[METADATA_KEY] = msgspec.json.encode(metadata).decode()
    temporary = make_temporary_path(path.parent)
    try:
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_bytes(program.model_proto.SerializeToString())
        difference = _measure_difference(run, temporary, crops)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    return difference


def _trace_program(run: Detector, example: Tensor) -> torch.onnx.ONNXProgram:
    try:
        with torch.no_grad():
            program = torch.onnx.export(
                _ScoringGraph(run).eval(),
                (example,),
                input_names=[INPUT_NAME],
                output_names=[OUTPUT_NAME],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = get_first_line(error.__cause__ if isinstance(error.__cause__, Exception) else error)
        raise FfkitError(f"torch cannot export {run.profile.info.name} to ONNX: {cause}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program


def _measure_difference(run: Detector, path: Path, crops: np.ndarray) -> float:
    expected = dataclasses.replace(run, precision="fp32").score(crops)
    difference = float(np.abs(load_onnx(path).score(crops) - expected).max())
    if not difference <= MAX_SCORE_DIFFERENCE:
        raise FfkitError(
            f"The ONNX scores of {run.profile.info.name} differ from torch's by {difference:.3g}, and the limit is "
            f"{MAX_SCORE_DIFFERENCE}. Nothing was written. Remove randomness and data-dependent branches."
        )
    return difference


def _merge_lora(model: nn.Module) -> nn.Module:
    for name, module in list(model.named_modules()):
        if isinstance(module, LoRA):
            module.frozen.weight = nn.Parameter(module.weight.detach())
            model.set_submodule(name, module.frozen)
    return model
