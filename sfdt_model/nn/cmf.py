"""Cross-modality fusion: cross-attention with spatial queries, and frequency keys and values."""

from torch import Tensor, nn
from torch.nn import functional as F

from .layers import ConvBlock


class CMF(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.query = nn.Conv2d(width, width, 1)
        self.key = nn.Conv2d(width, width, 1, bias=False)  # the softmax would cancel a bias
        self.value = nn.Conv2d(width, width, 1)
        self.merge = ConvBlock(width, width, 3, slope=0.2)

    def forward(self, spatial: Tensor, frequency: Tensor) -> Tensor:
        grids = (self.query(spatial), self.key(frequency), self.value(frequency))
        query, key, value = (grid.flatten(2).mT.contiguous()[:, None] for grid in grids)
        attended = F.scaled_dot_product_attention(query, key, value)[:, 0]
        return spatial + self.merge(attended.mT.unflatten(2, spatial.shape[2:]))
