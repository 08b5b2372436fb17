"""The GPU engine. It runs the face detector's ONNX graph with torch, which training requires anyway.

Frames are uploaded once; colour conversion, resizing and warping run in batches.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

from ffkit.core.errors import InputError
from ffkit.faces.alignment.rotation import Size
from ffkit.system.cuda import disable_tf32

from .engine import Engine, FrameLike
from .network import INPUT_NAME, Graph, Network, build_gpu_error


class TorchEngine(Engine):
    """Decoding threads may share one instance. A lock serialises them, which bounds GPU memory."""

    pixels_per_call = 2 << 20

    def __init__(self, graph: Graph, device: str):
        self._device = torch.device(device)
        super().__init__(Network(graph, TorchGraph(graph, self._device)))
        self._lock = threading.Lock()
        self._volume = torch.empty(0)
        self._depth_by_frame: dict[int, int] = {}

    @contextmanager
    def hold_frames(self, frames: Sequence[FrameLike]) -> Iterator[None]:
        # The host copies are made outside the lock, in parallel with other threads.
        sources = [np.stack(frame.yuv.planes) if frame.yuv else np.array(frame.get_rgb()) for frame in frames]
        height, width = max(frame.height for frame in frames), max(frame.width for frame in frames)
        with self._lock, disable_tf32():
            try:
                self._volume = torch.zeros((1, 3, len(frames), height, width), device=self._device)
                self._depth_by_frame = {frame.index: depth for depth, frame in enumerate(frames)}
                for depth, (frame, source) in enumerate(zip(frames, sources, strict=True)):
                    pixels = self._upload_frame(frame, source)
                    self._volume[0, :, depth, : frame.height, : frame.width] = pixels
                yield
            except RuntimeError as error:  # out of memory, or a CUDA error: the video is not the cause
                raise build_gpu_error(error) from error
            finally:
                self._volume = torch.empty(0)

    def crop_frames(self, frames: Sequence[FrameLike], affines: np.ndarray, size: int) -> list[np.ndarray]:
        batch_size = max(1, self.pixels_per_call // size**2)
        batches = (slice(start, start + batch_size) for start in range(0, len(frames), batch_size))
        return [
            image
            for batch in batches
            for image in self._warp_frames(frames[batch], affines[batch], (size, size)).cpu().numpy()
        ]

    def _upload_frame(self, frame: FrameLike, source: np.ndarray) -> torch.Tensor:
        pixels = torch.from_numpy(source).to(self._device)
        if not frame.yuv:
            return pixels.permute(2, 0, 1)
        to_rgb = torch.from_numpy(frame.yuv.rgb_matrix).to(self._device)
        rgb = torch.addmm(to_rgb[:, 3:], to_rgb[:, :3], pixels.flatten(1).float())
        return rgb.round_().clamp_(0, 255).view(pixels.shape)

    def _warp_frames(self, frames: Sequence[FrameLike], affines: np.ndarray, size: Size) -> torch.Tensor:
        """Warp in one call: the frames are the slices of a volume, and each output samples one slice."""
        width, height = size
        inverse = np.linalg.inv(affines[:, :, :2].astype(np.float64))
        to_volume = np.zeros((len(frames), 3, 3))
        to_volume[:, :2] = np.concatenate([inverse, -inverse @ affines[:, :, 2:]], axis=2)
        to_volume[:, 2, 2] = [self._depth_by_frame[frame.index] for frame in frames]
        # grid_sample runs from -1 to 1 between the outer edges of the volume.
        to_volume[:, :, 2] += 0.5
        to_volume *= 2 / np.array(self._volume.shape[:1:-1])[:, None]
        to_volume[:, :, 2] -= 1
        x_step, y_step, start = torch.tensor(to_volume, dtype=torch.float32, device=self._device).unbind(2)
        columns = torch.arange(width, device=self._device)[:, None] * x_step[:, None, None]
        rows = torch.arange(height, device=self._device)[:, None, None] * y_step[:, None, None]
        grid = columns + (rows + start[:, None, None])
        sampled = functional.grid_sample(self._volume, grid[None], align_corners=False)[0]
        return sampled.round_().to(torch.uint8).permute(1, 2, 3, 0).contiguous()


def _parse_window(attributes: dict[str, Any]) -> dict[str, Any]:
    pads = attributes.get("pads", [0] * 4)
    if pads[:2] != pads[2:] or attributes.get("auto_pad", b"NOTSET") != b"NOTSET":
        raise InputError(
            'The face detector has asymmetric padding, which ffkit cannot run on a GPU. Use `device="cpu"`.'
        )
    return {"stride": attributes.get("strides", 1), "padding": pads[:2]}


def _parse_pooling(attributes: dict[str, Any]) -> dict[str, Any]:
    ceil_mode = bool(attributes.get("ceil_mode"))
    return {"kernel_size": attributes["kernel_shape"], "ceil_mode": ceil_mode, **_parse_window(attributes)}


# Each takes the node's attributes, then its inputs. `rewrite_graph` has fixed the forms of Cast, Reshape and Resize.
_OPERATORS: dict[str, Callable[..., torch.Tensor]] = {
    "Add": lambda _, left, right: left + right,
    "AveragePool": lambda attrs, x: functional.avg_pool2d(
        x, count_include_pad=bool(attrs.get("count_include_pad")), **_parse_pooling(attrs)
    ),
    "BatchNormalization": lambda attrs, x, scale, bias, mean, variance: functional.batch_norm(
        x, mean, variance, scale, bias, eps=attrs.get("epsilon", 1e-5)
    ),
    "Cast": lambda _, x: x.float(),
    "Concat": lambda attrs, *parts: torch.cat(parts, attrs["axis"]),
    "Conv": lambda attrs, x, weight, bias=None: functional.conv2d(
        x,
        weight,
        bias,
        dilation=attrs.get("dilations", 1),
        groups=attrs.get("group", 1),
        **_parse_window(attrs),
    ),
    "MaxPool": lambda attrs, x: functional.max_pool2d(x, **_parse_pooling(attrs)),
    "Mul": lambda _, left, right: left * right,
    "Relu": lambda _, x: x.relu(),
    "Reshape": lambda _, x, shape: x.reshape(len(x), *shape[1:]),
    "Resize": lambda _, x, *__: functional.interpolate(x, scale_factor=2.0),
    "Sigmoid": lambda _, x: x.sigmoid(),
    "Transpose": lambda attrs, x: x.permute(attrs["perm"]),
}


class TorchGraph:
    """Maps images on `device` to the network's output on the host."""

    def __init__(self, graph: Graph, device: torch.device):
        proto = onnx.load_from_string(graph.content).graph
        if unsupported := {node.op_type for node in proto.node} - _OPERATORS.keys():
            raise InputError(
                f"The face detector uses {', '.join(sorted(unsupported))}, which ffkit cannot run on a GPU. "
                'Use `device="cpu"`.'
            )
        arrays = {weight.name: numpy_helper.to_array(weight) for weight in proto.initializer}
        # Shapes stay on the host, where reading them does not synchronise with the GPU.
        self._weights = {
            name: array.tolist() if array.dtype == np.int64 else torch.tensor(array, device=device)
            for name, array in arrays.items()
        }
        last_use = {name: step for step, node in enumerate(proto.node) for name in node.input}
        self._steps = [
            (
                _OPERATORS[node.op_type],
                {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute},
                list(node.input),
                node.output[0],
                {name for name in node.input if last_use[name] == step},
            )
            for step, node in enumerate(proto.node)
        ]

    def __call__(self, images: torch.Tensor) -> np.ndarray:
        values = {**self._weights, INPUT_NAME: images}
        # TF32 would move landmarks away from the CPU's.
        with torch.inference_mode(), disable_tf32():
            for operator, attributes, inputs, output, released_names in self._steps:
                values[output] = result = operator(attributes, *(values[name] for name in inputs))
                for name in released_names:
                    del values[name]
        return result.cpu().numpy()
