"""Small test videos, and the sequential reference decode."""

from fractions import Fraction
from functools import cache

import av
import cv2
import numpy as np
from matplotlib.cbook import get_sample_data


def write_video(path, images, *, codec="libx264", pixels="yuv420p", container=None, muxer=None, **options):
    """Encode RGB images. `options` are passed to the encoder, and `muxer` to the container."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if codec == "libx264":
        options = {"preset": "veryfast", "x264-params": "cpu-independent=1"} | options
    with path.open("wb") as file, av.open(file, "w", format=container, options=muxer) as output:
        stream = output.add_stream(codec, rate=25, options=options)
        encoder = stream.codec_context
        encoder.pix_fmt, encoder.thread_count = pixels, 1
        encoder.height, encoder.width = images[0].shape[:2]
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
            frame.pts, frame.time_base = index, Fraction(1, 25)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return path


def decode_sequentially(path, indices=None):
    """Decode sequentially with PyAV. Return all frames as a list, or those at `indices` as a dict."""
    with av.open(str(path)) as container:
        frames = enumerate(container.decode(video=0))
        selected = {n: f.to_ndarray(format="rgb24") for n, f in frames if indices is None or n in indices}
    return list(selected.values()) if indices is None else selected


def create_moving_pattern(count, width=96, height=64):
    texture = cv2.resize(np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8), (width, height))
    return [np.roll(texture, index, axis=1) for index in range(count)]


@cache
def load_portrait():
    """Return Matplotlib's public-domain portrait as a square crop, about half of which is the face."""
    return cv2.imread(get_sample_data("grace_hopper.jpg", asfileobj=False))[20:420, 65:465, ::-1].copy()


def render_scene(*people, width=480, height=270, scene=None):
    """Render a portrait at each (centre x, centre y, side) or (x, y, side, image), on grey or on backdrop `scene`."""
    canvas = np.full((height, width, 3), 110, np.uint8)
    if scene is not None:
        canvas = cv2.resize(
            np.random.default_rng(scene).integers(0, 2, (16, 16, 1), np.uint8).repeat(3, 2) * 220 + 20,
            (width, height),
        )
    for x, y, side, *image in people:
        resized = cv2.resize(
            image[0] if image else load_portrait(), (side, side), interpolation=cv2.INTER_AREA
        )
        shift = np.float32([[1, 0, x - side // 2], [0, 1, y - side // 2]])
        cv2.warpAffine(resized, shift, (width, height), canvas, borderMode=cv2.BORDER_TRANSPARENT)
    return canvas


def write_face_video(path, frames=12, *, start=0, scene=None, **options):
    """Write a video of one face that moves right. Different values of `start` give different bytes of one footage."""
    return write_video(
        path, [render_scene((200 + start + 2 * n, 135, 200), scene=scene) for n in range(frames)], **options
    )
