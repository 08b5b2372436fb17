"""Selecting videos by split, label and method, for scans, stores, training, evaluation and pipelines."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from .errors import InputError, check_choice
from .records import FAKE, REAL, SCHEMES, SPLITS, VideoRecord

ALL_REALS = "real"
"""As a method, this selects every real video, whatever its `method`."""
_LABELS = {"real": REAL, "fake": FAKE, REAL: REAL, FAKE: FAKE}


@dataclass(frozen=True)
class Selection:
    """A filter. A field that is empty or None matches every video. Methods are case-insensitive."""

    splits: tuple[str, ...] = ()
    scheme: str = "official"
    label: int | None = None
    methods: tuple[str, ...] = ()

    @classmethod
    def from_arguments(
        cls,
        split: str | Collection[str] | None = None,
        scheme: str = "official",
        label: int | str | None = None,
        method: str | Collection[str] | None = None,
    ) -> Self:
        """Validate and normalise the arguments of the public API."""
        check_choice("scheme", scheme, SCHEMES)
        for name in _to_tuple(split):
            check_choice("split", name, SPLITS)
        if label is not None:
            check_choice("label", label, _LABELS)
        methods = tuple(name.casefold() for name in _to_tuple(method))
        return cls(_to_tuple(split), scheme, None if label is None else _LABELS[label], methods)

    def includes_video(self, video: VideoRecord) -> bool:
        return (
            (not self.splits or video.splits.get(self.scheme) in self.splits)
            and (self.label is None or video.label == self.label)
            and (
                not self.methods
                or video.method.casefold() in self.methods
                or (video.label == REAL and ALL_REALS in self.methods)
            )
        )

    def filter_videos[Record: VideoRecord](self, videos: Sequence[Record]) -> list[Record]:
        self.check_videos(videos)
        return list(filter(self.includes_video, videos))

    def check_videos(self, videos: Sequence[VideoRecord]) -> None:
        """Raise `InputError` for a method that no video has, and for a split that is unknown or empty."""
        if self.methods:
            methods = sorted({ALL_REALS, *(video.method for video in videos)} - {""})
            for name in sorted(set(self.methods) - {name.casefold() for name in methods}):
                check_choice("method", name, methods)
        if not self.splits:
            return
        check_scheme_is_known(videos, self.scheme)
        counts = Counter(video.splits[self.scheme] or "no split" for video in videos)
        if counts.keys().isdisjoint(self.splits):
            summary = ", ".join(f"{count:,} in {name}" for name, count in counts.items()) or "no videos"
            raise InputError(
                f"No video is in {' or '.join(self.splits)} under the {self.scheme} scheme ({summary}). "
                f"Add videos, or choose another `scheme`: {', '.join(SCHEMES)}."
            )


def add_real_method(methods: Collection[str]) -> tuple[str, ...]:
    """Return `methods` extended to select all real videos. An empty result selects every method."""
    return (ALL_REALS, *methods) if methods else ()


def check_scheme_is_known(videos: Iterable[VideoRecord], scheme: str) -> None:
    if unknown := next((video for video in videos if scheme not in video.splits), None):
        raise InputError(
            f"The {scheme} split of {unknown.dataset} is unknown, because its split lists are missing. Choose "
            "another `scheme`, or pass the lists with `ffkit extract --out STORE --splits DIR`, "
            "which decodes no video."
        )


def _to_tuple(names: str | Collection[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())
