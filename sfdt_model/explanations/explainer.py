"""Select the faces to explain, from stores or from a raw video, and save their pictures and page."""

import logging
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct, structs
from PIL import Image

from ffkit.core.errors import InputError
from ffkit.core.records import CLASS_NAMES, FAKE, REAL
from ffkit.extract import FaceWindow
from ffkit.report import save_page
from ffkit.store import FaceDataset, VideoFaces
from ffkit.system.files import StrPath, expand_user_path, write_figure
from sfdt_model.evaluation.selection import select_test_faces
from sfdt_model.models.scoring import Crops, get_model_inputs, score_videos
from sfdt_model.prediction.predictor import predict
from sfdt_model.prediction.results import Prediction
from sfdt_model.runs import records
from sfdt_model.runs.run import Detector
from sfdt_model.settings import DEFAULT_EVALUATION, EvalSettings
from sfdt_model.stores import Stores

from .inspection import inspect_face
from .pictures import FACES_PER_ROW, Picture, draw_pictures, draw_timeline

logger = logging.getLogger(__name__)

RECORD_FILE, PAGE_FILE = "explanation.json", "explanation.html"
MAX_FACES = 64


class ExplainedFace(Struct, frozen=True):
    video: str
    frame: int
    score: float
    track: int = 0
    label: int | None = None


class Explanation(Struct, frozen=True, kw_only=True):
    run: str
    page: str
    faces: list[ExplainedFace]
    pictures: list[str]
    """The names of the image files beside the page."""
    stores: list[records.StoreReference] = []
    datasets: list[str] = []


