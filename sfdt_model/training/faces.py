"""The faces that a run trains and validates on, their labels and their pairs."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
from torch import nn

from ffkit.core.errors import InputError
from ffkit.core.records import CLASS_NAMES, FAKE, REAL, SCHEMES
from ffkit.core.selection import add_real_method
from ffkit.extract import extract_pairs
from ffkit.store import FaceDataset, PairIndex, RunDataset, Store, StoredVideo
from sfdt_model.models.detector import get_clip_alignment, get_clip_length
from sfdt_model.ranks import SINGLE_RANK, Ranks
from sfdt_model.scores.trained_on import create_overlap_checker, read_training_set
from sfdt_model.settings import TrainSettings
from sfdt_model.stores import Stores, open_stores

logger = logging.getLogger(__name__)


def select_training_faces(
    stores: Stores, settings: TrainSettings, val_stores: Sequence[Store] = ()
) -> tuple[FaceDataset, FaceDataset]:
    """Return the training faces, and the validation faces of `val_stores` or else of `stores`."""
    opened, synthetic_share = open_stores(stores), settings.build_recipe().synthetic_share

    def select_faces(splits: Sequence[str], where: Callable[[StoredVideo], bool]) -> FaceDataset:
        return FaceDataset(
            opened,
            splits,
            scheme=settings.scheme,
            method=add_real_method(settings.methods),
            where=lambda video: video.label is not None and where(video),
            altered_only=splits == ["train"],  # validation scores every person, as evaluation does
        )

    candidates = select_faces(["train", "val"], lambda video: video.face_count > 0).videos
    usable = [video for video in candidates if video.split == "val" or not video.is_unfit_for_training]
    moved = set() if val_stores else _choose_validation_targets(usable)
    training_labels = (REAL,) if synthetic_share == 1 else (REAL, FAKE)
    train = select_faces(
        ["train"], lambda video: video.target not in moved and video.label in training_labels
    )
    if val_stores:
        val = _select_external_validation(val_stores, train, settings.scheme)
    else:
        val = select_faces(["train", "val"], lambda video: video.split == "val" or video.target in moved)
    required_labels = (REAL,) if synthetic_share else (REAL, FAKE)
    _check_classes(train, required_labels, "train", settings.scheme)
    _check_classes(val, required_labels, "val", settings.scheme)
    if moved:
        logger.info(
            "The val split lacks a class, so these targets move there from train: %s.",
            ", ".join(sorted(moved)),
        )
    return train, val


def _select_external_validation(stores: Sequence[Store], train: FaceDataset, scheme: str) -> FaceDataset:
    """Select the val split of a dataset whose lists reserve test videos, and otherwise all videos."""
    if differences := stores[0].settings.describe_crop_differences(
        train.settings, "`val_stores`", "`stores`"
    ):
        raise InputError(f"{'; '.join(differences)}. Extract both with the same options.")
    videos = [video for store in stores for video in store.videos]
    has_val_split = any(
        video.splits.get(scheme) == "val" and "test" not in video.drawn_among for video in videos
    )
    checker = create_overlap_checker(read_training_set(train), stores)
    return FaceDataset(
        stores,
        "val" if has_val_split else None,
        scheme=scheme,
        where=lambda video: video.label is not None and not checker.has_overlap(video),
    )


def _check_classes(faces: FaceDataset, labels: Sequence[int], split: str, scheme: str) -> None:
    for label in labels:
        if label in faces.labels:
            continue
        if any(video.label == label and video.face_count for video in faces.videos):
            raise InputError(
                f"Every fake of the {split} split shows several people, and the altered one is unknown. "
                "Add masks or the original videos, or fakes of one person. If the main face is always the "
                "altered one, extract that alone, with `ffkit extract --face track`."
            )
        raise InputError(
            f"The {split} split has no {CLASS_NAMES[label]} face under the {scheme} scheme, and training requires "
            f"one. Extract more videos, or choose another `scheme`: {', '.join(SCHEMES)}."
            + ' `recipe="reals"` synthesises its fakes, and requires only real videos.'
            * (label == FAKE)
        )


def _choose_validation_targets(videos: Sequence[StoredVideo]) -> set[str]:
    """If val lacks a class, choose whole targets to move there from train, which must keep both classes."""
    classes = {video.label for video in videos}
    missing = classes - {video.label for video in videos if video.split == "val"}
    training = [video for video in videos if video.split == "train"]
    moved: set[str] = set()
    for target in sorted({video.target for video in training}) if missing else ():
        target_labels = {video.label for video in training if video.target == target}
        remaining_labels = {
            video.label for video in training if video.target != target and video.target not in moved
        }
        if target_labels & missing and remaining_labels == classes:
            moved.add(target)
            if not (missing := missing - target_labels):
                break
    return moved


def get_video_labels(faces: FaceDataset, settings: TrainSettings) -> np.ndarray:
    """Return the label to learn for each video: the true one, or a shuffled one in a control run."""
    labels = np.array([video.label for video in faces.videos], np.int64)
    if settings.shuffle_labels:
        used = np.unique(faces.video_of_face)
        labels[used] = np.random.default_rng(settings.seed).permutation(labels[used])
    return labels


def open_clips(faces: FaceDataset, detector: nn.Module) -> RunDataset | None:
    """Return None for a detector of single frames."""
    if not get_clip_length(detector):
        return None
    clips = RunDataset(faces, get_clip_length(detector), get_clip_alignment(detector))
    if missing := {REAL, FAKE} - set(clips.labels.tolist()):
        raise InputError(
            f"No {CLASS_NAMES[min(missing)]} video has a face in {clips.length} consecutive frames, in the train "
            "split or in val. Extract more `frames`, or shorten the detector's clips."
        )
    return clips


def load_pairs(faces: FaceDataset, ranks: Ranks = SINGLE_RANK) -> PairIndex:
    """Extract the missing real/fake pairs. Only originals among `faces` count, so no other video becomes seen."""
    originals = {video.path for video in faces.videos if video.label == REAL and not video.distortions}
    fakes = {video.path for video in faces.videos if video.original_path in originals and not video.is_images}

    def extract_missing_pairs() -> None:
        for store in (store for store in faces.stores if fakes and not store.settings.perturbation):
            logger.info("Pairing the fakes of %s with the same frames of their originals.", store.path)
            extract_pairs(store, where=lambda video: video.path in fakes)

    ranks.run_once_per_machine(extract_missing_pairs)
    return PairIndex(faces, originals.__contains__)
