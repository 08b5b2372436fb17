"""A global filter in the frequency domain, mixed from a learned bank for each image and channel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .layers import create_layer_norm, to_nchw, to_nhwc

FILTER_COUNT = 4
CPU_CHUNK_ELEMENTS = 2**19

type Kernel = Callable[..., tuple[Tensor, Tensor]]


class StarReLU(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, values: Tensor) -> Tensor:
        # Without the casts, the two fp32 scalars would promote the network's largest feature map to fp32.
        positive = values.relu()
        return torch.addcmul(self.bias.to(values.dtype), positive, positive * self.scale.to(values.dtype))


def _filter_grid(grid: Tensor, response: Tensor) -> tuple[Tensor, Tensor]:
    spectrum = torch.fft.rfft2(grid, norm="ortho")
    filtered = torch.fft.irfft2(spectrum * torch.view_as_complex(response), s=grid.shape[-2:], norm="ortho")
    return filtered, torch.view_as_real(spectrum)


def _filter_by_matrix_products(grid: Tensor, response: Tensor) -> Tensor:
    """Equals `_filter_grid` with real operators only, which every ONNX runtime has."""
    height, width = grid.shape[-2:]
    (row_cos, row_sin), (column_cos, column_sin) = (
        _create_dft(height, height),
        _create_dft(width, width // 2 + 1),
    )
    real, imaginary = grid @ column_cos, -(grid @ column_sin)
    real, imaginary = row_cos @ real + row_sin @ imaginary, row_cos @ imaginary - row_sin @ real
    gain_real, gain_imaginary = response.unbind(-1)
    real, imaginary = (
        real * gain_real - imaginary * gain_imaginary,
        real * gain_imaginary + imaginary * gain_real,
    )
    real, imaginary = row_cos @ real - row_sin @ imaginary, row_cos @ imaginary + row_sin @ real
    # A column whose mirrored frequency the half spectrum omits counts twice.
    counts = torch.tensor([[2.0 if 2 * column % width else 1.0] for column in range(width // 2 + 1)])
    return real @ (counts * column_cos.T) - imaginary @ (counts * column_sin.T)


def _create_dft(length: int, frequency_count: int) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines of the orthonormal DFT, by position and frequency."""
    angles = (torch.arange(length)[:, None] * torch.arange(frequency_count) % length) * (
        2 * torch.pi / length
    )
    return angles.cos() / length**0.5, angles.sin() / length**0.5


def _compute_gradients(gradient: Tensor, spectrum: Tensor, response: Tensor) -> tuple[Tensor, Tensor]:
    # Not `conj()`: its lazy conjugation can be ignored inside a custom operator.
    upstream = torch.fft.rfft2(gradient.contiguous(), norm="ortho")
    response_gradient = torch.view_as_real(upstream * torch.view_as_complex(spectrum).conj_physical())
    # These columns also represent their mirrored frequencies, which the half spectrum omits.
    response_gradient[..., 1 : (gradient.shape[-1] + 1) // 2, :] *= 2
    upstream *= torch.view_as_complex(response).conj_physical()
    return torch.fft.irfft2(upstream, s=gradient.shape[-2:], norm="ortho"), response_gradient


def _hide_from_compiler(function: Kernel) -> Kernel:
    """Make `function` a custom operator under `torch.compile`, with outputs shaped like its first and last input.

    Inductor has no complex kernels, and computes a wrong gradient if it traces these functions. Eager calls
    bypass the operator, which would import the compiler, and exported graphs keep the standard operators.
    """
    name, schema = f"sfdt::{function.__name__}", torch.library.infer_schema(function, mutates_args=())

    @torch.library.custom_op(name, mutates_args=(), schema=schema)
    def run_operator(*inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(output.contiguous() for output in function(*inputs))

    run_operator.register_fake(lambda *inputs: tuple(inputs[i].new_empty(inputs[i].shape) for i in (0, -1)))

    def dispatch(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        is_compiling = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
        return run_operator(*inputs) if is_compiling else function(*inputs)

    return dispatch


_run_forward, _run_backward = _hide_from_compiler(_filter_grid), _hide_from_compiler(_compute_gradients)


class SpectralProduct(torch.autograd.Function):
    """Computes irfft2(rfft2(grid) * response), where `response` holds (real, imaginary) pairs.

    Autograd would pad the half spectrum and run a complex FFT in the backward pass. The adjoint of a filter is
    its conjugate, so two real FFTs suffice, at less than half the cost.
    """

    @staticmethod
    def forward(ctx: Any, grid: Tensor, response: Tensor) -> Tensor:
        filtered, spectrum = _run_forward(grid, response)
        ctx.save_for_backward(spectrum, response)
        return filtered

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return _run_backward(gradient, *ctx.saved_tensors)


class DynamicFilter(nn.Module):
    """A pre-norm residual block on N x C x H x W."""

    def __init__(self, width: int, size: int):
        super().__init__()
        self.norm = create_layer_norm(width)
        self.expand = nn.Sequential(nn.Linear(width, 2 * width, bias=False), StarReLU())
        self.choose = nn.Sequential(
            nn.Linear(width, width // 4), StarReLU(), nn.Linear(width // 4, FILTER_COUNT * 2 * width)
        )
        # Stored as (real, imaginary) pairs: fused optimisers do not support complex parameters.
        self.filters = nn.Parameter(0.02 * torch.randn(FILTER_COUNT, size, size // 2 + 1, 2))
        self.project = nn.Linear(2 * width, width, bias=False)

    def forward(self, grid: Tensor) -> Tensor:
        if not grid.is_cpu or torch.compiler.is_compiling():
            return self._run_block(grid)
        # On a CPU this block is memory-bound, so it processes chunks that fit in the cache.
        chunk_size = max(1, CPU_CHUNK_ELEMENTS // grid.shape[1:].numel())
        return torch.cat([self._run_block(chunk) for chunk in grid.split(chunk_size)])

    def _run_block(self, grid: Tensor) -> Tensor:
        normed = self.norm(to_nhwc(grid))
        weights = self.choose(normed.mean(dim=(1, 2))).unflatten(1, (-1, FILTER_COUNT)).softmax(dim=-1)
        filtered = self.apply_filters(to_nchw(self.expand(normed)), weights)
        return grid + to_nchw(self.project(to_nhwc(filtered)))

    def apply_filters(self, grid: Tensor, weights: Tensor) -> Tensor:
        """Filter `grid`, N x C x H x W, with the filter bank mixed by `weights`, N x C x FILTER_COUNT."""
        # CUDA's autocast would run the FFT in half precision, which requires sizes that are powers of two.
        with torch.autocast(grid.device.type, enabled=False):
            response = (weights.float() @ self.filters.flatten(1)).unflatten(-1, self.filters.shape[1:])
            if torch.onnx.is_in_onnx_export():
                return _filter_by_matrix_products(grid, response)
            return SpectralProduct.apply(grid.contiguous().float(), response).to(grid.dtype)
