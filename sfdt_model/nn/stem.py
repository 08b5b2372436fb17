"""The stem, which maps an image to the feature map M1 at a quarter of its resolution."""

import torch
from torch import nn
from torch.nn import functional as F

from .layers import ConvBlock

STEM_STRIDE = 4
LAPLACIAN = ((0.0, -1.0, 0.0), (-1.0, 4.0, -1.0), (0.0, -1.0, 0.0))
FILTER_NORM = 10  # high frequencies have low amplitude: this scales the responses on faces to about 1


def create_single_stem(width: int, stride: int = STEM_STRIDE) -> nn.Module:
    return _initialise_high_pass(nn.Conv2d(3, width, 7, stride, padding=3))


def create_deep_stem(width: int) -> nn.Module:
    first = ConvBlock(3, width // 2, 3, stride=2)
    _initialise_high_pass(first[0])
    second = ConvBlock(width // 2, width, 3, stride=2)
    return nn.Sequential(first, second, nn.Conv2d(width, width, 3, padding=1))


@torch.no_grad()
def _initialise_high_pass(convolution: nn.Module) -> nn.Module:
    """Initialise `convolution` with random high-pass filters, which remain trainable, and return it.

    With the default initialisation, lighting and skin tone dominate the forgery artefacts, and the loss stays
    at chance level for hundreds of steps.
    """
    weight = convolution.get_parameter("weight")
    filter_count, channel_count, size, _ = weight.shape
    noise = torch.randn(filter_count * channel_count, 1, size - 2, size - 2)
    high_pass = F.conv2d(noise, torch.tensor(LAPLACIAN)[None, None], padding=2).view(filter_count, -1)
    weight.copy_(FILTER_NORM * F.normalize(high_pass).view_as(weight))
    return convolution
