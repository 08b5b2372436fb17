"""One video's frames as arrays, for use outside a store."""

from dataclasses import dataclass

import numpy as np

from ffkit.core.errors import InputError
from ffkit.media import Media, get_equispaced_indices, open_media, retry_on_reread
from ffkit.system.files import StrPath, expand_user_path


@dataclass(frozen=True, repr=False)
class SampledFrames:
    indices: list[int]
    frames: np.ndarray | list[np.ndarray]
    """Upright RGB uint8, NxHxWx3; a list if the size changes within the video."""
    frame_count: int
    damage: str
    """A description of the detected corruption, or an empty string."""
    seconds: list[float]
    """Each frame's time, counted from the video's first frame."""

    def __repr__(self) -> str:
        return f"SampledFrames({len(self.frames)} of {self.frame_count} frames, {self.frames[0].shape})"


def sample_frames(path: StrPath, count: int = 32, *, run_length: int = 1) -> SampledFrames:
    """Decode equispaced frames of a video. A video with fewer than `count` frames yields each frame once.

    Args:
        path: A video file or a still.
        count: The number of frames or clips, spaced from the first frame to the last.
        run_length: The number of consecutive frames per clip.

    Returns:
        The frames, with their indices and times.
    """
    if count < 1 or run_length < 1:
        raise InputError(f"`count` and `run_length` must be at least 1, not {count} and {run_length}.")
    with open_media([expand_user_path(path)]) as video:
        return _decode_frames(video, count, run_length)


@retry_on_reread
def _decode_frames(media: Media, count: int, run_length: int) -> SampledFrames:
    metadata = media.metadata
    indices = get_equispaced_indices(metadata.frame_count, count, run_length)
    frames, seconds = [], []
    for frame in media.get_frames_at(indices):
        frames.append(frame.get_rgb())
        seconds.append(frame.seconds)
    pixels = np.stack(frames) if len({frame.shape for frame in frames}) == 1 else frames
    return SampledFrames(indices, pixels, metadata.frame_count, metadata.damage, seconds)
