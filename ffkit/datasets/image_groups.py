"""Classify images by name: as stills, or as the frames of a video."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from PIL import Image

from ffkit.core.image_names import is_image, sort_by_frame_number
from ffkit.core.records import DEEPFAKEBENCH, NO_CROP

from .inventory import MediaItem, VideoFile
from .labels import CLASS_DIRECTORIES, SPLIT_NAMES, parse_directory_words
from .manifest import load_builtin_manifests
from .tree import get_basename, is_video

MAX_FRAME_COUNT = 5000
"""A video's faces are held in memory together, so a longer image sequence stays stills, in one group."""

_MASK_DIRECTORIES = {"mask", "masks"}
_GENERIC_WORDS = {
    "image",
    "img",
    "photo",
    "picture",
    "pic",
    "still",
    "frame",
    "face",
    "crop",
    "roi",
    "sample",
}
_FRAME_NAME = re.compile(
    r"(?P<clip>.*?)(?P<separator>[-_. ]*(?:frame|frm)[-_ ]?|[-_. ]+(?:f|img)?|)\d+(?:[-_](?:track|face)\d+)?",
    re.IGNORECASE,
)
FRAME_MARKER = re.compile(r"(?:frame|frm)[-_ ]?\d+", re.IGNORECASE)
_DETECTION_SUFFIX = re.compile(r"(?:[-_. ](?:face|track|person|crop|[xywh])[-_]?\d+)+$", re.IGNORECASE)
_TRAILING_NUMBER = re.compile(r"(.*?[^-_. (\d].*?)[-_. (]*(?<!\d)\d+\D*")
_MIN_CLIP_COUNT = 3
_PROBED_IMAGE_COUNT = 16


def has_videos(paths: Iterable[str]) -> bool:
    """Whether any path is a video, in which case images are thumbnails or frames. GIFs also occur among stills."""
    return any(is_video(path) and not path.lower().endswith(".gif") for path in paths)


def collect_media(paths: Sequence[str], mode: str = "auto") -> list[MediaItem]:
    """List videos and images. In the `auto` mode, images are read only if there are no videos."""
    videos = [MediaItem(path) for path in paths if is_video(path)]
    return videos if mode == "auto" and has_videos(paths) else videos + group_images(paths, mode=mode)


def group_images(
    paths: Iterable[str], is_still: Callable[[str], bool] = lambda _: False, mode: str = "auto"
) -> list[MediaItem]:
    """Group the images among `paths` into stills and videos. `is_still` exempts names that resemble a frame's.

    In the `frames` mode, an image that names no video belongs to its directory. The `stills` mode forms no videos.
    """
    names_by_directory: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        directory, _, name = path.rpartition("/")
        names_by_directory[directory].append(name)
    items, images_by_video = [], defaultdict[str, list[str]](list)
    for directory, all_names in names_by_directory.items():
        if _MASK_DIRECTORIES.isdisjoint(directory.lower().split("/")):
            names = list(filter(is_image, all_names))
            video_ids = (
                [""] * len(names) if mode == "stills" else _infer_video_ids(directory, names, is_still)
            )
            for name, video in zip(names, video_ids, strict=True):
                images_by_video[video or (directory if mode == "frames" else "")].append(
                    f"{directory}/{name}" if directory else name
                )
    for video, images in images_by_video.items():
        if not video or len(images) > MAX_FRAME_COUNT:
            items += [MediaItem(image, clip=video) for image in images]
        else:
            # DeepfakeBench stores `masks/<name>` and `landmarks/<name>` next to `frames/<name>`.
            siblings = (re.sub(r"(^|/)frames(?=/[^/]+$)", rf"\1{d}", video) for d in ("masks", "landmarks"))
            mask, landmarks = (p if p != video and p in names_by_directory else None for p in siblings)
            items.append(MediaItem(video, sort_by_frame_number(images), mask, landmarks))
    return _assign_clips(items, is_still)


def _assign_clips(items: list[MediaItem], is_still: Callable[[str], bool]) -> list[MediaItem]:
    """Set `clip` where names identify a video but no frame order, so that its images share a split."""
    clips, numbered = {}, defaultdict[str, dict[str, str]](dict)
    for item in items:
        directory, _, name = item.id.rpartition("/")
        if item.clip or is_still(name):
            continue
        stem = _DETECTION_SUFFIX.sub("", name if item.images else name.rpartition(".")[0])
        if marker := FRAME_MARKER.search(stem):
            # The video is named before the frame number, by the directory, or after the frame number.
            names = (stem[: marker.start()], "", stem[marker.end() :])
            paths = (posixpath.join(directory, name.strip("-_. ")).rstrip("/") for name in names)
            clips[item.id] = next((path for path in paths if not is_collection(path)), "")
        elif not item.images and (match := _TRAILING_NUMBER.fullmatch(stem)) and not is_collection(match[1]):
            numbered[directory][item.id] = posixpath.join(directory, match[1])
    for prefixes in numbered.values():
        # Without a frame marker, one or two prefixes name cameras or generators, and rare repeats are chance.
        sizes = [size for size in Counter(prefixes.values()).values() if size > 1]
        if len(sizes) >= _MIN_CLIP_COUNT and 2 * sum(sizes) > len(prefixes):
            clips |= prefixes
    return [item._replace(clip=clip) if (clip := clips.get(item.id)) else item for item in items]


