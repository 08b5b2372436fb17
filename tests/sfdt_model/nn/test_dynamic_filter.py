import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import require_module

torch = require_module("torch")

from sfdt_model.nn.dynamic_filter import DynamicFilter, SpectralProduct  # noqa: E402


@given(size=st.integers(2, 9))
def test_filter_is_a_circular_convolution(size):
    block = DynamicFilter(4, size).requires_grad_(False)
    kernels = torch.randn(4, size, size)
    block.filters.copy_(torch.view_as_real(torch.from_numpy(np.fft.rfft2(kernels.numpy()))))
    grid, weights = torch.randn(2, 8, size, size), torch.randn(2, 8, 4).softmax(dim=-1)

    mixed = torch.einsum("ncf,fyx->ncyx", weights, kernels)
    offsets = itertools.product(range(size), repeat=2)
    expected = sum(mixed[..., y, x, None, None] * grid.roll((y, x), dims=(2, 3)) for y, x in offsets)
    torch.testing.assert_close(block.apply_filters(grid, weights), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [4, 5])
def test_custom_gradient_matches_finite_differences(size):
    grid = torch.randn(1, 2, size, size, dtype=torch.double, requires_grad=True)
    response = torch.randn(1, 2, size, size // 2 + 1, 2, dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradcheck(SpectralProduct.apply, (grid, response))


def test_fft_is_opaque_to_the_compiler():
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return graph

    torch.compile(DynamicFilter(4, 4), backend=record_graph, fullgraph=True)(torch.randn(1, 4, 4, 4))
    (code,) = graphs
    assert "torch.ops.sfdt" in code and "fft" not in code


def test_compiled_filter_gradients_equal_eager_gradients():
    block, grid = DynamicFilter(4, 5), torch.randn(2, 4, 5, 5, requires_grad=True)
    torch.nn.init.normal_(block.filters)
    expected, actual = (
        torch.autograd.grad(module(grid).square().sum(), [grid, *block.parameters()])
        for module in (block, torch.compile(block, backend="aot_eager", fullgraph=True))
    )
    torch.testing.assert_close(actual, expected)
