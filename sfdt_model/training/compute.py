"""How to train on this machine: precision, compilation, workers and the micro-batch size."""

import logging
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from ffkit.core.errors import FfkitError, InputError
from ffkit.system.cpu import count_usable_cores
from sfdt_model.hardware import explain_out_of_memory, has_fast_bf16
from sfdt_model.models.detector import get_clip_length, get_input_shape, get_method_hook
from sfdt_model.settings import Compute

logger = logging.getLogger(__name__)

CPU_MICRO_BATCHES = (8, 32)  # smaller ones degrade batch norms; larger ones exceed the caches
CPU_MEMORY_BUDGET = 2**30
BYTES_PER_PARAMETER = 20  # its gradient, that gradient's bucket, Adam's two moments, and a bf16 copy
PEAK_OVER_SAVED = 2  # room for the backward pass's temporaries, and for fragmentation
MIN_STEPS_TO_COMPILE = 5_000  # a whole network takes minutes
MIN_STEPS_TO_COMPILE_BLOCKS = 1_000
MAX_SCALED_BATCH_SIZE, BYTES_PER_BATCH_FACE, MIN_SCALED_STEPS = 64, 2**30 // 3, 500
CUDA_SYNC_INTERVAL = 32
MAX_WORKERS, CPU_CORES_PER_WORKER = 16, 8
SHARED_BYTES_PER_PIXEL = 4 * 4
"""An image and its mask, for two prefetched batches, one in transit and a margin."""


@dataclass(frozen=True, kw_only=True)
class ComputePlan:
    """`Compute`, with every default resolved."""

    device: torch.device
    micro_batch: int
    precision: str = "fp32"
    compile: bool = False
    worker_count: int = 0
    checkpoint_seconds: float = 600

    @property
    def sync_interval(self) -> int:
        """The number of steps between reads of the losses, which wait for the device."""
        return CUDA_SYNC_INTERVAL if self.device.type == "cuda" and self.checkpoint_seconds else 1

    def autocast(self) -> torch.autocast:
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        return torch.autocast(self.device.type, dtype, self.precision != "fp32")


def plan_compute(
    compute: Compute, model: nn.Module, device: torch.device, total_steps: int, batch_pixels: int = 1
) -> ComputePlan:
    can_fork = sys.platform == "linux"
    if compute.workers and not can_fork:
        raise InputError(f"`workers={compute.workers}` requires Linux, not {sys.platform}. Use `workers=0`.")
    worker_count = count_workers(device, batch_pixels * (get_clip_length(model) or 1)) if can_fork else 0
    plan = ComputePlan(
        device=device,
        micro_batch=compute.micro_batch or sys.maxsize,
        precision=choose_precision(device) if compute.precision == "auto" else compute.precision,
        compile=should_compile(model, device, total_steps) if compute.compile is None else compute.compile,
        worker_count=worker_count if compute.workers is None else compute.workers,
        checkpoint_seconds=compute.checkpoint_seconds,
    )
    if compute.micro_batch or requires_whole_batch(model):
        return plan
    return replace(plan, micro_batch=measure_micro_batch(model, plan))


def choose_precision(device: torch.device) -> str:
    return "bf16" if has_fast_bf16(device) else "fp16" if device.type == "cuda" else "fp32"


