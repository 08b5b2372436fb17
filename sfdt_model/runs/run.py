"""The interface of a loaded detector, and its implementation for a run that ffkit trained."""

import hashlib
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from ffkit.core.errors import InputError
from ffkit.core.face_detectors import get_reproducing_detector_name
from ffkit.statistics.leakage import TrainingSet
from ffkit.store import Settings, Store
from sfdt_model.models.detector import build_from_spec, check_detector, get_clip_alignment, get_clip_length
from sfdt_model.models.scoring import Crops, Scorer
from sfdt_model.models.transformers import fetch_weights, get_rebuild_init
from sfdt_model.user_code import compute_code_digest

from .checkpoints import read_checkpoint
from .profile import CALIBRATION_FILENAME, Calibration, DetectorInfo, DetectorProfile
from .records import (
    BEST_FILENAME,
    MODULE_DIGEST_PREFIX,
    RunRecord,
    create_untrusted_code_error,
    read_json,
    read_record,
    read_seen,
)

logger = logging.getLogger(__name__)


_FORWARD_LOCK = threading.RLock()
"""Scoring changes process-wide torch settings and installs hooks, so threads take turns."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Detector(Scorer, ABC):
    """A network in evaluation mode, with all that evaluation, prediction and explanation know about it."""

    path: Path
    """The parent of its default output directories."""
    crop: str | None
    """The crop preset of its training faces. None if unknown."""
    scheme: str = "official"
    """The split scheme of its training videos."""
    store_paths: tuple[Path, ...] = ()
    """The stores that ffkit trained it on."""
    epoch: int = 0
    threshold: float | None = None
    """The video threshold that validation selected. None for external detectors and runs of format 1."""

    @cached_property
    def profile(self) -> DetectorProfile:
        return DetectorProfile(
            info=self.get_info(),
            weights_digest=compute_tensor_digest(self.model),
            extraction=self.get_extraction_settings(),
            clip_length=get_clip_length(self.model),
            clip_alignment=get_clip_alignment(self.model),
        )

    @property
    def returns_probabilities(self) -> bool:
        """Whether the network ends in a sigmoid or softmax."""
        return False

    def score(self, crops: Crops) -> np.ndarray:
        with _FORWARD_LOCK:
            return super().score(crops)

    def extract_features(self, crops: Crops) -> np.ndarray:
        with _FORWARD_LOCK:
            return super().extract_features(crops)

    def read_calibration(self) -> Calibration | None:
        """Return the result of `calibrate`, if there is one. It must have been fitted to these weights."""
        if not (path := self.path / CALIBRATION_FILENAME).exists():
            return None
        if (calibration := read_json(path, Calibration)).weights_digest != self.profile.weights_digest:
            raise InputError(
                f"{path} was fitted to other weights. Run `ffkit calibrate` again, or delete it."
            )
        return calibration

    def compute_weights_digest(self) -> str:
        """Return the digest that keys its results. Empty for a run, whose directory identifies the weights."""
        return ""

    @abstractmethod
    def get_info(self) -> DetectorInfo: ...

    @abstractmethod
    def get_training_videos(self, test_stores: Sequence[Store]) -> TrainingSet:
        """Return the training and validation videos, which an evaluation on `test_stores` must exclude."""

    @abstractmethod
    def get_extraction_settings(self) -> Settings:
        """Return the settings that extract a raw video's faces like the training faces."""

    @abstractmethod
    def list_crop_differences(self, settings: Settings) -> list[str]:
        """Describe how faces extracted with `settings` differ from the training faces."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Run(Detector):
    """A run's best checkpoint, and the record of its training."""

    record: RunRecord

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {self.record.settings.model}, epoch {self.epoch}, on {self.device})"

    @cached_property
    def training_videos(self) -> TrainingSet:
        return read_seen(self.path)

    def get_info(self) -> DetectorInfo:
        settings, best = self.record.settings, self.record.best
        stores = " and ".join(path.name for path in self.store_paths)
        methods = f", with only the fakes of {', '.join(settings.methods)}" if settings.methods else ""
        control = ", with shuffled labels" if settings.shuffle_labels else ""
        return DetectorInfo(
            name=str(settings.model),
            trained_on=f"{stores}{methods}{control} "
            f"({len(self.training_videos.digests):,} videos, including validation)",
            validation_video_auc=best.val_video_auc if best else None,
            validation_video_accuracy=best.val_video_accuracy if best else None,
            validation_threshold=self.threshold,
        )

    def get_training_videos(self, test_stores: Sequence[Store]) -> TrainingSet:
        return self.training_videos

    def get_extraction_settings(self) -> Settings:
        settings = self.record.extraction
        face = "auto" if settings.face == "mask" else settings.face  # a raw video has no mask
        face_detector = get_reproducing_detector_name(settings.detector, settings.detector_sha256)
        return replace(settings, detector=face_detector, face=face, perturbation=None)

    def list_crop_differences(self, settings: Settings) -> list[str]:
        return settings.describe_crop_differences(self.record.extraction, "the store", "the run")


def compute_tensor_digest(model: nn.Module) -> str:
    """Hash the loaded tensors and not a file, which also covers modules and checkpoints in `arguments`."""
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        if isinstance(tensor, Tensor) and not tensor.is_quantized:
            digest.update(name.encode())
            digest.update(tensor.to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:  # quantised weights, or a module's extra state
            digest.update(repr(tensor).encode())
    return digest.hexdigest()[:16]


def load_best_checkpoint(
    directory: Path, device: torch.device, model: str | nn.Module | None, weights: Path | None
) -> Run:
    """Load a run without executing code from its files. `load_run` documents the arguments."""
    record = read_record(directory)
    if not (directory / BEST_FILENAME).is_file():
        raise InputError(
            f"{directory} has no {BEST_FILENAME}. Resume `ffkit train` until its first validation."
        )
    checkpoint = read_checkpoint(directory / BEST_FILENAME)
    history = checkpoint.progress.history
    if record.best is None:
        logger.warning(f"{directory} has not finished training. Using its best epoch so far, {len(history)}.")
    if weights and not record.settings.model.transformer:
        raise InputError(f"{directory} contains all its weights. Omit `weights` ({weights}).")
    network = _build_network(directory, record, model, weights)
    checkpoint.restore_model(network)
    return Run(
        network.to(device).eval(),
        device,
        path=directory,
        crop=record.extraction.crop,
        scheme=record.settings.scheme,
        store_paths=tuple(Path(store.path) for store in record.stores),
        epoch=len(history),
        threshold=history[-1].threshold,
        record=record,
    )


def _build_network(
    directory: Path, record: RunRecord, model: str | nn.Module | None, weights: Path | None
) -> nn.Module:
    spec = record.settings.model
    if isinstance(model, nn.Module):
        return check_detector(model, type(model).__name__)
    if not spec.is_user_code:
        if model not in (None, spec.name):
            raise InputError(f"{directory} is a run of the built-in model {spec}. Omit `model` ({model}).")
        init = str(weights or get_rebuild_init(spec, record.settings.init))
        if init == "auto":
            fetch_weights(spec, f"pass it as `weights`: {directory} requires these frozen weights.")
        return build_from_spec(spec, init)
    if model is None or not (user_spec := replace(spec, name=model)).is_user_code:
        raise create_untrusted_code_error(directory, spec.name)
    if not record.code_digest.startswith(MODULE_DIGEST_PREFIX) and record.code_digest != compute_code_digest(
        model
    ):
        logger.warning("The code of %s is not what %s was trained with.", model, directory)
    return build_from_spec(user_spec)
