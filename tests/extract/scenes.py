"""Scenes of several people, composed from the real clips."""

from functools import cache

import cv2
import numpy as np

from ffkit.extract import make_settings
from ffkit.extract.video_faces import find_faces
from ffkit.faces.detection.devices import build_engine, load_graph
from ffkit.faces.detection.models import find_model
from ffkit.media import Video
from ffkit.store import StoredVideo
from ffkit.video import sample_frames
from tests.support import CLIPS

FRAME_COUNT = 12
LEFT_X, RIGHT_X = 120, 360


@cache
def load_speaker(name, frame_count=FRAME_COUNT):
    """Load square frames of a GRID corpus speaker, for `tests.videos.render_scene`. The face spans about half."""
    return [
        frame[:, 36:324].copy() for frame in sample_frames(CLIPS / f"grid_{name}.mpg", frame_count).frames
    ]


def alter_face(image, region=np.s_[120:230, 90:170]):
    """Blur the face and shift its colours."""
    image = image.copy()
    image[region] = cv2.GaussianBlur(image[region], (0, 0), 2) * np.float32([0.85, 1, 1]) + (0, 0, 12)
    return image


@cache
def load_engine():
    return build_engine(load_graph(find_model()))


def find_faces_in(path, face="people", record=None, engine=None, **settings):
    with Video(path) as video:
        record = StoredVideo(id=path.name, root=str(path.parent), dataset="", **record or {})
        return find_faces(
            record, video, make_settings(face=face, **{"size": 32} | settings), engine or load_engine()
        )


def get_sides(rows):
    return "".join("L" if left < 220 else "R" for left in rows["box"][:, 0])