def count_workers(device: torch.device, batch_pixels: int) -> int:
    """Return the default number of worker processes for this rank. 0 means threads, which beat a single process."""
    rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    core_count = count_usable_cores() // rank_count
    count = core_count - 1 if device.type == "cuda" else core_count // CPU_CORES_PER_WORKER
    # Batches pass through shared memory, of which a container may have only 64 MiB.
    free_bytes = shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0
    count = min(count, MAX_WORKERS, free_bytes // (SHARED_BYTES_PER_PIXEL * batch_pixels))
    return count if count > 1 else 0


def requires_whole_batch(model: nn.Module) -> bool:
    """A detector's loss may compare samples, and would then change if the batch were split."""
    return get_method_hook(model, "loss") is not None and not getattr(model, "loss_per_sample", False)


@contextmanager
def explain_device_errors(plan: ComputePlan) -> Iterator[None]:
    limit = "`batch_size`" if plan.micro_batch == sys.maxsize else plan.micro_batch
    try:
        with explain_out_of_memory(f"Run the same command with a `micro_batch` below {limit}."):
            yield
    except RuntimeError as error:
        # The compiler's exceptions have no public base class.
        if not any("Dynamo" in base.__name__ for base in type(error).__mro__):
            raise
        cause = str(error).strip().partition("\n")[0]
        raise FfkitError(
            f"torch.compile failed ({cause}). Run the same command with `compile=False`."
        ) from error


def scale_batch_size(batch_size: int, face_count: int, device: torch.device, rank_count: int) -> int:
    """Double `batch_size` while the GPUs have room, and a run over `face_count` faces keeps enough steps."""
    if device.type != "cuda":
        return batch_size
    gpu_limit = min(MAX_SCALED_BATCH_SIZE, torch.cuda.mem_get_info(device)[1] // BYTES_PER_BATCH_FACE)
    while 2 * batch_size <= min(gpu_limit * rank_count, face_count // MIN_SCALED_STEPS):
        batch_size *= 2
    return batch_size


def list_repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the blocks of equal structure that are compiled instead of the whole detector, if it names any."""
    return getattr(model, "list_repeated_blocks", list)()


def should_compile(model: nn.Module, device: torch.device, total_steps: int) -> bool:
    """Triton requires a Volta GPU or later, and builds its launchers as C extensions of Python."""
    min_steps = MIN_STEPS_TO_COMPILE_BLOCKS if list_repeated_blocks(model) else MIN_STEPS_TO_COMPILE
    if device.type != "cuda" or total_steps < min_steps:
        return False
    headers = Path(sysconfig.get_path("include", "posix_prefix"))  # where Triton looks
    requirements = {
        "a Volta GPU or later": torch.cuda.get_device_capability(device) >= (7, 0),
        "Triton": find_spec("triton"),
        "a C compiler": any(map(shutil.which, ("gcc", "clang"))),
        "Python.h (in Debian, python3-dev)": (headers / "Python.h").is_file(),
    }
    if missing := [name for name, is_met in requirements.items() if not is_met]:
        logger.info("Training without torch.compile, which is faster but requires %s.", " and ".join(missing))
    return not missing


def measure_micro_batch(model: nn.Module, plan: ComputePlan) -> int:
    """Return the largest power of two of faces whose training step fits in memory, without exhausting it."""
    # The difference of two trials, since each also saves the weights or their half-precision copies.
    bytes_for_2, bytes_for_3 = (_measure_activation_bytes(model, face_count, plan) for face_count in (2, 3))
    face_bytes = max(PEAK_OVER_SAVED * (bytes_for_3 - bytes_for_2), 1)
    fixed_bytes, device = max(3 * bytes_for_2 - 2 * bytes_for_3, 0), plan.device
    if device.type == "cuda":
        torch.cuda.empty_cache()
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        free_bytes = torch.cuda.mem_get_info(device)[0] - BYTES_PER_PARAMETER * trained - fixed_bytes
        face_count = max(1, free_bytes // face_bytes)
    else:
        minimum, maximum = CPU_MICRO_BATCHES
        face_count = min(
            max(CPU_MEMORY_BUDGET // face_bytes, minimum // (get_clip_length(model) or 1), 1), maximum
        )
    return 1 << (face_count.bit_length() - 1)


def _measure_activation_bytes(model: nn.Module, face_count: int, plan: ComputePlan) -> int:
    """Sum what a forward pass saves for the backward pass, and the input and output of its largest layer.

    Frozen layers may save nothing, and still require the latter.
    """
    saved: dict[int, torch.UntypedStorage] = {}
    layer_bytes = [0]

    def record_saved(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    def record_layer(layer: nn.Module, inputs: tuple[object, ...], output: object) -> None:
        layer_bytes.append(sum(part.nbytes for part in (*inputs, output) if isinstance(part, Tensor)))

    model.eval()  # so that batch norms learn nothing from the trial
    with (
        nn.modules.module.register_module_forward_hook(record_layer),
        torch.autograd.graph.saved_tensors_hooks(record_saved, torch.as_tensor),
        plan.autocast(),
    ):
        model(torch.zeros(face_count, *get_input_shape(model), device=plan.device))
    return sum(storage.nbytes() for storage in saved.values()) + max(layer_bytes)
