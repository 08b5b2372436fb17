"""Run an export: select the videos, list the format's files, and write the missing ones."""

import logging
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct
from tqdm import tqdm

from ffkit.core.errors import InputError, check_choice
from ffkit.core.records import describe_differences
from ffkit.core.selection import check_scheme_is_known
from ffkit.export import deepfakebench, images, webdataset
from ffkit.store import FaceDataset, StoredVideo
from ffkit.system.files import StrPath, expand_user_path, warn_if_disk_space_is_low, write_bytes
from ffkit.system.output_directories import lock_output_directory

from .faces import is_filtered, list_faces
from .output_files import write_missing_files

logger = logging.getLogger(__name__)

SPEC_NAME = ".ffkit-export"
FORMATS = ("images", "deepfakebench", "webdataset")
# Increment when a format's files change, so that a resumed export cannot mix two layouts.
LAYOUT_VERSIONS = {"webdataset": 2}
PNG_BYTES_PER_PIXEL = 1.5


class ExportSpec(Struct, frozen=True, kw_only=True):
    """Everything that determines an export's files. It is stored in the output directory, which it marks as ffkit's."""

    format: str
    layout_version: int = 1
    scheme: str
    splits: list[str]
    path_prefix: str | None
    store_fingerprint: str
    binary_masks: bool = False
    """False without masks, and in older exports with shaded masks, which therefore cannot be resumed."""


class ExportSummary(Struct, frozen=True):
    path: Path
    format: str
    videos: int
    faces: int
    videos_without_faces: int


def export_store(
    store: StrPath,
    out: StrPath | None = None,
    *,
    format: str = "images",
    splits: Collection[str] = (),
    scheme: str = "official",
    path_prefix: str | None = None,
    workers: int = 4,
) -> ExportSummary:
    """Write a store's faces for other tools. After an interruption, the same call resumes.

    Args:
        store: The store's directory.
        out: A new or empty directory. The default is `exports/STORE-FORMAT`.
        format: `images`, `deepfakebench` or `webdataset`.
        splits: The splits to export. The default is every video.
        scheme: The split scheme: `official`, `grouped` or `paper`.
        path_prefix: For `deepfakebench`, the path at which it will read the export, if that is not `out`.
        workers: The number of writer threads.

    Returns:
        The output directory, and the counts of exported videos and faces.
    """
    check_choice("format", format, FORMATS)
    if path_prefix is not None and format != "deepfakebench":
        raise InputError(f'`path_prefix` requires `format="deepfakebench"`, not {format!r}. Omit it.')
    dataset = FaceDataset(store, splits or None, scheme=scheme)
    source, videos = dataset.stores[0], _select_videos(dataset, scheme)
    source.check_complete()
    directory = expand_user_path(out or f"exports/{source.path.resolve().name}-{format}")
    if format == "deepfakebench":
        videos = deepfakebench.select_videos(videos)
        files = deepfakebench.list_files(source, videos, directory, path_prefix)
    else:
        files = (images if format == "images" else webdataset).list_files(source, videos)

    faces = sum(len(list_faces(source, v)) if is_filtered(v) else v.face_count for v in videos)
    spec_path = directory / SPEC_NAME
    if not spec_path.exists():
        warn_if_disk_space_is_low(directory, faces * source.settings.size**2 * PNG_BYTES_PER_PIXEL)
    has_masks = any(source.read_rows(video)["mask_bytes"].any() for video in videos)
    spec = ExportSpec(
        format=format,
        layout_version=LAYOUT_VERSIONS.get(format, 1),
        scheme=scheme,
        splits=sorted(set(splits)),
        path_prefix=path_prefix,
        store_fingerprint=source.fingerprint,
        binary_masks=has_masks,
    )
    with lock_output_directory(directory, SPEC_NAME, check=partial(_check_same_spec, spec_path, spec)):
        if not spec_path.exists():
            write_bytes(spec_path, msgspec.json.encode(spec))
        with tqdm(total=faces, unit="face", disable=None, leave=False) as progress:
            write_missing_files(files, directory, workers, progress)
    return ExportSummary(directory, format, len(videos), faces, sum(not v.face_count for v in dataset.videos))


def _select_videos(dataset: FaceDataset, scheme: str) -> Sequence[StoredVideo]:
    videos = [video for video in dataset.videos if video.face_count]
    excluded = {v.id for v in videos if is_filtered(v) and not list_faces(dataset.stores[0], v)}
    if excluded:
        logger.warning(
            "Excluded %d training fakes with no stored face that is known to be altered.", len(excluded)
        )
    if not (videos := [video for video in videos if video.id not in excluded]):
        raise InputError("The selected videos have no faces to export. `ffkit preview` shows why.")
    check_scheme_is_known(videos, scheme)
    return videos


def _check_same_spec(spec_path: Path, spec: ExportSpec) -> None:
    if not spec_path.is_file():
        return
    remedy = "Remove the directory, or choose a new `out`."
    try:
        stored_spec = msgspec.json.decode(spec_path.read_bytes(), type=ExportSpec)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{spec_path} is damaged ({error}). {remedy}") from None
    if changes := describe_differences(stored_spec, spec):
        raise InputError(f"{spec_path.parent} contains a different export ({'; '.join(changes)}). {remedy}")
