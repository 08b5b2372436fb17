"""Adaptive spatial feature fusion: a per-pixel weighted sum of the backbone's stage outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .layers import ConvBlock

SUMMARY_WIDTH = 16


def _create_resampler(in_width: int, size: int, width: int, grid_size: int) -> nn.Module:
    """Create the layers that resample a stage's output to `grid_size` and project it to `width` channels."""
    if size < grid_size:
        return nn.Sequential(ConvBlock(in_width, width, 1), nn.Upsample(size=grid_size, mode="nearest"))
    if size == grid_size:
        return ConvBlock(in_width, width, 1)
    downsample = ConvBlock(in_width, width, 3, stride=2)
    if size == 2 * grid_size:
        return downsample
    return nn.Sequential(nn.MaxPool2d(3, stride=2, padding=1), downsample)


class LevelWeights(nn.Module):
    """Maps levels of equal size to N x level_count x H x W weights that sum to 1 at each pixel."""

    def __init__(self, level_count: int, width: int):
        super().__init__()
        self.summaries = nn.ModuleList(ConvBlock(width, SUMMARY_WIDTH, 1) for _ in range(level_count))
        self.logits = nn.Conv2d(level_count * SUMMARY_WIDTH, level_count, 1)

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        summaries = [summarise(level) for summarise, level in zip(self.summaries, levels, strict=True)]
        return self.logits(torch.cat(summaries, dim=1)).softmax(dim=1)


class ASFF(nn.Module):
    """Fuses levels with the channel counts `widths` and the grid sizes `sizes` into one feature map."""

    def __init__(self, widths: Sequence[int], sizes: Sequence[int], width: int, grid_size: int):
        super().__init__()
        self.resamplers = nn.ModuleList(
            _create_resampler(*level, width, grid_size) for level in zip(widths, sizes, strict=True)
        )
        self.weigh = LevelWeights(len(widths), width)
        self.smooth = ConvBlock(width, width, 3)

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        levels = [resample(level) for resample, level in zip(self.resamplers, levels, strict=True)]
        weights = self.weigh(levels).split(1, dim=1)
        return self.smooth(sum(weight * level for weight, level in zip(weights, levels, strict=True)))


class LastStage(nn.Module):
    """Replaces ASFF in the ablation: resamples only the last stage's output to the fusion grid."""

    def __init__(self, widths: Sequence[int], sizes: Sequence[int], width: int, grid_size: int):
        super().__init__()
        self.resample = _create_resampler(widths[-1], sizes[-1], width, grid_size)

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        return self.resample(levels[-1])
