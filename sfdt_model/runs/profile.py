"""What prediction must know about a detector. It requires no torch, and an ONNX export embeds it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from msgspec import Struct

from ffkit.store import Settings
from sfdt_model.scores.segments import to_log_odds, to_probability

CALIBRATION_FILENAME = "calibration.json"


class DetectorInfo(Struct, frozen=True, kw_only=True):
    """A detector's training data and validation results, shown beside its verdicts."""

    name: str
    trained_on: str
    validation_video_auc: float | None = None
    validation_video_accuracy: float | None = None
    validation_threshold: float | None = None
    licence: str = ""


class Calibration(Struct, frozen=True, kw_only=True):
    """An operating point, and a mapping from a video's score to a probability, fitted on labelled videos."""

    threshold: float
    fpr: float
    """The requested false-positive rate."""
    measured_fpr: float
    measured_tpr: float
    real_videos: int
    fake_videos: int
    slope: float
    intercept: float
    stores: list[str]
    weights_digest: str

    def compute_probability(self, score: float) -> float:
        """Return the probability of being fake, if real and fake videos are equally frequent."""
        return to_probability(self.slope * float(to_log_odds(score)) + self.intercept)


class DetectorProfile(Struct, frozen=True, kw_only=True):
    info: DetectorInfo
    weights_digest: str
    extraction: Settings
    clip_length: int
    clip_alignment: str


class Predictor(Protocol):
    """A loaded detector of any runtime: the result of `load_run` or `load_onnx`."""

    @property
    def profile(self) -> DetectorProfile: ...

    def read_calibration(self) -> Calibration | None: ...

    def score(self, crops: np.ndarray | Sequence[np.ndarray]) -> np.ndarray: ...
