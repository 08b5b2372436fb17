"""Frequency-enhanced channel attention: each channel's DCT spectrum gates that channel."""

import torch
from torch import Tensor, nn

from .layers import create_layer_norm


def _create_dct_matrix(size: int) -> Tensor:
    """Create the orthonormal 2-D DCT-II matrix for a flattened square grid, with rows in ascending frequency."""
    indices = torch.arange(size, dtype=torch.float64)
    cosines = torch.cos(torch.pi * indices[:, None] * (indices + 0.5) / size)
    cosines /= cosines.norm(dim=1, keepdim=True)
    frequency_order = (indices[:, None] + indices).flatten().argsort(stable=True)
    return torch.kron(cosines, cosines)[frequency_order].float()


class FECAM(nn.Module):
    dct: Tensor

    def __init__(self, size: int):
        super().__init__()
        length = size * size
        self.register_buffer("dct", _create_dct_matrix(size), persistent=False)
        self.gate = nn.Sequential(
            create_layer_norm(length),
            nn.Linear(length, 2 * length, bias=False),
            nn.ReLU(),
            nn.Linear(2 * length, length, bias=False),
            nn.Sigmoid(),
        )

    def forward(self, grid: Tensor) -> Tensor:
        return grid * self.gate(grid.flatten(2) @ self.dct.T).view(grid.shape)
