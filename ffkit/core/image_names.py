"""Parsing image file names: the suffix, the frame number and the track number."""

import re
from collections.abc import Iterable, Sequence

IMAGE_SUFFIXES = frozenset({"avif", "bmp", "jfif", "jpe", "jpeg", "jpg", "png", "tif", "tiff", "webp"})
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF")
"""The Pillow decoders that may open them."""
MAX_FRAME_NUMBER = 2**31 - 1

_TRACK_PATTERN = re.compile(r"[_-](?:track|face)(\d{1,4})(?=\.\w+$|/[^/]+$)")
_FRAME_PATTERN = re.compile(r"(\d+)\D*$")


def is_image(name: str) -> bool:
    stem, _, suffix = name.rpartition(".")
    return bool(stem) and suffix.lower() in IMAGE_SUFFIXES


def sort_by_frame_number(paths: Iterable[str]) -> tuple[str, ...]:
    """Sort `paths` with digits compared as numbers, so that `9.png` precedes `10.png`."""

    def get_sort_key(path: str) -> tuple[list[object], str]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path))], path

    return tuple(sorted(paths, key=get_sort_key))


def parse_tracks_and_frames(paths: Sequence[str]) -> list[tuple[int, int]]:
    """Return the (track, frame) of each of a video's images: `012_track1.png` gives (1, 12).

    If the names do not give every image a unique pair, the images are consecutive frames of track 0.
    """
    pairs = []
    for path in paths:
        track_match = _TRACK_PATTERN.search(path)
        frame_match = _FRAME_PATTERN.search(_TRACK_PATTERN.sub("", path).rpartition("/")[2])
        if frame_match and int(frame_match[1]) <= MAX_FRAME_NUMBER:
            pairs.append((int(track_match[1]) if track_match else 0, int(frame_match[1])))
    return pairs if len(set(pairs)) == len(paths) else [(0, frame) for frame in range(len(paths))]
