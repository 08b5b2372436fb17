"""A custom detector: `ffkit train shards/ffpp --model examples/my_detector.py:ResidualNet --model-arg width=16`."""

import torch
from torch import nn
from torch.nn import functional as F


class ResidualNet(nn.Module):
    """Classifies the image's high-pass residual. ffkit requires only `input_size` and `forward`."""

    input_size = 128

    def __init__(self, width=32):
        super().__init__()
        self.features = nn.Sequential()
        for in_channels, out_channels in ((3, width), (width, width), (width, 2 * width)):
            convolution = nn.Conv2d(in_channels, out_channels, 3, stride=2)
            self.features.extend([convolution, nn.BatchNorm2d(out_channels), nn.ReLU()])
        self.head = nn.Linear(2 * width, 2)

    def forward(self, images):
        residual = images - F.avg_pool2d(images, 5, stride=1, padding=2)
        features = self.features(residual).mean(dim=(2, 3))
        return self.head(features), features  # logits first; `loss` receives the whole tuple

    # The following hooks are optional.

    def loss(self, output, batch):
        logits, features = output
        reals = F.normalize(features[batch["label"] == 0])
        return {
            "classification": F.cross_entropy(logits, batch["label"]),
            "compactness": 0.1 * (reals - reals.mean(dim=0)).square().sum() / max(len(reals), 1),
        }

    def optimiser(self, learning_rate):
        return torch.optim.AdamW(self.parameters(), learning_rate, weight_decay=0.05)
