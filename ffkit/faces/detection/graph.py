"""Rewriting a published YuNet or SCRFD graph to one interface for all runtimes.

The result takes uint8 RGB images, NxHxWx3, with any N, and with H and W divisible by 32. It has one output,
N x anchors x values: each anchor's confidences as logits, then its box, then its landmarks.
"""

from itertools import batched

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from ffkit.core.errors import InputError
from ffkit.core.face_detectors import BUILT_IN

from .builtin import build_onnx_model
from .models import Model
from .network import INPUT_NAME, Graph

_YUNET_HEADS = (1, 1, 4, 10)  # values per anchor: class, objectness, box, landmarks
_SCRFD_HEADS = (1, 4, 10)
_NEAREST = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def rewrite_graph(model: Model) -> Graph:
    """Rewrite the network of `model`. A change to the result requires a new `devices.GRAPH_VERSION`."""
    load_proto = build_onnx_model if model.name == BUILT_IN else onnx.load_from_string
    try:
        proto = load_proto(model.content)
        outputs = [output.name for output in proto.graph.output]
        is_yunet = "obj_8" in outputs
        if len(outputs) not in ((12,) if is_yunet else (9, 15)):
            raise ValueError(f"it has {len(outputs)} outputs")
        if any(weight.external_data for weight in proto.graph.initializer):
            raise ValueError("it has external data")
        head_widths: tuple[int, ...] = _YUNET_HEADS if is_yunet else _SCRFD_HEADS
        level_count = len(outputs) // len(head_widths)
        editor = _GraphEditor(proto.graph)
        editor.replace_input(is_yunet)
        editor.replace_upsampling()
        feature_maps = [editor.find_feature_map(output) for output in outputs]
        if is_yunet:
            feature_maps = [editor.fuse_heads(feature_maps[i::level_count]) for i in range(level_count)]
            head_widths = (sum(head_widths),)
        editor.prune_graph(editor.concatenate_heads(feature_maps, head_widths))
    except (DecodeError, LookupError, ValueError) as error:
        raise InputError(
            f"{model.name} is neither YuNet nor an SCRFD model with landmarks ({error})."
        ) from error
    del proto.opset_import[:]
    proto.opset_import.append(helper.make_opsetid("", 11))
    proto.ir_version = 6
    strides = [8 << level for level in range(level_count)]
    return Graph(proto.SerializeToString(), is_yunet, strides, anchors_per_cell=2 if len(outputs) == 9 else 1)


class _GraphEditor:
    def __init__(self, graph: onnx.GraphProto):
        self._graph = graph
        self._producers = {name: node for node in graph.node for name in node.output}
        self._weights = {weight.name: weight for weight in graph.initializer}

    def replace_input(self, is_yunet: bool) -> None:
        old_input = next(value.name for value in self._graph.input if value.name not in self._weights)
        channels_first = self._add_node("Transpose", INPUT_NAME, perm=[0, 3, 1, 2])
        pixels = self._add_node("Cast", channels_first, to=TensorProto.FLOAT)
        if not is_yunet:
            centred = self._add_node("Add", pixels, np.float32(-127.5))
            pixels = self._add_node("Mul", centred, np.float32(1 / 128))
        for node in self._graph.node:
            if old_input in node.input:
                node.input[0] = pixels
                if is_yunet:  # it was trained on BGR
                    node.input[1] = self._add_constant(self._get_array(node.input[1])[:, ::-1])

    def replace_upsampling(self) -> None:
        """Upsample by a factor of 2, because some exports upsample to a fixed size."""
        for node in self._graph.node:
            if node.op_type in ("Resize", "Upsample"):
                empty_roi, factors = np.zeros(0, np.float32), np.array([1, 1, 2, 2], np.float32)
                inputs = [node.input[0], self._add_constant(empty_roi), self._add_constant(factors)]
                node.CopyFrom(helper.make_node("Resize", inputs, node.output, **_NEAREST))  # type: ignore[arg-type]

    def find_feature_map(self, output: str) -> str:
        """Return a head's output before flattening, because older exports mix the batch into the spatial axes."""
        while self._producers[output].op_type in ("Sigmoid", "Reshape", "Transpose"):
            output = self._producers[output].input[0]
        return output

    def fuse_heads(self, feature_maps: list[str]) -> str:
        """Fuse one level's YuNet heads. Runtimes process 16 channels at once, so the result costs as much as one."""
        depthwise = [self._producers[name] for name in feature_maps]
        pointwise = [self._producers[node.input[0]] for node in depthwise]

        def concatenate_weights(nodes: list[onnx.NodeProto]) -> list[np.ndarray]:
            return [np.concatenate([self._get_array(node.input[i]) for node in nodes]) for i in (1, 2)]

        features = self._add_node("Conv", pointwise[0].input[0], *concatenate_weights(pointwise))
        weights = concatenate_weights(depthwise)
        return self._add_node("Conv", features, *weights, group=sum(_YUNET_HEADS), pads=[1] * 4)

    def concatenate_heads(self, feature_maps: list[str], head_widths: tuple[int, ...]) -> str:
        head_outputs, level_count = [], len(feature_maps) // len(head_widths)
        for width, names in zip(head_widths, batched(feature_maps, level_count), strict=True):
            level_outputs = []
            for name in names:
                cells = self._add_node("Transpose", name, perm=[0, 2, 3, 1])
                level_outputs.append(self._add_node("Reshape", cells, np.array([0, -1, width], np.int64)))
            head_outputs.append(self._add_node("Concat", *level_outputs, axis=1))
        return self._add_node("Concat", *head_outputs, axis=2)

    def prune_graph(self, output: str) -> None:
        """Keep only the nodes that `output` depends on, in topological order."""
        nodes: dict[str, onnx.NodeProto] = {}

        def visit_node(name: str) -> None:
            if name in self._producers and name not in nodes:
                for input_name in self._producers[name].input:
                    visit_node(input_name)
                nodes[name] = self._producers[name]

        visit_node(output)
        used_names = {name for node in nodes.values() for name in node.input}
        images = helper.make_tensor_value_info(INPUT_NAME, TensorProto.UINT8, ["n", "height", "width", 3])
        result = helper.make_tensor_value_info(output, TensorProto.FLOAT, ["n", "anchors", "numbers"])
        weights = [weight for name, weight in self._weights.items() if name in used_names]
        self._graph.CopyFrom(helper.make_graph(list(nodes.values()), "detector", [images], [result], weights))

    def _add_node(
        self, operator: str, *inputs: str | np.ndarray | np.float32, **attributes: int | list[int]
    ) -> str:
        name = f"ffkit_node_{len(self._producers)}"
        names = [x if isinstance(x, str) else self._add_constant(np.asarray(x)) for x in inputs]
        self._producers[name] = helper.make_node(operator, names, [name], **attributes)  # type: ignore[arg-type]
        return name

    def _get_array(self, weight: str) -> np.ndarray:
        return numpy_helper.to_array(self._weights[weight])

    def _add_constant(self, value: np.ndarray) -> str:
        name = f"ffkit_constant_{len(self._weights)}"
        self._weights[name] = numpy_helper.from_array(value, name)
        return name
