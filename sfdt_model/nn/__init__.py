"""The networks. These files import only torch, so they can be copied into another project."""

from .meso import Meso4
from .mvit import MViT, MViTConfig
from .sfdt import SFDT, SIZES, SFDTConfig

__all__ = ["SFDT", "SIZES", "MViT", "MViTConfig", "Meso4", "SFDTConfig"]
