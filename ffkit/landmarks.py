"""Convert MediaPipe's 468-point face mesh to other landmark layouts, with NumPy only.

Each point is the mesh vertex that lies near dlib's point on real faces. Left and right refer to the image.
"""

import numpy as np

MESH_POINTS = 468
DLIB_POINTS = 81

_JAW = (127, 234, 93, 215, 172, 136, 149, 148, 152, 377, 378, 365, 397, 435, 323, 454, 356)
_BROWS = (70, 63, 105, 66, 55, 285, 296, 334, 293, 300)
_NOSE = (168, 197, 5, 4, 240, 97, 2, 326, 460)
_EYES = (33, 160, 158, 133, 153, 144, 362, 385, 387, 263, 373, 380)
_OUTER_LIPS = (61, 39, 37, 0, 267, 269, 291, 405, 314, 17, 84, 181)
_INNER_LIPS = (78, 82, 13, 312, 308, 317, 14, 87)
_IBUG = (*_JAW, *_BROWS, *_NOSE, *_EYES, *_OUTER_LIPS, *_INNER_LIPS)
# The 81-point predictor numbers the forehead out of order. From the left temple to the right one, it runs
# 77, 75, 76, 68, 69, 70, 71, 80, 72, 73, 79, 74, 78.
_FOREHEAD = (103, 67, 109, 10, 297, 332, 251, 21, 54, 162, 389, 284, 338)


def points_68(mesh: np.ndarray) -> np.ndarray:
    """Select the 68 points of dlib and iBUG: jaw 0-16, brows 17-26, nose 27-35, eyes 36-47 and lips 48-67.

    Args:
        mesh: ... x 468 x 2.

    Returns:
        ... x 68 x 2, in the same coordinates.
    """
    return mesh[..., _IBUG, :]


def points_81(mesh: np.ndarray) -> np.ndarray:
    """Select the 68 points, then 13 along the mesh's upper edge, in the order of DeepfakeBench's `landmarks/`.

    Args:
        mesh: ... x 468 x 2.

    Returns:
        ... x 81 x 2, in the same coordinates.
    """
    return mesh[..., _IBUG + _FOREHEAD, :]


def to_points_5(dlib: np.ndarray) -> np.ndarray:
    """Reduce dlib's 68 or 81 points to a face detector's five: eye centres, nose tip and mouth corners."""
    parts = (range(36, 42), range(42, 48), [30], [48], [54])
    return np.stack([dlib[..., part, :].mean(axis=-2) for part in parts], axis=-2)