def explain(
    run: Detector,
    stores: Stores = (),
    out: StrPath | None = None,
    settings: EvalSettings = DEFAULT_EVALUATION,
    *,
    per_class: int = 4,
    videos: Collection[str] = (),
) -> Explanation:
    """Explain the middle face of the highest-scoring person in some stored videos.

    Args:
        run: The result of `load_run`.
        stores: One or more stores or store directories. By default, the run's training stores.
        out: The output directory. By default, a subdirectory of the run's `explain/`.
        settings: Which videos to select from, as for `evaluate`.
        per_class: The number of videos per class, sampled with a fixed seed.
        videos: The videos to explain instead, each named by a unique substring of its path.

    Returns:
        The page, its pictures and the explained faces.
    """
    if videos:  # a named video may be a training video
        settings = structs.replace(settings, overlap="keep")
    dataset = select_test_faces(run, stores, settings).faces
    candidates = {video.id: index for index, video in enumerate(dataset.videos) if video.face_count}
    indices = [candidates[_find_video(name, candidates, settings.split)] for name in videos]
    indices = indices or _sample_videos(dataset, per_class)
    if not 0 < len(indices) <= MAX_FACES:
        raise InputError(f"Select from 1 to {MAX_FACES} videos with a face, not {len(indices)}.")
    faces: list[ExplainedFace] = []
    inspections = []
    for index in indices:
        video = dataset.videos[index]
        rows, crops = _get_top_person_inputs(run, dataset.get_store(index).read(video))
        if len(rows):  # a clip detector has no input if no clip is complete
            row, inspection = rows[len(rows) // 2], inspect_face(run, crops[len(rows) // 2])
            frame, track = row[["frame", "track"]].tolist()
            faces.append(ExplainedFace(video.id, frame, inspection.score, track, video.label))
            inspections.append((f"{len(faces)}: {CLASS_NAMES[video.label]}", inspection))
    if not faces:
        raise InputError(f"None of the {len(indices)} videos has a complete clip of faces. Select others.")
    name = records.make_directory_name(dataset.stores, *settings.methods, run.compute_weights_digest())
    default_directory = run.path / "explain" / name
    directory = (
        expand_user_path(out)
        if out
        else records.choose_result_directory(default_directory, RECORD_FILE, dataset)
    )
    return _save_explanation(directory, run, faces, draw_pictures(run.model, inspections), dataset)


def explain_video(run: Detector, video: StrPath, out: StrPath, **options: Any) -> Prediction:
    """Score a raw video, and explain the highest-scoring faces of its highest-scoring person.

    Args:
        run: The result of `load_run`.
        video: The file.
        out: The parent of the video's output directory. Nothing is written for a video without a face.
        options: `rate` and `threshold`, as for `predict`.

    Returns:
        The result of `predict`.
    """
    top_faces: dict[int, dict[int, tuple[float, np.ndarray]]] = defaultdict(dict)

    def keep_top_faces(window: FaceWindow, scores: np.ndarray) -> None:
        for face, crop, score in zip(window.faces, window.crops, scores.tolist(), strict=True):
            (kept := top_faces[face.track])[face.frame] = score, crop
            if len(kept) > FACES_PER_ROW:
                del kept[min(kept, key=lambda frame: kept[frame][0])]

    prediction = predict(run, video, on_window=keep_top_faces, **options)
    if prediction.people:
        track = prediction.get_top_person().track
        ranked = sorted(top_faces[track].items(), key=lambda item: -item[1][0])
        inspections = [(f"frame {frame}", inspect_face(run, crop)) for frame, (_, crop) in ranked]
        faces = [ExplainedFace(str(video), frame, score, track) for frame, (score, _) in ranked]
        pictures = [draw_timeline(prediction), *draw_pictures(run.model, inspections)]
        # Datasets reuse file names across directories, so the name includes a hash of the full path.
        name = f"{Path(video).stem[:50]}-{zlib.crc32(os.fsencode(expand_user_path(video).resolve())):08x}"
        logger.info("Saved %s.", _save_explanation(expand_user_path(out) / name, run, faces, pictures).page)
    return prediction


def _get_top_person_inputs(run: Detector, faces: VideoFaces) -> tuple[np.ndarray, Crops]:
    rows, crops = get_model_inputs(run.model, faces)
    if len(set(rows["track"])) < 2:
        return rows, crops
    indices = np.flatnonzero(rows["track"] == next(score_videos(run, [faces])).get_top_person().tracks[0])
    return rows[indices], [crops[index] for index in indices.tolist()]


def _find_video(name: str, paths: Collection[str], split: str) -> str:
    """Prefer a full path, then a full name, then a substring: `000` is `000.mp4`, not `000_003.mp4`."""
    query = name.replace("\\", "/").casefold()
    substring_matches = [path for path in paths if query in path.casefold()]
    pattern = re.compile(rf"(^|/){re.escape(query)}(\.\w+)?$")
    name_matches = [path for path in substring_matches if pattern.search(path.casefold())]
    matches = [name] if name in paths else name_matches or substring_matches
    if not matches:
        raise InputError(
            f"No video with a face in the split {split!r} matches {name}. Pass a substring of its path "
            'relative to the dataset root, or set `split="all"`.'
        )
    if len(matches) > 1:
        raise InputError(
            f"{name} matches {len(matches):,} videos, such as {matches[0]} and {matches[1]}. Pass more of its path."
        )
    return matches[0]


def _sample_videos(dataset: FaceDataset, per_class: int) -> list[int]:
    """Sample at random and not by score, so that the pictures are representative."""
    indices = [index for index, video in enumerate(dataset.videos) if video.face_count]
    by_label: dict[int | None, list[int]] = {FAKE: [], REAL: [], None: []}
    for index in np.random.default_rng(0).permutation(indices).tolist():
        by_label[dataset.videos[index].label].append(index)
    return [index for members in by_label.values() for index in members[:per_class]]


def _save_explanation(
    directory: Path,
    run: Detector,
    faces: list[ExplainedFace],
    pictures: Iterable[Picture],
    dataset: FaceDataset | None = None,
) -> Explanation:
    pictures_by_file = {f"{picture.name}.png": picture for picture in pictures}
    explanation = Explanation(
        run=str(run.path),
        page=str(directory / PAGE_FILE),
        faces=faces,
        pictures=list(pictures_by_file),
        stores=[] if dataset is None else records.list_store_references(dataset),
        datasets=[] if dataset is None else records.list_dataset_identities(dataset),
    )
    with records.claim_results(directory, RECORD_FILE, Explanation):
        _remove_stale_pictures(directory)
        records.write_json(directory / RECORD_FILE, explanation)  # first: it marks the directory as ffkit's
        sections = []
        for name, picture in pictures_by_file.items():
            write_figure(directory / name, picture.figure, dpi=150)
            with Image.open(directory / name) as image:
                sections.append((picture, image.convert("RGB")))
        values = {"run": run, "faces": faces, "sections": sections, "class_names": CLASS_NAMES}
        save_page(directory / PAGE_FILE, "explanation.html.j2", package="sfdt_model.explanations", **values)
    return explanation


def _remove_stale_pictures(directory: Path) -> None:
    record = directory / RECORD_FILE
    stale_names = records.read_json(record, Explanation).pictures if record.exists() else []
    for path in directory.glob("*.png"):
        if path.name in stale_names:
            path.unlink()
