"""A store's videos and faces as pandas tables. Only `Store.to_pandas` imports this."""

from collections.abc import Sequence

import numpy as np
import pandas

from ffkit.core.records import SCHEMES

from .format import FACE_DTYPE, StoredVideo
from .shards import Shards

_VIDEO_COLUMNS = (
    *("label", "dataset", "method", "compression", "target", "source", "group", "status", "reason"),
    *("face_count", "people", "frame_count", "width", "height", "codec", "digest"),
)
_LANDMARK_NAMES = ("left_eye", "right_eye", "nose", "left_mouth", "right_mouth")


def build_video_table(videos: Sequence[StoredVideo]) -> pandas.DataFrame:
    columns: dict[str, list[object]] = {"video": [video.id for video in videos]}
    columns |= {name: [getattr(video, name) for video in videos] for name in _VIDEO_COLUMNS}
    columns |= {f"{scheme}_split": [video.splits.get(scheme) for video in videos] for scheme in SCHEMES}
    return pandas.DataFrame(columns).astype({"label": "Int8"})


def build_face_table(videos: Sequence[StoredVideo], shards: Shards) -> pandas.DataFrame:
    """Rows are in `FaceDataset` order. The box is in frame coordinates, and the landmarks in crop coordinates."""
    rows = np.concatenate([np.zeros(0, FACE_DTYPE), *(shards.read_rows(v) for v in videos if v.face_count)])
    video_columns = build_video_table(videos)[["video", "label", "method"]]
    repeated = video_columns.loc[video_columns.index.repeat([video.face_count for video in videos])]
    landmark_columns = (f"{point}_{axis}" for point in _LANDMARK_NAMES for axis in "xy")
    return repeated.reset_index(drop=True).assign(
        frame=rows["frame"],
        track=rows["track"],
        confidence=rows["score"],
        **dict(zip(("left", "top", "right", "bottom"), rows["box"].T, strict=True)),
        **dict(zip(landmark_columns, rows["landmarks"].reshape(-1, 10).T, strict=True)),
    )
