"""The spatial backbone: a convolutional stem, then the stages of a multiscale vision transformer."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .attention import PoolingAttention
from .layers import DropPath, create_layer_norm, to_nchw, to_nhwc
from .stem import STEM_STRIDE, create_deep_stem, create_single_stem

KV_STRIDES = (4, 2, 1, 1)
MLP_RATIO = 4


@dataclass(frozen=True, kw_only=True)
class MViTConfig:
    input_size: int = 224
    widths: tuple[int, ...] = (96, 192, 384, 768)
    depths: tuple[int, ...] = (1, 2, 5, 2)
    heads: tuple[int, ...] = (1, 2, 4, 8)
    drop_path: float = 0.1
    improved: bool = True
    """MViT_R (MViTv2): relative positions and residual pooling. False selects absolute positions."""
    deep_stem: bool = False

    @property
    def grid_sizes(self) -> list[int]:
        """The height and width of each stage's output."""
        return [self.input_size // STEM_STRIDE // 2**stage for stage in range(len(self.widths))]


class Block(nn.Module):
    """A transformer block. In each stage after the first, block 0 halves the grid size and changes the width."""

    def __init__(self, config: MViTConfig, stage: int, index: int):
        super().__init__()
        is_downsampling = stage > 0 and index == 0
        input_stage = stage - 1 if is_downsampling else stage
        in_width, width = config.widths[input_stage], config.widths[stage]
        size, q_stride = config.grid_sizes[input_stage], 2 if is_downsampling else 1
        relative_depth = (sum(config.depths[:stage]) + index) / (sum(config.depths) - 1)

        self.norm1 = create_layer_norm(in_width)
        self.shortcut = nn.Linear(in_width, width) if is_downsampling else None
        self.attention = PoolingAttention(
            in_width, width, config.heads[stage], size, q_stride, KV_STRIDES[stage], config.improved
        )
        self.norm2 = create_layer_norm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, MLP_RATIO * width), nn.GELU(), nn.Linear(MLP_RATIO * width, width)
        )
        self.drop_path = DropPath(config.drop_path * relative_depth)

    def forward(self, grid: Tensor) -> Tensor:
        normed = self.norm1(grid)
        if self.shortcut is not None:
            grid = to_nhwc(F.max_pool2d(to_nchw(self.shortcut(normed)), 3, stride=2, padding=1))
        grid = grid + self.drop_path(self.attention(normed))
        return grid + self.drop_path(self.mlp(self.norm2(grid)))


class MViT(nn.Module):
    """Maps images to the stem's output (M1) and each stage's output, all N x C x H x W."""

    def __init__(self, config: MViTConfig):
        super().__init__()
        size, width = config.grid_sizes[0], config.widths[0]
        self.stem = create_deep_stem(width) if config.deep_stem else create_single_stem(width)
        self.absolute_positions = (
            None if config.improved else nn.Parameter(0.02 * torch.randn(size, size, width))
        )
        self.stages = nn.ModuleList(
            nn.Sequential(*(Block(config, stage, index) for index in range(depth)))
            for stage, depth in enumerate(config.depths)
        )
        self.norm = create_layer_norm(config.widths[-1])
        self.apply(_initialise_weights)

    def forward(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        stem_output = self.stem(images.contiguous(memory_format=torch.channels_last))
        grid = to_nhwc(stem_output)
        if self.absolute_positions is not None:
            grid = grid + self.absolute_positions.to(grid.dtype)
        levels = [grid := stage(grid) for stage in self.stages]
        levels[-1] = self.norm(grid)
        return stem_output, [to_nchw(level) for level in levels]


def _initialise_weights(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.normal_(module.weight, std=0.02)
        nn.init.zeros_(module.bias)
