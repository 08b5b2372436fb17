"""DeepfakeBench's layout: `frames/<video>/<index>.png`, masks and landmarks likewise, and a JSON file per dataset."""

import itertools
import logging
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ffkit.core.errors import InputError
from ffkit.core.records import REAL, SPLITS, VideoRecord
from ffkit.landmarks import points_81
from ffkit.store import Store, StoredVideo
from ffkit.system.files import write_atomically, write_bytes

from .faces import StoredFace, deduplicate_names, get_relative_stem, list_faces
from .output_files import ExportFiles, OutputFile, create_index_file, create_record

logger = logging.getLogger(__name__)

# DeepfakeBench prepends `rgb_dir` to every path that does not start with a dot, including absolute paths.
# The root is its own parent, so this prefix reaches it from any working directory up to 20 levels deep.
_ROOT_PREFIX = "/".join([".."] * 20)
_LANDMARK_FILE_BYTES = 128 + 81 * 2 * 8


class DatasetNames(NamedTuple):
    """DeepfakeBench's names for a dataset and its two classes."""

    dataset: str
    real: str
    fake: str
    """Empty if each method is a separate class."""
    by_compression: bool = False


KNOWN_DATASETS = {
    "ffpp": DatasetNames("FaceForensics++", "FF-real", "", by_compression=True),
    "faceshifter": DatasetNames("FaceShifter", "FF-real", "FF-FH", by_compression=True),
    "dfd": DatasetNames("DeepFakeDetection", "DFD_real", "DFD_fake", by_compression=True),
    "celebdf": DatasetNames("Celeb-DF-v2", "CelebDFv2_real", "CelebDFv2_fake"),
    "deeperforensics": DatasetNames("DeeperForensics-1.0", "DF_real", "DF_fake"),
    "celebdfv1": DatasetNames("Celeb-DF-v1", "CelebDFv1_real", "CelebDFv1_fake"),
    "uadfv": DatasetNames("UADFV", "UADFV_Real", "UADFV_Fake"),
    "dfdc": DatasetNames("DFDC", "DFDC_Real", "DFDC_Fake"),
}
FFPP_METHODS = {"Deepfakes": "FF-DF", "Face2Face": "FF-F2F", "FaceSwap": "FF-FS", "NeuralTextures": "FF-NT"}


class FaceTrack(NamedTuple):
    """One person's faces, at most one per frame. DeepfakeBench treats each track as a video."""

    video: StoredVideo
    directory: PurePosixPath
    """The parent of `frames/`, `masks/` and `landmarks/`."""
    name: str
    faces: list[StoredFace]

    def get_png_name(self, kind: str, face: StoredFace) -> str:
        return f"{self.directory / kind}/{self.name}/{face.frame:03d}.png"


def select_videos(videos: Sequence[StoredVideo]) -> list[StoredVideo]:
    usable = [video for video in videos if video.label is not None and video.split]
    if not usable:
        raise InputError(
            f"DeepfakeBench requires a label and a split, and none of the {len(videos):,} videos has both. "
            "Choose another `scheme` or `format`, or label the videos and extract again."
        )
    if len(usable) < len(videos):
        logger.warning("Excluded %d videos without a label or a split.", len(videos) - len(usable))
    return usable


def list_files(
    store: Store, videos: Sequence[StoredVideo], out: Path, path_prefix: str | None
) -> ExportFiles:
    """`path_prefix` is the path at which DeepfakeBench will read the export, if that is not `out`."""
    names = _get_dataset_names(videos[0].dataset)
    tracks = _list_tracks(store, videos, names)
    prefix = _resolve_prefix(str(out.resolve()) if path_prefix is None else path_prefix, tracks)
    column = next(filter(store.has_column, ("dlib81", "mesh")), "")
    _log_configuration(store, tracks, out, bool(column))

    def list_face_files(track: FaceTrack, face: StoredFace) -> Iterator[OutputFile]:
        yield from face.list_pngs(track.get_png_name("frames", face), track.get_png_name("masks", face))
        if column:
            name = track.get_png_name("landmarks", face).removesuffix("png") + "npy"
            yield OutputFile(name, partial(_write_landmarks, face, column), is_written=_is_complete_landmarks)

    def create_video_record(video_tracks: Sequence[FaceTrack]) -> VideoRecord:
        paths = [posixpath.normpath(t.get_png_name("frames", face)) for t in video_tracks for face in t.faces]
        video, has_masks = video_tracks[0].video, _has_masks(video_tracks)
        return create_record(store, video, paths, "frames", masks=has_masks, landmarks=bool(column))

    files = (file for track in tracks for face in track.faces for file in list_face_files(track, face))
    indexes = [
        OutputFile(
            f"dataset_json/{dataset}.json",
            partial(write_bytes, content=msgspec.json.encode({dataset: classes})),
            is_written=partial(_has_paths_under, prefix),
        )
        for dataset, classes in _add_method_datasets(_build_classes(tracks, names, prefix), names).items()
    ]
    by_video = itertools.groupby(tracks, lambda track: track.video.id)
    records = (create_video_record(list(video_tracks)) for _, video_tracks in by_video)
    return ExportFiles(files, [create_index_file(records), *indexes])


def _has_masks(tracks: Sequence[FaceTrack]) -> bool:
    return any(face.has_stored_mask for track in tracks for face in track.faces)


def _write_landmarks(face: StoredFace, column: str, path: Path) -> None:
    (points,) = face.store.shards.read_column(
        face.video.shard, column, face.video.first_row + face.face_index
    )
    # DeepfakeBench represents missing landmarks as zeros.
    points = np.nan_to_num(points_81(points) if column == "mesh" else points)
    with write_atomically(path, sync=False) as file:
        np.save(file, points.round().astype(np.int64))


