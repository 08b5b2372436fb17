"""Direct whole-frame implementations of the perturbations: the reference for correctness and speed."""

import cv2
import numpy as np

from tests.videos import decode_sequentially, write_video

STRENGTHS = {
    "saturation": (0.4, 0.3, 0.2, 0.1, 0),
    "contrast": (0.85, 0.725, 0.6, 0.475, 0.35),
    "noise": (0.001, 0.002, 0.005, 0.01, 0.05),
    "blur": (7, 9, 13, 17, 21),
    "pixel": (2, 3, 4, 5, 6),
}
DETERMINISTIC = ("saturation", "contrast", "blur", "pixel")

# BT.601, limited range, without the offsets.
TO_YCBCR = np.float32([[65.481, 128.553, 24.966], [-37.797, -74.203, 112], [112, -93.786, -18.214]]) / 255


def perturb_reference(image, kind, level, seed=0):
    strength, (height, width) = STRENGTHS[kind][level - 1], image.shape[:2]
    if kind == "blur":
        return cv2.GaussianBlur(image, (strength, strength), strength / 6)
    if kind == "pixel":
        return cv2.resize(
            cv2.resize(image, (max(1, width // strength), max(1, height // strength))), (width, height)
        )
    pixels = image.astype(np.float32)
    if kind == "contrast":
        pixels = strength * pixels
    elif kind == "saturation":
        luma = pixels @ np.float32([[0.299], [0.587], [0.114]])
        pixels = luma + strength * (pixels - luma)
    else:
        noise = 255 * strength**0.5 * np.random.default_rng(seed).standard_normal(image.shape, np.float32)
        pixels = (pixels @ TO_YCBCR.T + noise) @ np.linalg.inv(TO_YCBCR).T
    return pixels.clip(0, 255).astype(np.uint8)


def compress_reference(frames, crf, path):
    deterministic_options = {"x264-params": "cpu-independent=1"}
    return decode_sequentially(
        write_video(path, frames, crf=str(crf), preset="medium", **deterministic_options)
    )


def warp_frame(frame, affine, size):
    return cv2.warpAffine(frame, affine.astype(np.float64), (size, size))


def compute_max_difference(first, second):
    assert np.shape(first) == np.shape(second)
    return np.abs(np.asarray(first, int) - second).max()
