"""Dense landmarks: MediaPipe's face mesh, run by OpenCV on an upright crop of the face."""

import threading
from typing import Self

import cv2
import numpy as np

from ffkit.faces.detection.engine import FrameLike
from ffkit.landmarks import MESH_POINTS
from ffkit.system.downloads import DownloadError, check_sha256, fetch_file, find_in_models_directory

from .crops import ALIGNED_TEMPLATE, fit_similarities

MESH_FILE = "face_landmark.tflite"
MESH_URL = f"https://storage.googleapis.com/mediapipe-assets/{MESH_FILE}"
MESH_SHA256 = "1055cb9d4a9ca8b8c688902a3a5194311138ba256bcc94e336d8373a5f30c814"

_INPUT_SIDE_PX = 192
# The network was trained on crops centred on the face. The `aligned` crop has their scale, but shows more hair.
_TEMPLATE = (ALIGNED_TEMPLATE - (0, 0.07)) * _INPUT_SIDE_PX


def load_mesh_model() -> bytes:
    """Return the weights from `$FFKIT_MODELS` or `MESH_URL`. They are sent with a job, so workers require no file."""
    if path := find_in_models_directory(MESH_FILE):
        return check_sha256(path, MESH_SHA256).read_bytes()
    try:
        return fetch_file(MESH_URL, MESH_SHA256, "models").read_bytes()
    except DownloadError as error:
        remedy = f"Download {MESH_URL} on another machine, and set $FFKIT_MODELS to its directory."
        raise error.add_remedy("MediaPipe's face mesh, which `landmarks=True` requires", remedy) from None


class FaceMesh:
    """Fits 468 points to a detected face. `content` is the result of `load_mesh_model`. Thread-safe."""

    def __init__(self, content: bytes):
        self._content, self._lock = content, threading.Lock()
        self._network = cv2.dnn.readNetFromTFLite(np.frombuffer(content, np.uint8))

    def __reduce__(self) -> tuple[type[Self], tuple[bytes]]:
        return type(self), (self._content,)

    def fit_frame(self, frame: FrameLike, landmarks: np.ndarray) -> np.ndarray:
        """Return a face's 468 x 2 float32 mesh from its five `landmarks`, both in the coordinates of `frame`."""
        to_input = _fit_input_affine(landmarks)
        return self._run_network(frame.warp_thumbnail(to_input, (_INPUT_SIDE_PX, _INPUT_SIDE_PX)), to_input)

    def fit_crop(
        self, crop: np.ndarray, landmarks: np.ndarray, affine: np.ndarray | None = None
    ) -> np.ndarray:
        """Fit the mesh of a stored face, without its frame.

        Args:
            crop: uint8 RGB of any size. It must show the whole face (see `CropPreset.shows_whole_face`).
            landmarks: The face detector's five points, in crop coordinates.
            affine: From the frame to the crop. It restores the aspect ratio of a stretched crop, such as `sbi`.

        Returns:
            468 x 2 float32, in crop coordinates.
        """
        to_frame = np.eye(2, 3) if affine is None else cv2.invertAffineTransform(affine.astype(np.float64))
        frame_landmarks = _transform_points(landmarks.reshape(5, 2), to_frame)
        to_input = _fit_input_affine(frame_landmarks) @ np.vstack([to_frame, (0, 0, 1)])
        return self._run_network(cv2.warpAffine(crop, to_input, (_INPUT_SIDE_PX, _INPUT_SIDE_PX)), to_input)

    def _run_network(self, image: np.ndarray, to_input: np.ndarray) -> np.ndarray:
        pixels = image.transpose(2, 0, 1)[None].astype(np.float32, order="C") / 255
        with self._lock:
            self._network.setInput(pixels)
            # The network's origin is a pixel's corner, and OpenCV's is its centre.
            points = self._network.forward("conv2d_21").reshape(MESH_POINTS, 3)[:, :2] - 0.5
        return _transform_points(points, cv2.invertAffineTransform(to_input)).astype(np.float32)


def _fit_input_affine(landmarks: np.ndarray) -> np.ndarray:
    return fit_similarities(landmarks.reshape(1, 5, 2), _TEMPLATE)[0]


def _transform_points(points: np.ndarray, affine: np.ndarray) -> np.ndarray:
    return points @ affine[:, :2].T + affine[:, 2]
