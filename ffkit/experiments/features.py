"""A sample of a detector's features on the test faces, for the t-SNE figure."""

import logging
from collections import defaultdict
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import sfdt_model
from ffkit.core.errors import InputError
from ffkit.core.records import CLASS_NAMES, FAKE, REAL
from ffkit.store import FaceDataset, StoredVideo
from ffkit.system.files import write_atomically

if TYPE_CHECKING:
    from sfdt_model.runs.run import Detector

logger = logging.getLogger(__name__)

FEATURES_FILE = "feature_sample.npz"
_FACES_PER_CLASS = 500


class FeatureSample(NamedTuple):
    """One entry per face. Empty for a detector that returns no features."""

    features: np.ndarray
    labels: np.ndarray
    methods: np.ndarray


def write_feature_sample(path: Path, detector: "Detector", faces: FaceDataset) -> None:
    """Sample each class equally, and each fake method equally within its class, from each video's top person."""
    rng, features = np.random.default_rng(0), []
    labels: list[int | None] = []
    methods: list[str] = []
    groups = _group_videos(faces.videos)
    fake_method_count = sum(label == FAKE for label, _ in groups)
    try:
        for (label, method), videos in groups.items():
            face_count = _FACES_PER_CLASS if label == REAL else ceil(_FACES_PER_CLASS / fake_method_count)
            indices = rng.permutation(len(videos))[:face_count]
            video_faces = (faces.stores[0].read(videos[index]) for index in indices)
            for scores in sfdt_model.score_videos(detector, video_faces, features=True):
                if (rows := scores.get_top_person().features) is not None:
                    features += list(rng.permutation(rows)[: face_count // len(indices)])
            labels += [label] * (len(features) - len(labels))
            methods += [method] * (len(features) - len(methods))
    except InputError as error:  # a detector without features must not prevent the tables
        logger.warning(f"The t-SNE figure omits a detector. {error}")
        features, labels, methods = [], [], []
    with write_atomically(path) as file:
        np.savez(
            file, features=np.array(features), labels=np.array(labels, int), methods=np.array(methods, str)
        )


def read_feature_sample(path: Path) -> FeatureSample:
    with np.load(path) as arrays:
        return FeatureSample(**arrays)


def _group_videos(videos: list[StoredVideo]) -> dict[tuple[int, str], list[StoredVideo]]:
    groups = defaultdict(list)
    for video in videos:
        if video.face_count and video.label is not None:
            method = video.method if video.label == FAKE else ""
            groups[video.label, method or CLASS_NAMES[video.label]].append(video)
    return groups