def _is_complete_landmarks(path: Path) -> bool:
    """Also detects a file that a power failure truncated."""
    return path.exists() and path.stat().st_size == _LANDMARK_FILE_BYTES


def _resolve_prefix(location: str, tracks: Sequence[FaceTrack]) -> str:
    if "frames" in location and _has_masks(tracks):
        raise InputError(
            f"DeepfakeBench would read every mask under {location} as empty, because it derives mask paths by "
            "replacing each 'frames' in an image path. Choose an `out` or a `path_prefix` without that word."
        )
    if location.startswith("/"):
        return _ROOT_PREFIX + location
    if not location.startswith("."):
        logger.warning(
            "DeepfakeBench will prepend rgb_dir and a backslash to %r, which works only on Windows. "
            "On other systems, start `path_prefix` with ./ or /.",
            location,
        )
    return location


def _has_paths_under(prefix: str, json_path: Path) -> bool:
    """False if the export was moved after the JSON file was written."""
    encoded_prefix = msgspec.json.encode(posixpath.join(prefix, "")).removesuffix(b'"')
    return json_path.exists() and encoded_prefix in json_path.read_bytes()


def _get_dataset_names(dataset: str) -> DatasetNames:
    if dataset in KNOWN_DATASETS:
        return KNOWN_DATASETS[dataset]
    names = DatasetNames(PurePosixPath(dataset).name, f"{dataset}_real", f"{dataset}_fake")
    logger.info("Add `%s: 0` and `%s: 1` to DeepfakeBench's label_dict.", names.real, names.fake)
    return names


def _get_class_name(video: StoredVideo, names: DatasetNames) -> str:
    return names.real if video.label == REAL else names.fake or FFPP_METHODS.get(video.method, video.method)


def _list_tracks(store: Store, videos: Sequence[StoredVideo], names: DatasetNames) -> list[FaceTrack]:
    paths = [_get_export_path(video) for video in videos]
    # DeepfakeBench's video AUC groups by directory name, so `real/1` and `fake/1` need different names.
    # Only FaceForensics++'s methods repeat names, as they do in DeepfakeBench's data.
    scopes = ("" if names.fake else _get_class_name(video, names) for video in videos)
    keys = deduplicate_names([f"{s}/{path.name}" for s, path in zip(scopes, paths, strict=True)], videos)
    renamed = [str(path.with_name(posixpath.basename(key))) for path, key in zip(paths, keys, strict=True)]
    tracks = []
    for video, path in zip(videos, map(PurePosixPath, deduplicate_names(renamed, videos)), strict=True):
        faces_by_name = defaultdict(list)
        for face in list_faces(store, video):
            faces_by_name[path.name + face.track_suffix].append(face)
        tracks += [FaceTrack(video, path.parent, name, faces) for name, faces in faces_by_name.items()]
    return tracks


def _get_export_path(video: StoredVideo) -> PurePosixPath:
    """Drop a parent named `videos/` or `frames/`, which the export's `frames/` replaces."""
    path = get_relative_stem(video)
    if path.parent.name in ("videos", "frames"):
        path = path.parent.parent / path.name
    # DeepfakeBench replaces each `frames` to derive a mask's path, and splits paths at backslashes.
    return PurePosixPath(str(path).replace("frames", "Frames").replace("\\", "_"))


def _build_classes(tracks: Sequence[FaceTrack], names: DatasetNames, prefix: str) -> dict[str, Any]:
    """Nest tracks by class, split and (for some datasets) compression. The loader requires even empty keys."""
    compressions = sorted({track.video.compression for track in tracks}) if names.by_compression else ()
    classes: dict[str, Any] = defaultdict(lambda: {split: {c: {} for c in compressions} for split in SPLITS})
    for track in tracks:
        label = _get_class_name(track.video, names)
        frames = [posixpath.join(prefix, track.get_png_name("frames", face)) for face in track.faces]
        entry = {"label": label, "frames": frames}
        if masked := [face for face in track.faces if face.has_stored_mask]:
            entry["masks"] = [posixpath.join(prefix, track.get_png_name("masks", face)) for face in masked]
        entries = classes[label][track.video.split]
        (entries[track.video.compression] if names.by_compression else entries)[track.name] = entry
    return classes


def _add_method_datasets(classes: dict[str, Any], names: DatasetNames) -> dict[str, Any]:
    """Add a dataset for each FaceForensics++ method, with the reals."""
    return {names.dataset: classes} | {
        method: {label: classes[label] for label in classes if label in (names.real, method)}
        for method in FFPP_METHODS.values()
        if method in classes
    }


def _log_configuration(store: Store, tracks: Sequence[FaceTrack], out: Path, has_landmarks: bool) -> None:
    logger.info(
        "In DeepfakeBench's train_config.yaml and test_config.yaml, set lmdb to False and dataset_json_folder to %s.",
        out.resolve() / "dataset_json",
    )
    if not has_landmarks:
        remedy = f"To add it, run `ffkit extract --out {store.path} --landmarks` first."
        logger.info("No landmarks/ directory is exported, so keep with_landmark off. %s", remedy)
    if store.settings.crop != "deepfakebench":
        remedy = "For crops like DeepfakeBench's, run `ffkit extract --crop deepfakebench`."
        logger.warning("The store's crop is %r. %s", store.settings.crop, remedy)
    fakes = (face for track in tracks if track.video.label != REAL for face in track.faces)
    if unmasked := sum(not face.has_stored_mask for face in fakes):
        logger.info("%d fake faces have no mask, which DeepfakeBench reads as an empty mask.", unmasked)
