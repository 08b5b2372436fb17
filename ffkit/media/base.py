"""The interface between frame sources and the code that detects, crops or perturbs faces."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import wraps
from typing import Self

import numpy as np

from .frame import Frame


@dataclass
class Metadata:
    """Properties of a `Media`. They are final once a `get_frames_at` iterator is exhausted."""

    frame_count: int
    """The number of frames that a sequential decode yields, which can differ from the header's."""
    size: tuple[int, int] = (0, 0)
    """The first frame's upright width and height."""
    codec: str = ""
    frame_rate: Fraction = Fraction(25)
    bits_per_second: int = 0
    """The mean bit rate of the video stream, or 0 if unknown."""
    interlaced: bool = False
    """Whether any decoded frame was coded as two fields. Frames are not deinterlaced."""
    damage: str = ""
    """A description of the detected corruption, or an empty string."""


class Media(ABC):
    """A source of frames, and a context manager that closes it."""

    metadata: Metadata

    @abstractmethod
    def get_frames_at(self, indices: Iterable[int]) -> Iterator[Frame]:
        """Yield each frame once, in ascending order, ignoring out-of-range indices. Can raise `RereadRequired`."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class RereadRequired(Exception):
    """Decoding revealed corruption or a wrong frame count. The metadata is updated; earlier frames are invalid."""


def retry_on_reread[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate a function that reads from open media, so that it restarts after each `RereadRequired`."""

    @wraps(function)
    def call_with_retries(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        while True:
            with suppress(RereadRequired):
                return function(*arguments, **options)

    return call_with_retries


def get_equispaced_indices(frame_count: int, count: int, run_length: int = 1) -> list[int]:
    """Return the distinct frame indices of `count` clips of `run_length` frames, spaced from first to last frame."""
    starts = np.linspace(0, max(0, frame_count - run_length), min(count, frame_count), dtype=int)
    return np.unique(starts[:, None] + np.arange(min(run_length, frame_count))).tolist()
