"""Running a face detector in ONNX Runtime, and decoding any runtime's output to candidate faces."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from ffkit.core.errors import FfkitError, InputError, get_first_line
from ffkit.system.environment import override_environment

INPUT_NAME = "images"
YUNET_MIN_CONFIDENCE, SCRFD_MIN_CONFIDENCE = 0.6, 0.5
_import_lock = threading.Lock()


class FaceDetector(Protocol):
    def detect_candidates(self, images: Any) -> tuple[np.ndarray, np.ndarray]:
        """For NxHxWx3 uint8 RGB, return each detection's image index, and the detections before suppression."""


@dataclass(frozen=True)
class Graph:
    """A network in the format that `graph.rewrite_graph` produces."""

    content: bytes = field(repr=False)
    is_yunet: bool
    strides: list[int]
    anchors_per_cell: int


@dataclass(frozen=True)
class Network:
    graph: Graph
    run: Callable[[Any], np.ndarray]

    def detect_candidates(self, images: Any) -> tuple[np.ndarray, np.ndarray]:
        output, graph = self.run(images), self.graph
        confidences = _compute_sigmoid(output[..., 0])
        if graph.is_yunet:
            confidences = np.sqrt(confidences * _compute_sigmoid(output[..., 1]))
        threshold = YUNET_MIN_CONFIDENCE if graph.is_yunet else SCRFD_MIN_CONFIDENCE
        image_indices, anchor_indices = selected = np.nonzero(confidences >= threshold)
        anchors = _build_anchors(*images.shape[1:3], tuple(graph.strides), graph.anchors_per_cell)
        grid, offsets = anchors[anchor_indices], output[selected][:, -14:].reshape(-1, 7, 2)
        if graph.is_yunet:  # a centre and the logarithm of a size
            centre, half_size = offsets[:, 0].copy(), np.exp(offsets[:, 1]) / 2
            offsets[:, 0], offsets[:, 1] = centre - half_size, centre + half_size
        else:  # distances to the four sides
            offsets[:, 0] *= -1
        points = (offsets + grid[:, None, :2]) * grid[:, None, 2:]
        return image_indices, np.column_stack([points.reshape(-1, 14), confidences[selected]])


def _compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.tanh(logits / 2) / 2 + 0.5  # unlike `exp`, it cannot overflow


@lru_cache(maxsize=64)
def _build_anchors(height: int, width: int, strides: tuple[int, ...], per_cell: int) -> np.ndarray:
    """Return each anchor's column, row and stride."""
    levels = []
    for stride in strides:
        rows, columns = np.indices((-(-height // stride), -(-width // stride))).reshape(2, -1)
        levels.append(np.column_stack([columns, rows, np.full(len(rows), stride)]).repeat(per_cell, axis=0))
    return np.concatenate(levels).astype(np.float32)


@cache
def import_onnxruntime() -> Any:
    """Import with telemetry disabled. The variable is read only during the import, so it is restored afterwards."""
    with _import_lock, override_environment(ORT_DISABLE_TELEMETRY="1"):
        return import_module("onnxruntime")


def create_onnx_runner(graph: Graph, gpu: int | None = None) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that runs `graph` on a batch of images, on the GPU with index `gpu` or on one CPU thread."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    options.enable_mem_pattern = False  # it would keep a plan and a buffer for every input shape
    providers: list[Any] = ["CPUExecutionProvider"]
    if gpu is not None:
        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            raise InputError("onnxruntime-gpu could use the GPU too, but is not installed.")
        cuda = {
            "device_id": gpu,
            "gpu_mem_limit": 2**30,
            "use_tf32": 0,
            "cudnn_conv_algo_search": "HEURISTIC",
        }
        providers.insert(0, ("CUDAExecutionProvider", cuda))
    try:
        session = onnxruntime.InferenceSession(graph.content, options, providers=providers, enable_fallback=0)
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise InputError(f"ONNX Runtime cannot load the face detector: {error}") from error
    if gpu is not None and "CUDAExecutionProvider" not in session.get_providers():
        raise InputError(
            "onnxruntime-gpu could not start CUDA. Install the CUDA and cuDNN that it was built for."
        )

    def run_session(images: np.ndarray) -> np.ndarray:
        try:
            return session.run(None, {INPUT_NAME: images})[0]
        except Exception as error:
            if gpu is None:
                raise
            raise build_gpu_error(error) from error

    return run_session


def build_gpu_error(error: Exception) -> FfkitError:
    cause = get_first_line(error)
    return FfkitError(f'The GPU failed ({cause}). Run the same command again, or with `device="cpu"`.')
