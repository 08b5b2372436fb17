"""An exported detector in ONNX Runtime. It requires neither torch nor a network connection."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from ffkit.core.errors import InputError, get_first_line
from ffkit.extract import FaceDetectorModel, import_onnxruntime
from ffkit.system.cpu import count_usable_cores
from ffkit.system.files import StrPath, expand_user_path
from sfdt_model.runs.profile import Calibration, DetectorProfile

METADATA_KEY, INPUT_NAME, OUTPUT_NAME = "ffkit", "faces", "scores"
FORMAT_VERSION = 1
_FACES_PER_BATCH = 4


class OnnxMetadata(Struct, frozen=True, kw_only=True):
    """The JSON document under `METADATA_KEY` in the file's metadata."""

    format_version: int = FORMAT_VERSION
    ffkit_version: str
    threshold: float
    profile: DetectorProfile
    calibration: Calibration | None
    face_detector_name: str
    face_detector_weights: bytes


@dataclass(frozen=True)
class OnnxDetector:
    profile: DetectorProfile
    face_detector: FaceDetectorModel
    _calibration: Calibration | None
    _session: Any = field(repr=False)

    def read_calibration(self) -> Calibration | None:
        return self._calibration

    def score(self, crops: np.ndarray | Sequence[np.ndarray]) -> np.ndarray:
        """Return the probability that each RGB uint8 face crop, or clip, is fake."""
        size, length = self.profile.extraction.size, self.profile.clip_length
        shape = (*([length] if length else []), size, size, 3)
        batch_size, scores = 1 if length else _FACES_PER_BATCH, [np.zeros(0)]
        for start in range(0, len(crops), batch_size):
            batch = np.asarray(crops[start : start + batch_size])
            if batch.dtype != np.uint8 or batch.shape[1:] != shape:
                raise InputError(f"Each crop must be RGB uint8 {shape}, not {batch.dtype} {batch.shape[1:]}.")
            scores += self._session.run([OUTPUT_NAME], {INPUT_NAME: batch})
        return np.concatenate(scores)


def load_onnx(path: StrPath) -> OnnxDetector:
    """Load a detector that `export_onnx` wrote. It runs on the CPU.

    Args:
        path: The ONNX file.

    Returns:
        The detector, for `score` and `predict`.
    """
    if not (file := expand_user_path(path)).is_file():
        raise InputError(f"{path} is not a file. `ffkit export RUN --format onnx` writes one.")
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = count_usable_cores(), 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # decoding shares the cores
    try:
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise InputError(f"ONNX Runtime cannot load {path}: {get_first_line(error)}") from error
    document = session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, "")
    try:
        metadata = msgspec.json.decode(document, type=OnnxMetadata)
    except msgspec.DecodeError as error:
        raise InputError(
            f"{path} has no valid ffkit metadata ({error}). Write it with `ffkit export RUN --format onnx`."
        ) from error
    if metadata.format_version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {metadata.format_version}. Upgrade ffkit to {metadata.ffkit_version}."
        )
    face_detector = FaceDetectorModel(metadata.face_detector_name, metadata.face_detector_weights)
    return OnnxDetector(metadata.profile, face_detector, metadata.calibration, session)
