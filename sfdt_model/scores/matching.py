"""Match the video names of a score file to the videos of a store or of another score file.

Other programs write paths from another root, drop the extension, or give only the method and the file name.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from unicodedata import normalize

from ffkit.core.errors import InputError
from ffkit.core.records import CLASS_NAMES, FAKE
from ffkit.store import StoredVideo

from .frame_paths import IMAGE_EXTENSION, VIDEO_EXTENSION
from .summary import VideoScores

_EXTENSION = re.compile(f"({VIDEO_EXTENSION}|{IMAGE_EXTENSION})$")


class VideoIndex:
    def __init__(self, videos: Sequence[VideoScores]):
        self._videos, self._paths = videos, [_split_path(video.video) for video in videos]
        self._methods = {video.method.casefold() for video in videos} - {"", "fake"}
        self._by_path: dict[tuple[str, ...], list[int]] = defaultdict(list)
        # Thousands of paths may share a file name, so they are indexed by (file name, path component).
        self._by_component: dict[tuple[str, str], list[int]] = defaultdict(list)
        self._by_rarest_component: dict[tuple[str, str], list[int]] = defaultdict(list)
        for index, path in enumerate(self._paths):
            self._by_path[path].append(index)
            for component in set(path):
                self._by_component[path[-1], component].append(index)
        for index, path in enumerate(self._paths):
            self._by_rarest_component[self._get_rarest_key(path)].append(index)

    def _get_rarest_key(self, path: tuple[str, ...]) -> tuple[str, str]:
        return min(
            ((path[-1], component) for component in path),
            key=lambda key: len(self._by_component.get(key, ())),
        )

    def _find_related_paths(self, path: tuple[str, ...]) -> list[int]:
        """A longer path contains the rarest component of `path`, and `path` contains that of a shorter one."""
        candidates = set(self._by_component.get(self._get_rarest_key(path), ()))
        candidates.update(*(self._by_rarest_component.get((path[-1], component), ()) for component in path))
        return [index for index in sorted(candidates) if _is_subpath(path, self._paths[index])]

    def find_matches(self, video: VideoScores) -> list[int]:
        """Return the indices of the candidates for `video`. A label that contradicts all of them is an error."""
        path = _split_path(video.video)
        matches = self._by_path.get(path) or self._find_related_paths(path)
        matches = [index for index in matches if not _has_other_digest(video, self._videos[index])]
        for field in ("digest", "dataset", "method", "label"):
            value = str(getattr(video, field)).casefold()
            equal = [
                index for index in matches if str(getattr(self._videos[index], field)).casefold() == value
            ]
            # A known method that differs means another video. An unknown one, such as DF, may be any method.
            if not equal and field == "method" and video.label == FAKE and value in self._methods:
                return []
            matches = equal or matches
        other_label = self._videos[matches[0]].label if matches else None
        if None not in (video.label, other_label) and video.label != other_label:
            raise InputError(
                f"Conflicting labels for {video.video}: {CLASS_NAMES[video.label]} and "
                f"{CLASS_NAMES[other_label]}. Write the labels as real and fake."
            )
        return matches


def is_test_video(video: StoredVideo) -> bool:
    return video.splits.get("official") == "test"


def find_missing_videos(
    videos: Sequence[VideoScores],
    stored_videos: Sequence[StoredVideo],
    is_expected: Callable[[StoredVideo], bool] = is_test_video,
) -> list[StoredVideo]:
    """Return the expected videos among `stored_videos` that match none of `videos`."""
    video_index = VideoIndex([VideoScores.from_stored_video(video) for video in stored_videos])
    matched = {index for video in videos for index in video_index.find_matches(video)}
    return [video for index, video in enumerate(stored_videos) if index not in matched and is_expected(video)]


def strip_common_root(videos: Sequence[VideoScores]) -> list[VideoScores]:
    """Remove the leading directories that all paths share."""
    paths = [_split_path(video.video) for video in videos]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return [replace(video, video="/".join(path[depth:])) for video, path in zip(videos, paths, strict=True)]


def _split_path(name: str) -> tuple[str, ...]:
    path = _EXTENSION.sub("", normalize("NFC", name).casefold())
    return tuple(part for part in re.split(r"[/\\]", path) if part not in ("", ".")) or (name,)


def _is_subpath(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """Return whether the shorter path is a subsequence of the longer one."""
    shorter, longer = sorted((first, second), key=len)
    remaining = iter(longer)
    return all(part in remaining for part in shorter)


def _has_other_digest(first: VideoScores, second: VideoScores) -> bool:
    return len({video.digest.partition("#")[0] for video in (first, second)} - {""}) > 1
