"""A strip is a row of thumbnails of one video's faces."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from ffkit.store import Store, StoredVideo
from ffkit.store.loaders.dataset import MASK_NOISE_LEVEL

FACES_PER_STRIP = 6
THUMBNAIL_PX = 112
OUTLINE_COLOUR = (0, 255, 160)


class Strip(NamedTuple):
    video: StoredVideo
    caption: str = ""
    marked: tuple[int, ...] = ()
    """The indices, among the video's faces, of those that `caption` refers to."""
    included: tuple[int, ...] = ()
    """The indices of further faces that the strip must include."""


class Thumbnail(NamedTuple):
    image: Image.Image
    frame: int
    confidence: float
    marked: bool


def read_thumbnails(store: Store, strip: Strip) -> list[Thumbnail]:
    """Read the strip's required faces, and fill it with others spaced over the video."""
    required = list(dict.fromkeys(strip.marked + strip.included))[:FACES_PER_STRIP]
    others = [index for index in range(strip.video.face_count) if index not in required]
    spaced = np.linspace(0, len(others) - 1, min(len(others), FACES_PER_STRIP - len(required)), dtype=int)
    indices = sorted([*required, *(others[index] for index in spaced)])
    faces = store.read(strip.video, indices)
    images = [_render_thumbnail(image, faces.masks.get(index)) for index, image in enumerate(faces.images)]
    return [
        Thumbnail(image, int(row["frame"]), float(row["score"]), index in strip.marked)
        for index, row, image in zip(indices, faces.rows, images, strict=True)
    ]


def _render_thumbnail(image: np.ndarray, mask: np.ndarray | None) -> Image.Image:
    size = (THUMBNAIL_PX, THUMBNAIL_PX)
    thumbnail = Image.fromarray(image).resize(size, Image.Resampling.LANCZOS)
    if mask is not None:
        inside = Image.fromarray(mask).resize(size).point(lambda grey: 255 * (grey > MASK_NOISE_LEVEL))
        outline = ImageChops.subtract(inside, inside.filter(ImageFilter.MinFilter(3)))
        thumbnail.paste(OUTLINE_COLOUR, mask=outline)
    return thumbnail
