"""Videos to stores of aligned faces."""

from ffkit.faces.detection.models import Model as FaceDetectorModel
from ffkit.faces.detection.network import import_onnxruntime
from ffkit.jobs import Execution

from .extraction import extract, extract_like, extract_video
from .landmarks import add_landmarks
from .pairs import describe_missing_pairs, extract_pairs
from .settings import make_settings
from .streaming import FaceStream, FaceWindow, SampledFace, load_face_detector

__all__ = [
    "Execution",
    "FaceDetectorModel",
    "FaceStream",
    "FaceWindow",
    "SampledFace",
    "add_landmarks",
    "describe_missing_pairs",
    "extract",
    "extract_like",
    "extract_pairs",
    "extract_video",
    "import_onnxruntime",
    "load_face_detector",
    "make_settings",
]
