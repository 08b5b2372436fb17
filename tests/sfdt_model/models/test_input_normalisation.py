import numpy as np

from tests.support import require_module

torch = require_module("torch")

from sfdt_model import to_input  # noqa: E402


def test_inputs_are_rgb_with_imagenet_normalisation():
    crops = np.broadcast_to(np.uint8([255, 0, 51]), (1, 20, 20, 3))
    expected = torch.tensor([(1 - 0.485) / 0.229, -0.456 / 0.224, (0.2 - 0.406) / 0.225])
    torch.testing.assert_close(to_input(crops, 8), expected.view(1, 3, 1, 1).expand(1, 3, 8, 8))
