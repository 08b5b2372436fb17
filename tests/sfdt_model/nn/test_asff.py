from tests.support import require_module

torch = require_module("torch")

from sfdt_model.nn.asff import ASFF  # noqa: E402


def test_level_weights_vary_per_pixel_and_sum_to_one():
    asff = ASFF((4, 6, 8, 10), (16, 8, 4, 2), width=12, grid_size=4)
    weights = []
    asff.weigh.register_forward_hook(lambda module, inputs, output: weights.append(output))
    fused = asff([torch.randn(2, width, size, size) for width, size in ((4, 16), (6, 8), (8, 4), (10, 2))])
    assert fused.shape == (2, 12, 4, 4)
    torch.testing.assert_close(weights[0].sum(dim=1), torch.ones(2, 4, 4))
    assert weights[0].std(dim=(2, 3)).min() > 0
