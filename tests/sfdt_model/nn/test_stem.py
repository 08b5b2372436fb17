import pytest

from tests.support import require_module

torch = require_module("torch")

from sfdt_model import build_model  # noqa: E402


@pytest.mark.parametrize("stem", ["single", "deep"])
def test_initial_filters_ignore_a_constant_colour_offset(stem):
    layers = build_model("sfdt-pico", stem=stem).backbone.stem
    detail, tint = torch.randn(1, 3, 64, 64), torch.tensor([1.0, -2, 0.5]).view(1, 3, 1, 1)
    first = next(layer for layer in layers.modules() if isinstance(layer, torch.nn.Conv2d))
    interior = (..., slice(1, -1), slice(1, -1))
    torch.testing.assert_close(first(detail + tint)[interior], first(detail)[interior], atol=1e-3, rtol=0)
