"""GPUs that cannot be used, and what torch does on one. All are simulated: none of this needs a GPU."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from ffkit.core.errors import InputError
from ffkit.system.cuda import get_cuda_error
from tests.support import require_module, run_ffkit

torch = require_module("torch")

from sfdt_model import load_run, ranks  # noqa: E402
from sfdt_model.explanations import inspect_face  # noqa: E402
from sfdt_model.training import compute  # noqa: E402

OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver"
)
NO_KERNELS = "CUDA error: no kernel image is available for execution on the device\nFor debugging consider..."
CROPS = np.zeros((1, 32, 32, 3), np.uint8)


def create_failure(message):
    def fail(*_, **__):
        raise RuntimeError(message)

    return fail


@pytest.fixture(params=["the NVIDIA driver is too old", "has no kernels for the Tesla V100"])
def cause(request, monkeypatch):
    """A machine with one GPU, which fails as torch does in these two cases."""
    ones = torch.ones
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    monkeypatch.setattr(
        torch.cuda, "init", create_failure(OLD_DRIVER) if "driver" in request.param else lambda: None
    )
    monkeypatch.setattr(
        torch,
        "ones",
        lambda *a, **k: (create_failure(NO_KERNELS) if "cuda" in str(k.get("device")) else ones)(*a, **k),
    )
    return request.param


def test_an_unusable_gpu_is_named_by_every_command(cause, store, run):
    Path("text.mp4").write_text("no video")
    train = ("train", store, "--model", "sfdt-pico", "--epochs", 1, "--batch-size", 48, "--out", "new")
    for command, status in ((train, 0), (("eval", run), 0), (("predict", run, "text.mp4"), 3)):
        error = run_ffkit(*command, "--device", "cuda", status=2).stderr
        assert cause in error and "--device cpu" in error
        warning = run_ffkit(*command, status=status).stderr.splitlines()[0]
        assert warning.startswith("Warning: Using the CPU") and cause in warning


def test_missing_torch_and_cpu_build_have_distinct_messages(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    assert "built for CPUs only" in get_cuda_error()
    monkeypatch.setitem(sys.modules, "torch", None)
    assert get_cuda_error() == "torch is not installed"


@pytest.mark.parametrize(
    ("has_header", "steps", "option", "compiled"),
    [
        (True, 10**5, None, True),
        (True, 200, None, False),
        (False, 10**5, None, False),
        (False, 200, True, True),
    ],
)
def test_compile_default_requires_a_long_run_and_python_h(monkeypatch, has_header, steps, option, compiled):
    if has_header:
        Path("Python.h").touch()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(compute, "find_spec", lambda name: name)
    monkeypatch.setattr(compute.shutil, "which", lambda name: name)
    monkeypatch.setattr(compute.sysconfig, "get_path", lambda *_: ".")
    requested = compute.Compute(precision="fp32", micro_batch=8, compile=option)
    assert (
        compute.plan_compute(requested, torch.nn.Identity(), torch.device("cuda"), steps).compile == compiled
    )


@pytest.mark.parametrize("fails", [False, True])
def test_the_process_group_is_destroyed_only_after_success(monkeypatch, fails):
    """After an error the other ranks may be in a collective, where NCCL would wait for ever."""
    at_exit, calls = [], []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delattr(sys, "last_value", raising=False)
    monkeypatch.setattr(ranks.atexit, "register", at_exit.append)
    monkeypatch.setattr(ranks.atexit, "unregister", at_exit.remove)
    for name, stub in {
        "is_initialized": lambda: bool(calls),
        "init_process_group": calls.append,
        "destroy_process_group": lambda: calls.append("destroy"),
        "get_rank": lambda: 0,
        "get_world_size": lambda: 2,
    }.items():
        monkeypatch.setattr(torch.distributed, name, stub)
    if fails:
        with pytest.raises(InputError), ranks.join_ranks(torch.device("cuda")):
            raise InputError("A shard is damaged.")
    else:
        with ranks.join_ranks(torch.device("cuda")) as joined:
            assert joined.count == 2
    for function in at_exit:
        function()
    assert calls == (["nccl"] if fails else ["nccl", "destroy"])


@pytest.mark.parametrize("level", [torch.backends, torch.backends.cuda.matmul], ids=["all", "matmul"])
def test_scoring_forces_fp32_and_restores_the_setting(finished_run, level):
    def get_precisions():
        return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision

    run, during, original = load_run(finished_run, "cpu"), [], get_precisions()
    expected = run.score(CROPS)
    run.model.register_forward_hook(lambda *_: during.append(get_precisions()))
    before, level.fp32_precision = level.fp32_precision, "tf32"
    try:
        with torch.autocast("cpu"):
            assert run.score(CROPS) == expected
        inspect_face(run, CROPS[0])
        assert set(during) == {("ieee", "ieee")} and get_precisions() == ("tf32", "tf32")
    finally:
        level.fp32_precision = before
    assert get_precisions() == original


def test_bf16_scores_are_close_and_stored_separately(run, store):
    exact, quick = (
        json.loads(run_ffkit("eval", run, store, "--precision", precision, "--json").stdout)
        for precision in ("fp32", "bf16")
    )
    assert quick["precision"] == "bf16" and quick["out"] == exact["out"] + "-bf16"
    scores = [load_run(run, "cpu", precision=precision).score(CROPS) for precision in ("fp32", "bf16")]
    assert 0 < np.abs(scores[0] - scores[1]).max() < 0.05
