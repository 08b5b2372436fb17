"""The `images` format: PNG files by split and class, and a CSV table."""

from collections.abc import Sequence
from functools import partial

from ffkit.core.records import FAKE, REAL, VideoRecord
from ffkit.store import Store, StoredVideo
from ffkit.system.files import write_csv

from .faces import NO_SPLIT, StoredFace, deduplicate_names, get_relative_stem, list_faces
from .output_files import ExportFiles, OutputFile, create_index_file, create_record

# torchvision's ImageFolder numbers classes alphabetically, which would give fakes the label 0.
_CLASS_DIRECTORIES = {REAL: "0_real", FAKE: "1_fake", None: "unlabelled"}
_CSV_HEADER = ("path", "label", "split", "video", "method", "frame", "track", "mask")


def list_files(store: Store, videos: Sequence[StoredVideo]) -> ExportFiles:
    stems = deduplicate_names([str(get_relative_stem(video)) for video in videos], videos)
    directories = {
        video.id: f"{video.split or NO_SPLIT}/{_CLASS_DIRECTORIES[video.label]}/{stem}"
        for video, stem in zip(videos, stems, strict=True)
    }

    def get_paths(face: StoredFace) -> tuple[str, str]:
        path = f"{directories[face.video.id]}/{face.frame:03d}{face.track_suffix}.png"
        return f"images/{path}", f"masks/{path}" if face.has_stored_mask else ""

    def create_csv_row(face: StoredFace) -> tuple[object, ...]:
        video, (image_path, mask_path) = face.video, get_paths(face)
        return image_path, video.label, video.split, video.id, video.method, face.frame, face.track, mask_path

    def create_video_record(video: StoredVideo) -> VideoRecord:
        images, masks = zip(*map(get_paths, list_faces(store, video)), strict=True)
        return create_record(store, video, images, "images", masks=any(masks))

    pngs = (png for v in videos for face in list_faces(store, v) for png in face.list_pngs(*get_paths(face)))
    rows = (create_csv_row(face) for video in videos for face in list_faces(store, video))
    table = OutputFile("faces.csv", partial(write_csv, header=_CSV_HEADER, rows=rows))
    return ExportFiles(pngs, [create_index_file(map(create_video_record, videos)), table])
