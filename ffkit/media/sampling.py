"""Sampling by time: the frames that are displayed at regular instants, whatever the frame rate."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from .base import Media, Metadata
from .frame import Frame

_TOLERANCE = 1e-6


@dataclass
class Sample:
    """One frame, or one clip, that represents the seconds from `start` to `end`."""

    frames: list[Frame]
    start: float
    end: float


class FrameSequence(Media):
    """Frames in memory, renumbered from 0."""

    def __init__(self, frames: Sequence[Frame]):
        self.frames = [copy.copy(frame) for frame in frames]
        for index, frame in enumerate(self.frames):
            frame.index = index
        self.metadata = Metadata(len(frames), (frames[0].width, frames[0].height))

    def close(self) -> None:
        pass

    def get_frames_at(self, indices: Iterable[int]) -> Iterator[Frame]:
        return (self.frames[index] for index in sorted(set(indices)) if 0 <= index < len(self.frames))


def sample_by_time(media: Media, rate: float, clip_length: int = 1) -> Iterator[Sample]:
    """Yield at most `rate` samples per second. Each lasts until the next, and clips do not overlap."""
    previous: Sample | None = None
    clip: list[Frame] = []
    clip_start = end = 0.0
    for frame, start, end in _iterate_display_intervals(media):
        if not clip:
            if math.ceil(start * rate - _TOLERANCE) >= end * rate - _TOLERANCE and previous:
                continue
            clip_start = start
        clip.append(frame)
        if len(clip) == clip_length:
            if previous:
                yield Sample(previous.frames, previous.start, clip_start)
            previous, clip = Sample(clip, clip_start, end), []
    if previous:
        yield Sample(previous.frames, previous.start, end)


def _iterate_display_intervals(media: Media) -> Iterator[tuple[Frame, float, float]]:
    """Yield each frame with its start and end. A frame without a timestamp is timed by the frame rate."""
    duration = frame_seconds = float(1 / media.metadata.frame_rate)
    previous, start = None, 0.0
    for frame in media.get_frames_at(range(media.metadata.frame_count)):
        seconds = frame.index * frame_seconds if math.isnan(frame.seconds) else frame.seconds
        if previous is not None:
            yield previous, start, seconds
            duration = seconds - start
        previous, start = frame, seconds
    if previous is not None:
        yield previous, start, start + duration
