"""Wraps a DeepfakeBench detector for ffkit. Its checkpoints load unchanged.

Run from DeepfakeBench's directory, in an environment where its detectors import:

    ffkit eval path/to/deepfakebench_adapter.py:adapt shards/celebdf-deepfakebench --trained-on ffpp \\
        --model-arg config=training/config/detector/xception.yaml --weights training/weights/xception_best.pth

`ffkit train --model` accepts the same name. Detectors that require a paired batch layout, such as UCF, need more.
"""

import sys
from pathlib import Path

import torch
import yaml
from torch import nn


class Adapter(nn.Module):
    """A DeepfakeBench detector maps a dict with `image` to a dict with the logits in `cls`."""

    crop = "deepfakebench"

    def __init__(self, detector, config):
        super().__init__()
        self.detector = detector
        self.input_size, self.mean, self.std = config["resolution"], config["mean"], config["std"]
        self.needs = ("masks",) if config.get("with_mask") else ()

    def forward(self, images):
        labels = images.new_zeros(len(images), dtype=torch.long)  # some detectors read them for logging
        predictions = self.detector({"image": images, "label": labels}, inference=not self.training)
        return {**predictions, "logits": predictions["cls"]}

    def loss(self, output, batch):
        masks = {"mask": batch["mask"][..., None]} if self.needs else {}
        losses = dict(self.detector.get_losses({**batch, **masks}, output))
        return {"loss": losses.pop("overall"), **losses}

    def state_dict(self, *args, **options):
        return self.detector.state_dict(*args, **options)

    def load_state_dict(self, *args, **options):
        return self.detector.load_state_dict(*args, **options)


def adapt(config, code="training"):
    sys.path.insert(0, code)
    from detectors import DETECTOR

    settings = yaml.safe_load(Path(config).read_text())
    return Adapter(DETECTOR[settings["model_name"]](settings), settings)
