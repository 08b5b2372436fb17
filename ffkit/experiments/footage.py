"""Short real and fake clips, generated from one portrait."""

import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import av
import cv2
import numpy as np

from ffkit.extract.self_check import load_portrait
from ffkit.system.files import write_atomically

WIDTH, HEIGHT, FRAME_COUNT = 256, 192, 16
FACE_CENTRE, FACE_AXES = (265, 240), (68, 78)  # in the portrait, from the brows to the chin
HEAD_AXES = (135, 165)
BACKDROP_CELLS = (12, 16)  # as coarse as a frame hash, so that each target is distinct footage
CHECKER_PERIOD_PIXELS = 12  # coarse enough to survive encoding

_load_portrait = cache(load_portrait)


def draw_clip(target: str, forgery: str = "") -> Iterator[np.ndarray]:
    """Yield RGB frames. `target` seeds the scene, and `forgery`, if set, seeds the altered face."""
    image = _alter_face(_load_portrait(), _create_rng(forgery)) if forgery else _load_portrait()
    rng = _create_rng(target)
    image = cv2.transform(image, np.diag(rng.uniform(0.75, 1.1) * rng.uniform(0.96, 1.04, 3)))
    image = cv2.GaussianBlur(image, (0, 0), 0.8)  # the warp downscales without antialiasing
    head = cv2.ellipse(np.zeros(image.shape[:2], np.float32), FACE_CENTRE, HEAD_AXES, 0, 0, 360, (1,), -1)
    cells = _create_rng(f"backdrop {target}").integers(30, 256, BACKDROP_CELLS, np.uint8)
    backdrop = cv2.cvtColor(cv2.resize(cells, (WIDTH, HEIGHT)), cv2.COLOR_GRAY2RGB)
    for affine in _generate_camera_affines(rng):
        frame, alpha = (cv2.warpAffine(layer, affine, (WIDTH, HEIGHT)) for layer in (image, head))
        yield cv2.blendLinear(frame, backdrop, alpha, 1 - alpha)


def write_clip(path: Path, frames: Iterable[np.ndarray], crf: int = 23) -> None:
    with write_atomically(path) as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=25, options={"crf": str(crf), "preset": "veryfast"})
        stream.codec_context.width, stream.codec_context.height = WIDTH, HEIGHT
        stream.codec_context.thread_count = 1  # makes the output independent of the core count
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def _create_rng(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def _generate_camera_affines(rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield each frame's affine from the portrait. Position, angle and scale oscillate."""
    centre = rng.uniform((0.38 * WIDTH, 0.46 * HEIGHT, -8, 0.4), (0.62 * WIDTH, 0.54 * HEIGHT, 8, 0.52))
    amplitude = rng.uniform(0.2, 1, 4) * (18, 8, 7, 0.04)
    frequency, phase = rng.uniform(0.1, 0.35, 4), rng.uniform(0, 2 * np.pi, 4)
    mirror = rng.choice((1, -1))
    for frame_index in range(FRAME_COUNT):
        x, y, degrees, scale = centre + amplitude * np.sin(frequency * frame_index + phase)
        linear = cv2.getRotationMatrix2D((0, 0), degrees, scale)[:, :2] * (mirror, 1)
        yield np.column_stack([linear, (x, y) - linear @ FACE_CENTRE])


def _alter_face(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Imitate a crude face swap: mirrored, blurred and tinted, with an upsampling checkerboard and a soft edge."""
    height, width = image.shape[:2]
    mirror = np.array([[-1, 0, 2 * FACE_CENTRE[0]], [0, 1, 0]], float)
    face = cv2.GaussianBlur(cv2.warpAffine(image, mirror, (width, height)), (0, 0), rng.uniform(2, 3.5))
    y_wave, x_wave = (np.sin(2 * np.pi * np.arange(size) / CHECKER_PERIOD_PIXELS) for size in (height, width))
    checker = rng.uniform(60, 80) * np.outer(y_wave, x_wave)[..., None]
    face = (face * rng.uniform(0.92, 1.02, 3) + checker).clip(0, 255).astype(np.uint8)
    mask = cv2.ellipse(np.zeros((height, width), np.float32), FACE_CENTRE, FACE_AXES, 0, 0, 360, (1,), -1)
    alpha = cv2.GaussianBlur(mask, (0, 0), 5)
    return cv2.blendLinear(face, image, alpha, 1 - alpha)
