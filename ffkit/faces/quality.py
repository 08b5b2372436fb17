"""Whether a face has enough detail for a detector's score to mean anything."""

import cv2
import numpy as np

from .detection.detections import get_box_sizes
from .tracking.appearance import INNER_FACE

MIN_FACE_PX = 48
MIN_CONTRAST = 3.0
"""The standard deviation of the inner face, in grey levels."""
MIN_SHARPNESS = 0.4
"""FaceForensics++ faces measure at least 0.44, even at CRF 40, and 0.31 on average if upscaled from 16 px."""


def measure_detail(thumbnail: np.ndarray) -> tuple[float, float]:
    """Return the contrast of the inner face, and its sharpness: the ratio of fine to coarse detail."""
    grey = thumbnail.astype(np.float32).mean(axis=2)
    smooth, smoother = (cv2.GaussianBlur(grey, (0, 0), sigma) for sigma in (1, 3))
    fine, coarse = (
        (first - second)[INNER_FACE].std() for first, second in ((grey, smooth), (smooth, smoother))
    )
    return float(grey[INNER_FACE].std()), float(fine / max(coarse, 1e-3))


def get_quality_problem(box: np.ndarray, thumbnail: np.ndarray) -> str:
    """Return why the face cannot be judged, as a predicate, or an empty string."""
    if get_box_sizes(box) < MIN_FACE_PX:
        return f"too small (under {MIN_FACE_PX} px)"
    contrast, sharpness = measure_detail(thumbnail)
    if contrast < MIN_CONTRAST:
        return "too dark or too low in contrast"
    return "too blurred" if sharpness < MIN_SHARPNESS else ""
