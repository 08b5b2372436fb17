"""Draw the figures of an explanation."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from torch import nn

from sfdt_model.prediction.results import Prediction

from .frequencies import compute_log_spectrum, filter_gains, split_frequencies
from .inspection import Inspection

PANEL_INCHES, FACES_PER_ROW, CHANNEL_COUNT = 1.7, 8, 15
HIGH_FREQUENCY_GAIN = 3
MAX_LEGEND_ENTRIES = 10  # matplotlib's colour cycle

type CaptionedFaces = Sequence[tuple[str, Inspection]]


class Picture(NamedTuple):
    name: str
    title: str
    caption: str
    figure: Figure


def draw_pictures(model: nn.Module, faces: CaptionedFaces) -> Iterator[Picture]:
    """Draw the pictures that apply to `model`. Single-face pictures show the first face."""
    _, first = faces[0]
    yield _draw_grad_cam(faces)
    yield _draw_channels(first)
    yield _draw_frequencies(first.crop)
    if (gains := filter_gains(model)) is not None:
        yield _draw_filters(gains)
    if first.level_weights is not None:
        yield _draw_levels(first.visible_crop, first.level_weights)


def draw_timeline(prediction: Prediction) -> Picture:
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    axes = figure.subplots()
    for person in prediction.people:
        label = f"person {person.track}: {person.score:.3f}"
        axes.plot(person.seconds, person.frame_scores, ".-", label=label)
    if 1 < len(prediction.people) <= MAX_LEGEND_ENTRIES:
        figure.legend(loc="outside right upper")
    axes.axhline(prediction.threshold, color="grey", linestyle=":")
    axes.set(xlabel="Seconds", ylabel="Score (1: fake)", ylim=(-0.03, 1.03))
    caption = f"Each sampled face's score. The video's score is {prediction.score:.3f}: {prediction.verdict}."
    return Picture("score-over-time", "Score over time", caption, figure)


def _create_panels(rows: int, columns: int) -> tuple[Figure, np.ndarray]:
    size = (PANEL_INCHES * columns + 0.7, (PANEL_INCHES + 0.15) * rows + 0.15)
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False)
    for panel in panels.flat:
        panel.set_axis_off()
    return figure, panels


def _draw_image(panel: Axes, image: np.ndarray, title: str = "", norm: Normalize | None = None) -> None:
    panel.imshow(image, norm=norm, cmap="viridis")
    panel.set_title(title, fontsize=9, parse_math=False)


def _draw_grad_cam(faces: CaptionedFaces) -> Picture:
    columns = min(len(faces), FACES_PER_ROW)
    figure, panels = _create_panels(2 * ceil(len(faces) / columns), columns)
    # A shared scale: normalised separately, a faint map would look as strong as any other.
    scale = Normalize(0, max(float(face.heatmap.max()) for _, face in faces) or 1)
    for (caption, face), above, below in zip(faces, panels[::2].flat, panels[1::2].flat, strict=False):
        _draw_image(above, face.crop, f"{caption}\nscore {face.score:.2f}")
        _draw_image(below, face.crop)
        below.imshow(face.heatmap, cmap="turbo", norm=scale, alpha=0.5)
    figure.colorbar(ScalarMappable(Normalize(0, 1), "turbo"), ax=panels, shrink=0.8, pad=0.01)
    caption = f"Where the layer {faces[0][1].layer} gives evidence of a fake, on one scale for all faces."
    return Picture("grad-cam", "Grad-CAM", caption, figure)


def _draw_channels(face: Inspection) -> Picture:
    influence = np.abs(face.channel_weights) * face.channels.std(axis=(1, 2))
    figure, panels = _create_panels(2, (CHANNEL_COUNT + 1) // 2)
    _draw_image(panels[0, 0], face.crop, "face")
    for panel, channel in zip(panels.flat[1:], np.argsort(-influence), strict=False):
        class_name = "fake" if face.channel_weights[channel] > 0 else "real"
        _draw_image(panel, face.channels[channel], f"{channel}: for {class_name}")
    caption = f"The channels of {face.layer} that contribute most to the first face's map, scaled separately."
    return Picture("channels", "Late channel activations", caption, figure)


def _draw_frequencies(crop: np.ndarray) -> Picture:
    low, high = split_frequencies(crop)
    figure, (panels,) = _create_panels(1, 4)
    _draw_image(panels[0], crop, "face")
    _draw_image(panels[1], (low / 255).clip(0, 1), "low frequencies")
    _draw_image(panels[2], (0.5 + HIGH_FREQUENCY_GAIN * high / 255).clip(0, 1), "high frequencies")
    _draw_image(panels[3], compute_log_spectrum(crop), "log spectrum")
    caption = f"The two parts sum to the face. The high part is amplified {HIGH_FREQUENCY_GAIN} times."
    return Picture("frequencies", "Low and high frequencies", caption, figure)


def _draw_filters(gains: np.ndarray) -> Picture:
    figure, panels = _create_panels(1, len(gains))
    scale = Normalize(0, gains.max())
    for number, (panel, gain) in enumerate(zip(panels.flat, gains, strict=True), start=1):
        _draw_image(panel, gain, f"filter {number}", scale)
    figure.colorbar(ScalarMappable(scale, "viridis"), ax=panels, shrink=0.8, pad=0.02)
    caption = "The gain of each filter that the dynamic filter mixes. Frequency 0 is at the centre."
    return Picture("filters", "Learned filters", caption, figure)


def _draw_levels(crop: np.ndarray, weights: np.ndarray) -> Picture:
    figure, panels = _create_panels(1, len(weights) + 1)
    scale = Normalize(0, 1)
    _draw_image(panels[0, 0], crop, "face")
    for number, (panel, weight) in enumerate(zip(panels.flat[1:], weights, strict=True), start=1):
        _draw_image(panel, weight, f"stage {number}: {weight.mean():.0%}", scale)
    figure.colorbar(ScalarMappable(scale, "viridis"), ax=panels, shrink=0.8, pad=0.02)
    caption = "Each stage's weight in the fused features, from finest to coarsest. The weights sum to 1."
    return Picture("asff-weights", "ASFF's weights per level", caption, figure)
