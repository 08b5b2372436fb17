"""Layers and layout conversions that the networks share."""

import torch
from torch import Tensor, nn

NORM_EPS = 1e-6


def to_nchw(grid: Tensor) -> Tensor:
    """View N x H x W x C as N x C x H x W. No copy is made: convolutions accept this memory format."""
    return grid.permute(0, 3, 1, 2)


def to_nhwc(grid: Tensor) -> Tensor:
    return grid.permute(0, 2, 3, 1)


def create_layer_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=NORM_EPS)


class ConvBlock(nn.Sequential):
    """Convolution, batch norm and LeakyReLU.

    Aligned faces are highly correlated. Batch norm removes their common component, which a per-image norm does
    not, so the loss drops below chance level in fewer steps.
    """

    def __init__(self, in_width: int, width: int, kernel_size: int, stride: int = 1, slope: float = 0.1):
        super().__init__(
            nn.Conv2d(in_width, width, kernel_size, stride, padding=(kernel_size - 1) // 2, bias=False),
            nn.BatchNorm2d(width),
            nn.LeakyReLU(slope),
        )


class DropPath(nn.Module):
    """Stochastic depth: in training, zero a residual branch for each image with probability `rate`."""

    def __init__(self, rate: float):
        super().__init__()
        self.keep_probability = 1 - rate

    def forward(self, branch: Tensor) -> Tensor:
        if not self.training or self.keep_probability == 1:
            return branch
        is_kept = torch.rand(len(branch), 1, 1, 1, device=branch.device) < self.keep_probability
        return branch * (is_kept / self.keep_probability).to(branch.dtype)
