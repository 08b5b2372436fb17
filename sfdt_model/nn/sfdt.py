"""The SFDT network.

image -> stem -> M1 -+-> MViT stages -> ASFF --------------+
                     +-> dynamic filter -> reduce -> FECAM -+-> CMF -> mean -> dropout -> 2 logits
                     +-> reduce ----------------------------+
"""

from dataclasses import dataclass

from torch import Tensor, nn

from .asff import ASFF, LastStage
from .cmf import CMF
from .dynamic_filter import DynamicFilter
from .fecam import FECAM
from .mvit import MViT, MViTConfig
from .stem import STEM_STRIDE

FUSION_STRIDE = 16


@dataclass(frozen=True, kw_only=True)
class SFDTConfig(MViTConfig):
    fusion_width: int = 256
    asff: bool = True
    fecam: bool = True
    dropout: float = 0.5


SIZES = {
    "sfdt-tiny": SFDTConfig(),
    "sfdt-nano": SFDTConfig(input_size=128, widths=(24, 48, 96, 192), depths=(1, 1, 2, 1), fusion_width=64),
    # For tests and smoke runs: too small for useful accuracy.
    "sfdt-pico": SFDTConfig(
        input_size=64, widths=(8, 16, 32, 48), depths=(1, 1, 1, 1), heads=(1, 1, 2, 2), fusion_width=16
    ),
}


class SFDT(nn.Module):
    """Maps normalised images, N x 3 x size x size, to N x 2 logits: real, then fake."""

    def __init__(self, config: SFDTConfig):
        super().__init__()
        self.input_size = config.input_size
        stem_width, width = config.widths[0], config.fusion_width
        grid_size, stride = config.input_size // FUSION_STRIDE, FUSION_STRIDE // STEM_STRIDE
        fusion_class = ASFF if config.asff else LastStage

        self.backbone = MViT(config)
        self.fuse_levels = fusion_class(config.widths, config.grid_sizes, width, grid_size)
        self.filter = DynamicFilter(stem_width, config.grid_sizes[0])
        self.reduce_filtered = nn.Conv2d(stem_width, width, stride, stride=stride)
        self.fecam = FECAM(grid_size) if config.fecam else nn.Identity()
        self.reduce_shallow = nn.Conv2d(stem_width, width, stride, stride=stride)
        self.cmf = CMF(width)
        self.head = nn.Sequential(nn.Dropout(config.dropout), nn.Linear(width, 2))

    def forward(self, images: Tensor) -> Tensor:
        size = self.input_size
        if images.shape[1:] != (3, size, size):
            raise ValueError(f"`images` must have shape N x 3 x {size} x {size}, got {tuple(images.shape)}.")
        stem_output, levels = self.backbone(images)
        spatial = self.fuse_levels(levels) + self.reduce_shallow(stem_output)
        frequency = self.fecam(self.reduce_filtered(self.filter(stem_output)))
        return self.head(self.cmf(spatial, frequency).mean(dim=(2, 3)))
