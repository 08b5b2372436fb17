"""Meso-4, the small baseline of Afchar et al., "MesoNet" (2018)."""

from torch import Tensor, nn


def _create_stage(in_width: int, width: int, kernel_size: int, pool_size: int) -> nn.Module:
    convolution = nn.Conv2d(in_width, width, kernel_size, padding=kernel_size // 2)
    return nn.Sequential(convolution, nn.ReLU(), nn.BatchNorm2d(width), nn.MaxPool2d(pool_size))


class Meso4(nn.Module):
    """The published network, with two logits instead of one sigmoid output."""

    input_size = 256

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            _create_stage(3, 8, 3, pool_size=2),
            _create_stage(8, 8, 5, pool_size=2),
            _create_stage(8, 16, 5, pool_size=2),
            _create_stage(16, 16, 5, pool_size=4),
        )
        self.head = nn.Sequential(
            nn.Dropout(0.5), nn.Linear(16 * 8 * 8, 16), nn.LeakyReLU(0.1), nn.Dropout(0.5), nn.Linear(16, 2)
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images).flatten(1))
