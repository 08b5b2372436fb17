"""Imports inputs that are already face crops. Every image is kept, and resized only if necessary."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from msgspec.structs import replace

from ffkit.core.errors import UnreadableVideoError
from ffkit.core.image_names import parse_tracks_and_frames
from ffkit.core.records import FAKE, VideoRecord
from ffkit.datasets.layouts.exports import INDEX_FILENAME
from ffkit.faces.detection.detections import BOX, CONFIDENCE, LANDMARKS, NO_FACES, get_box_sizes
from ffkit.faces.detection.engine import Engine
from ffkit.faces.detection.finder import FaceFinder, SearchConfig
from ffkit.landmarks import DLIB_POINTS, to_points_5
from ffkit.media import Frame, Media, get_equispaced_indices, open_media, retry_on_reread
from ffkit.store import FACE_DTYPE, Settings, StoredVideo, VideoFaces

from .frame_hashes import compute_frame_hash
from .masks import MaskReader
from .video_faces import transform_points

logger = logging.getLogger(__name__)

MAX_VIDEO_BYTES = 2 << 30
_MIN_FACE_FRACTION = 0.5
"""An image is a face crop if the face spans this fraction of its longer side."""
_SEARCH = SearchConfig(1, ((128, 0.25), (320, 0)))
_SAMPLE_COUNT = 15


@retry_on_reread
def import_crops(
    record: StoredVideo, media: Media, settings: Settings, engine: Engine | None, *, with_dlib: bool = False
) -> VideoFaces:
    """Import each image, or each sampled frame of a video file, as one face.

    Args:
        engine: Detects the landmarks that `record` lacks. They are NaN without an engine or a detected face.
        with_dlib: Add the column of DeepfakeBench's landmarks.
    """
    metadata, size = media.metadata, settings.size
    if record.is_images:
        requested, keys = (
            list(range(metadata.frame_count)),
            parse_tracks_and_frames(record.images) or [(0, 0)],
        )
    else:
        requested = get_equispaced_indices(metadata.frame_count, settings.frames, settings.run_length)
        keys = [(0, index) for index in range(metadata.frame_count)]
    if len(requested) * 3 * size**2 > MAX_VIDEO_BYTES:
        raise UnreadableVideoError(record.path, f"its {len(requested):,} images exceed 2 GiB at {size} px")
    indices, frame_sizes, images, faces, hashes = [], [], [], [], []
    for frame, face in _detect_main_faces(
        media.get_frames_at(requested), None if record.landmarks else engine
    ):
        indices.append(frame.index)
        frame_sizes.append((frame.width, frame.height))
        images.append(_resize(frame.get_rgb(), size))
        faces.append(face)
        hashes.append(compute_frame_hash(Frame(frame.index, images[-1]), is_face_crop=True))

    rows = _build_rows([keys[index] for index in indices], frame_sizes, faces, size)
    problems, columns = [metadata.damage], {"frame_hash": np.array(hashes)}
    if with_dlib or record.landmarks:
        points = _read_dlib_points(record, indices, problems)
        _set_rows_from_points(rows, points)
        columns |= {"dlib81": transform_points(points, rows["affine"])} if with_dlib else {}
    if not engine:
        rows["score"] = 1  # no face detector ran
    rows["landmarks"] = transform_points(rows["frame_landmarks"], rows["affine"])
    reader = MaskReader(record)
    masks = {index: mask.resize(size) for index, mask in reader.read(indices).items()}
    damage = "; ".join(filter(None, [*problems, reader.problem]))
    tracks = sorted({keys[index][0] for index in indices})
    # ffkit exports only the altered people of a training fake.
    is_export = record.splits.get("official") == "train" and "_track" in record.file_names[0]
    is_export = is_export and Path(record.root, INDEX_FILENAME).is_file()
    record = replace(
        record,
        status="partial" if damage else "ok",
        reason=damage,
        damage=damage,
        face_count=len(rows),
        sampled_frames=len({keys[index][1] for index in requested}),
        frame_count=metadata.frame_count,
        width=metadata.size[0],
        height=metadata.size[1],
        codec=metadata.codec,
        people=len(tracks),
        altered=tuple(tracks) if record.label == FAKE and is_export else (),
    )
    order = sorted(range(len(rows)), key=lambda row: keys[indices[row]])
    row_masks = {n: masks[indices[row]] for n, row in enumerate(order) if indices[row] in masks}
    columns = {name: values[order] for name, values in columns.items()}
    return VideoFaces(record, rows[order], [images[row] for row in order], row_masks, columns)


def find_majority_side(videos: Sequence[VideoRecord]) -> int | None:
    """Return the longer side that the majority of a sample of images have, or None."""
    sides = Counter(max(frame.width, frame.height) for frame in _sample_images(videos))
    return next((side for side, count in sides.items() if 2 * count > sides.total()), None)


def warn_if_precropped(videos: Sequence[VideoRecord], engine: Engine) -> None:
    detections = _detect_main_faces(_sample_images(videos), engine)
    is_crop = [is_face_crop(face, f.width, f.height) for f, face in detections if face is not None]
    if 2 * sum(is_crop) > len(is_crop):
        logger.warning(
            "These images look like face crops already. Cropping them again adds black borders, and loses those in "
            'which no face is found. To import them unchanged, extract into a new store with `crop="none"`.'
        )


def is_face_crop(box: np.ndarray, width: int, height: int) -> bool:
    return bool(get_box_sizes(box) >= _MIN_FACE_FRACTION * max(width, height))


def _sample_images(videos: Sequence[VideoRecord]) -> Iterator[Frame]:
    for index in get_equispaced_indices(len(videos), _SAMPLE_COUNT):
        with suppress(UnreadableVideoError), open_media(videos[index].files[:1]) as media:
            yield from retry_on_reread(lambda: list(media.get_frames_at([0])))()


def _detect_main_faces(
    frames: Iterable[Frame], engine: Engine | None
) -> Iterator[tuple[Frame, np.ndarray | None]]:
    """Yield each image with its main face. Images are searched separately, because their scenes may differ."""
    for frame in frames:
        faces = NO_FACES
        if engine:
            with engine.hold_frames([frame]):
                (faces,) = FaceFinder(engine, _SEARCH).find_faces([frame], [NO_FACES])
        yield frame, faces[np.argmax(get_box_sizes(faces) * faces[:, CONFIDENCE])] if len(faces) else None


def _resize(pixels: np.ndarray, size: int) -> np.ndarray:
    """Stretch instead of padding, because black bars could leak the label."""
    if pixels.shape[:2] == (size, size):
        return pixels
    interpolation = cv2.INTER_AREA if min(pixels.shape[:2]) > size else cv2.INTER_LINEAR
    return cv2.resize(pixels, (size, size), interpolation=interpolation)


def _build_rows(
    keys: Sequence[tuple[int, int]],
    frame_sizes: Sequence[tuple[int, int]],
    faces: Sequence[np.ndarray | None],
    size: int,
) -> np.ndarray:
    """An image without a face gets its full extent as the box, and confidence 0."""
    rows = np.zeros(len(keys), FACE_DTYPE)
    rows["track"], rows["frame"] = zip(*keys, strict=True)
    rows["requested_frame"] = rows["frame"]
    rows["box"] = [(0, 0, *frame_size) for frame_size in frame_sizes]
    rows["frame_landmarks"] = np.nan
    scales = ((size / width, size / height) for width, height in frame_sizes)
    rows["affine"] = [((x, 0, (x - 1) / 2), (0, y, (y - 1) / 2)) for x, y in scales]
    for row, face in enumerate(faces):
        if face is not None:
            rows["box"][row], rows["score"][row] = face[BOX], face[CONFIDENCE]
            rows["frame_landmarks"][row] = face[LANDMARKS].reshape(5, 2)
    return rows


def _read_dlib_points(record: StoredVideo, indices: Sequence[int], problems: list[str]) -> np.ndarray:
    """A missing file gives NaN. A damaged file is also appended to `problems`."""
    points = np.full((len(indices), DLIB_POINTS, 2), np.nan, np.float32)
    names = record.map_image_paths(record.landmarks) if record.landmarks else []
    damaged = []
    for row, index in enumerate(indices if names else ()):
        path = Path(record.root, f"{names[index].rpartition('.')[0]}.npy")
        try:
            if path.is_file():
                points[row] = np.load(path, allow_pickle=False).reshape(DLIB_POINTS, 2)
        except (OSError, ValueError, EOFError, AttributeError, MemoryError):
            damaged.append(path.name)
    points[~points.any(axis=(1, 2))] = np.nan  # all zeros means no face
    problems += [f"its landmarks {name} are not 81 x 2 numbers" for name in damaged[:1]]
    return points


def _set_rows_from_points(rows: np.ndarray, points: np.ndarray) -> None:
    is_valid = np.isfinite(points).all(axis=(1, 2))
    rows["frame_landmarks"][is_valid] = to_points_5(points[is_valid])
    rows["box"][is_valid] = np.hstack([points[is_valid].min(axis=1), points[is_valid].max(axis=1)])
    rows["score"][is_valid] = 1
