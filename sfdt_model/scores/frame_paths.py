"""Recognise score files that list the image file of each frame, and derive each frame's video."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping

from ffkit.core.errors import InputError

logger = logging.getLogger(__name__)

VIDEO_EXTENSION, IMAGE_EXTENSION = (
    r"\.(mp4|avi|mov|mkv|webm|mpe?g|m4v)",
    r"\.(jpe?g|jpe|jfif|png|webp|bmp|tiff?|avif)",
)
MIN_VIDEOS_PER_CLASS = 4
"""Fewer groups of numbered images may be sources of stills, such as `ffhq` and `celeba`."""
_FRAME_SUFFIX = re.compile(
    rf"([/\\_. -]*frame[_. -]?\d+([_. -]?(face)?[_-]?\d+)?|[/\\_. -]+(f|img|image)?\d+){IMAGE_EXTENSION}$",
    re.I,
)
_CLASS_DIRECTORY = re.compile(
    r"(^|[/\\])(\d_)?(real|fake|ai|nature|test|val|train|img|image|face|frame)s?$", re.I
)
_IMAGE_SUFFIX = re.compile(f"{IMAGE_EXTENSION}$", re.I)
_EXPLICIT_FRAME = re.compile(rf"(?<![a-z])frames?(?![a-z])|{VIDEO_EXTENSION}", re.I)


def is_image_path(path: str) -> bool:
    return _IMAGE_SUFFIX.search(path) is not None


def get_parent_path(path: str) -> str:
    return path[: max(path.rfind("/"), path.rfind("\\"), 0)]


def map_frames_to_videos(file: object, labels: Mapping[str, int | None]) -> dict[str, str]:
    """Group numbered images by directory, as in `clip/007.png`, or by prefix, as in `clip_007.png`.

    Args:
        file: The score file, for messages.
        labels: The label of each image path.

    Returns:
        The video of each frame. Empty if the images are independent stills.
    """
    frames = [path for path in labels if _FRAME_SUFFIX.search(path)]

    def group_frames(get_video: Callable[[str], str]) -> tuple[dict[str, str], int]:
        """Return each frame's video, and the video count of the smaller class, or 0 if this is no valid grouping."""
        videos = {path: get_video(path) for path in frames}
        names, labelled = set(videos.values()), {(video, labels[path]) for path, video in videos.items()}
        if not len(names) == len(labelled) < len(frames) or any(
            not name or _CLASS_DIRECTORY.search(name) for name in names
        ):
            return videos, 0
        return videos, min(Counter(label for _, label in labelled).values())

    videos, video_count = group_frames(get_parent_path)
    if video_count < MIN_VIDEOS_PER_CLASS:
        videos, video_count = group_frames(lambda path: _FRAME_SUFFIX.sub("", path))
    if video_count >= MIN_VIDEOS_PER_CLASS or (video_count and all(map(_EXPLICIT_FRAME.search, frames))):
        logger.info(
            f"{file} lists frame images, which are grouped into videos such as "
            f"{videos[frames[0]]}. To group them differently, add a video column beside the path column."
        )
        return videos
    if video_count > 1:
        raise InputError(
            f"In {file}, {frames[0]} may be a still or a frame of {videos[frames[0]]}. Add a video column "
            "beside the path column, with the video's name or, for a still, the same path."
        )
    return {}