def _infer_video_ids(directory: str, names: Sequence[str], is_still: Callable[[str], bool]) -> Iterator[str]:
    """Return the video id of each image in one directory, or an empty string for a still."""
    stems = [name.rpartition(".")[0] for name in names]
    parent, _, basename = directory.rpartition("/")
    video = parent if basename.lower().removesuffix("s") in _GENERIC_WORDS else directory  # `<video>/frames/`
    # A last number that is mostly 0 is a face index: `<clip>_<frame>_0`, or `<video>/<frame>_0`.
    frame_pattern = r"[-_]\d+" if is_collection(video) else r"\d"
    if 2 * sum(bool(re.search(f"{frame_pattern}_0$", stem)) for stem in stems) >= len(stems):
        stems = [re.sub(rf"({frame_pattern})_\d$", r"\1", stem) for stem in stems]
    matches = list(map(_FRAME_NAME.fullmatch, stems))
    counts = Counter(match["clip"] for match in matches if match)
    if len(counts) == 1 and not is_collection(video):
        return (video if match else "" for match in matches)
    # A single prefix without digits, as in `ffhq_00001`, names a collection and not a clip.
    clips = {clip for clip in counts if clip.strip(".") and not is_collection(clip)}
    clips = {clip for clip in clips if len(counts) > 1 or re.search(r"\d", clip)}
    videos = [
        match["clip"]
        if match and match["clip"] in clips and match["separator"] and not is_still(name)
        else ""
        for name, match in zip(names, matches, strict=True)
    ]
    has_repeats = len(set(filter(None, videos))) < sum(map(bool, videos))
    return (posixpath.join(directory, clip) if clip and has_repeats else "" for clip in videos)


def is_collection(path: str) -> bool:
    """Whether the last component names a class, a split, a method or images in general, and so no video."""
    name = get_basename(path).lower()
    if not name or not _get_collection_names().isdisjoint((name, name.removesuffix("s"))):
        return True
    return bool(parse_directory_words(name))


@cache
def _get_collection_names() -> set[str]:
    specs = (spec for manifest in load_builtin_manifests() for spec in manifest.videos)
    methods = {"deepfake", "youtube", "dsc", *(method.lower() for spec in specs for method in spec.methods)}
    generators = {"stylegan", "stylegan2", "stylegan3", "progan", "stargan", "midjourney", "ffhq", "celeba"}
    return {*CLASS_DIRECTORIES, *SPLIT_NAMES, *_GENERIC_WORDS, *methods, *generators}


def is_deepfakebench(files: Sequence[VideoFile]) -> bool:
    """Whether all are square `frames/<name>/NNN.png`. Other tools store whole frames under the same names."""
    if not all(file.images and re.search(r"(^|/)frames/[^/]+/\d+\.png$", file.images[0]) for file in files):
        return False
    paths = (Path(file.root, file.images[0]) for file in files[:: max(1, len(files) // _PROBED_IMAGE_COUNT)])
    for path in filter(Path.is_file, paths):
        # Extraction reports unreadable images.
        with (
            suppress(OSError, ValueError, Image.DecompressionBombError),
            Image.open(path, "r", ["PNG"]) as png,
        ):
            if png.width != png.height:
                return False
    return True


def describe_images(files: Sequence[VideoFile], precropped: str) -> str:
    """Report how images were classified, for the user to check. Empty if there are no images."""
    sentences = []
    if videos := [file for file in files if file.images]:
        sentences.append(
            f"{sum(len(file.images) for file in videos):,} images are read as the frames of {len(videos):,} "
            f"videos, such as {videos[0].images[0]} of {videos[0].id}."
        )
    if stills := [file for file in files if not file.images and is_image(file.id)]:
        sentences.append(f"{len(stills):,} images are read as stills, such as {stills[0].id}.")
    if clips := [file.entry.clip for file in stills if file.entry.clip]:
        sentences.append(f"{len(clips):,} are named like frames, and are split by video, such as {clips[0]}.")
    crop_notes = {"": "", NO_CROP: " They are face crops.", DEEPFAKEBENCH: " They are DeepfakeBench's crops."}
    return " ".join(sentences) + crop_notes[precropped]
