"""Videos in which a colour cast marks a fake face, and a detector of that cast."""

from fractions import Fraction
from functools import cache
from pathlib import Path

import av
import numpy as np

from tests.videos import load_portrait, render_scene

DETECTOR = "net.py:GreenCast"
DETECTOR_SOURCE = """
import torch

class GreenCast(torch.nn.Module):
    input_size, mean, std = 32, (0, 0, 0), (1, 1, 1)

    def forward(self, images):
        red, green, _ = images[..., 12:22, 12:20].mean((-1, -2)).unbind(-1)
        return 50 * (green - red + 0.1)

class Clips(GreenCast):
    clip_length = 3

    def forward(self, clips):
        return super().forward(clips).mean(1)
"""


def write_detector():
    Path("net.py").write_text(DETECTOR_SOURCE)


@cache
def draw_frame(*people, side=128):
    """Draw one portrait per item of `people`, from the left: `real`, `fake`, or None for an empty position."""
    portraits = {"real": load_portrait(), "fake": (load_portrait() * (0.6, 1, 1)).astype(np.uint8)}
    placed = [(64 + 128 * index, 64, side, portraits[kind]) for index, kind in enumerate(people) if kind]
    return render_scene(*placed, width=128 * len(people), height=128)


def write_shots(path, *shots):
    """Each shot is (seconds, frames per second, image)."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as output:
        stream = output.add_stream("libx264", options={"preset": "ultrafast", "crf": "18"})
        encoder, start = stream.codec_context, 0
        encoder.time_base, (encoder.height, encoder.width) = Fraction(1, 1000), shots[0][2].shape[:2]
        for seconds, rate, image in shots:
            for index in range(round(seconds * rate)):
                frame = av.VideoFrame.from_ndarray(image, format="rgb24")
                frame.pts, frame.time_base = round(1000 * (start + index / rate)), encoder.time_base
                output.mux(stream.encode(frame))
            start += seconds
        output.mux(stream.encode())
    return path
