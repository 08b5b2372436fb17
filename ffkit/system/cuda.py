"""CUDA availability and fp32 precision. torch is optional, so it is imported on use."""

import ctypes
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ffkit.core.errors import get_first_line

NO_GPU_MESSAGE = "no NVIDIA GPU is visible (check nvidia-smi and $CUDA_VISIBLE_DEVICES)"


def count_visible_gpus() -> int:
    """Query NVIDIA's driver directly, because importing torch takes seconds."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def get_cuda_error(index: int = 0) -> str:
    """Check that torch can compute on a GPU. This runs a kernel, which creates a CUDA context.

    Args:
        index: The index among the visible GPUs.

    Returns:
        The cause of the failure, as a clause without a full stop. Empty if the GPU works.
    """
    try:
        import torch
    except ModuleNotFoundError:
        return "torch is not installed"
    except (ImportError, OSError) as error:
        return f"torch does not load ({get_first_line(error)})"
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built for CPUs only"
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's warnings repeat the exception
            torch.cuda.init()
            if index >= torch.cuda.device_count():
                return f"there is no GPU number {index}"
            torch.ones(1, device=f"cuda:{index}").item()
    except RuntimeError as error:
        build = f"torch {torch.__version__} (CUDA {torch.version.cuda})"
        if "too old" in str(error) or "driver version is insufficient" in str(error):
            return (
                f"the NVIDIA driver is too old for {build}: update it, or install a torch for an older CUDA"
            )
        if "no kernel image" in str(error):
            gpu_name = torch.cuda.get_device_name(index)
            return f"{build} has no kernels for the {gpu_name}: install a build of torch that supports it"
        if "no NVIDIA driver" in str(error) or "No CUDA GPUs" in str(error):
            return NO_GPU_MESSAGE
        return f"CUDA does not start ({get_first_line(error)})"
    return ""


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Run fp32 convolutions and matrix products in full precision, not TF32. Restore the settings on exit."""
    import torch

    backends: Any = torch.backends
    cudnn, mkldnn, cuda = backends.cudnn, backends.mkldnn, backends.cuda
    with ExitStack() as stack:
        # Parents come first, and a level that inherits "ieee" is not assigned, which preserves its inheritance.
        for level in (backends, cudnn, cudnn.conv, cudnn.rnn, cuda.matmul, mkldnn.conv, mkldnn.matmul):
            if level.fp32_precision != "ieee":
                stack.callback(setattr, level, "fp32_precision", level.fp32_precision)
                level.fp32_precision = "ieee"
        yield
