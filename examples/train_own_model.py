"""Train a custom model on a store: `python examples/train_own_model.py shards/celebdf`."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

from ffkit import FaceDataset

faces = FaceDataset(sys.argv[1], split="train")
model = nn.Sequential(
    nn.Conv2d(3, 16, 8, stride=8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2)
)
optimizer = torch.optim.Adam(model.parameters())

for batch in DataLoader(faces, batch_size=128, shuffle=True):
    images = batch["image"].permute(0, 3, 1, 2) / 255
    loss = nn.functional.cross_entropy(model(images), batch["label"])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"One epoch over {faces}; last loss {loss:.3f}")
