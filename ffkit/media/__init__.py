"""Decoding of videos and images: a `Media` has a frame count and returns upright RGB frames by index."""

from .base import Media, RereadRequired, get_equispaced_indices, retry_on_reread
from .frame import Frame
from .images import Images, open_media
from .sampling import FrameSequence
from .video import Video

__all__ = [
    "Frame",
    "FrameSequence",
    "Images",
    "Media",
    "RereadRequired",
    "Video",
    "get_equispaced_indices",
    "open_media",
    "retry_on_reread",
]
