"""Building an engine on a device from a face detector's weights."""

from contextlib import suppress

import msgspec
import zstandard

from ffkit.core.errors import FfkitError, InputError
from ffkit.system.cuda import get_cuda_error
from ffkit.system.downloads import get_cache_path
from ffkit.system.files import write_bytes

from .builtin import TruncatingDetector
from .engine import Engine
from .models import Model
from .network import Graph, Network, create_onnx_runner

GRAPH_VERSION = 1
"""Part of the cache key. Increment it whenever `rewrite_graph` returns a different result; a test checks that."""


def load_graph(model: Model) -> Graph | None:
    """Return the rewritten graph, or None for the truncating runtime. It is cached, because onnx imports slowly."""
    if not model.content:
        return None
    cache_path = get_cache_path(f"graphs/v{GRAPH_VERSION}", model.sha256)
    with suppress(OSError, zstandard.ZstdError, msgspec.DecodeError):
        return msgspec.msgpack.decode(zstandard.decompress(cache_path.read_bytes()), type=Graph)
    from .graph import rewrite_graph

    graph = rewrite_graph(model)
    compressor = zstandard.ZstdCompressor(write_checksum=True)
    with suppress(FfkitError):  # the cache directory may be read-only
        write_bytes(cache_path, compressor.compress(msgspec.msgpack.encode(graph)))
    return graph


def build_engine(graph: Graph | None, gpu: int | None = None) -> Engine:
    """Build the engine for GPU index `gpu`, or for the CPU. A GPU uses torch if possible, else onnxruntime-gpu."""
    if graph is None:
        return Engine(TruncatingDetector())
    if gpu is None:
        return Engine(Network(graph, create_onnx_runner(graph)))
    if not (torch_error := get_cuda_error(gpu)):
        from .torch_engine import TorchEngine

        return TorchEngine(graph, f"cuda:{gpu}")
    try:
        return Engine(Network(graph, create_onnx_runner(graph, gpu)))
    except InputError as error:
        raise InputError(f"{torch_error}. {error}") from error
