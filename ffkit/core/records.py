"""A dataset's metadata for a video, shared by all packages of ffkit."""

import posixpath
from collections.abc import Sequence
from pathlib import Path

from msgspec import UNSET, Struct, UnsetType, field

from .image_names import is_image

REAL, FAKE = 0, 1
CLASS_NAMES = {REAL: "real", FAKE: "fake", None: "unlabelled"}
SCHEMES = ("official", "grouped", "paper")
SPLITS = ("train", "val", "test")
GROUP_PREFIX = "group/"
NO_CROP = "none"
DEEPFAKEBENCH = "deepfakebench"
IMAGE_MODES = ("auto", "stills", "frames")
IOU_THRESHOLDS = {"lavdf": (0.5, 0.75, 0.95), "avdeepfake1m": (0.5, 0.75, 0.9, 0.95)}
"""By dataset, the thresholds at which its paper reports the AP of temporal localisation."""

Segments = tuple[tuple[float, float], ...]


class VideoRecord(Struct, frozen=True, kw_only=True):
    """One video of a dataset, as described by file names and lists, without decoding."""

    id: str
    """The POSIX path relative to `root`, with its suffix. For a video stored as images, their directory or clip."""
    root: str
    dataset: str
    label: int | None = None
    method: str = ""
    """The forgery method; `real` for a real video."""
    compression: str = ""
    target: str = ""
    """The ID of the real footage shown, equal in every dataset that uses it: `ffpp/000`."""
    source: str = ""
    """The ID of the footage that supplied a fake's face or motion, in the format of `target`."""
    group_known: bool = True
    """False if it is unknown which other videos show this footage: `target` then identifies only this video."""
    group: str = ""
    """The unit that the `grouped` scheme keeps in one split, if it is larger than one target."""
    original: str | None = None
    """For a fake, the real video that it was made from, if known: a path relative to `root`, or absolute."""
    main_face: bool = False
    """Whether the dataset alters only a video's main face, so that one person is kept."""
    subset: str = ""
    """The subset of the dataset that was scanned."""
    listed_in: tuple[str, ...] = ()
    """The tables that label it, by their paths relative to `root`."""
    drawn_among: tuple[str, ...] = ()
    """The splits from which ffkit sampled the official split. Empty if the dataset's lists assign it."""
    splits: dict[str, str | None] = {}
    """The split under each scheme. None: the scheme excludes the video. No key: its lists were missing."""
    mask: str | None = None
    """The manipulation mask's path relative to `root`. With `images`, a directory of masks with the same names."""
    images: tuple[str, ...] = ()
    """The frames of a video that is stored as image files, in order, by their paths relative to `root`."""
    landmarks: str | None = None
    """With `images`, a directory of DeepfakeBench's landmark files with the same names."""
    precropped: str = ""
    """If the images are already face crops: the crop preset, or `none` if it is not one of ffkit's."""
    distortions: tuple[tuple[str, int], ...] = ()
    """Perturbations (kind, level) to apply in order on extraction, so that a real matches its fakes."""
    listed_segments: Segments | UnsetType = field(default=UNSET, name="segments")
    """Backs `segments`. Unset instead of empty, so that it is not encoded."""

    @property
    def segments(self) -> Segments:
        """A fake's altered intervals, as (start, end) in seconds. Empty if the label applies to every frame."""
        return self.listed_segments or ()

    @property
    def path(self) -> Path:
        return Path(self.root, self.id)

    @property
    def original_path(self) -> Path | None:
        return Path(self.root, self.original) if self.original else None

    @property
    def file_names(self) -> tuple[str, ...]:
        """The files that hold its pixels, relative to `root`."""
        return self.images or (self.id,)

    @property
    def is_images(self) -> bool:
        return bool(self.images) or is_image(self.id)

    @property
    def files(self) -> list[Path]:
        return [Path(self.root, name) for name in self.file_names]

    @property
    def mask_names(self) -> list[str]:
        """One path per file, which may not exist. Empty without a mask."""
        if not self.mask:
            return []
        return self.map_image_paths(self.mask) if self.images else [self.mask]

    def get_max_face_count(self, sample_count: int) -> int:
        """Return the maximum face count of one person, given `sample_count` frames per video. All crops are kept."""
        if not self.is_images:
            return sample_count
        return len(self.file_names) if self.precropped else min(sample_count, len(self.file_names))

    def map_image_paths(self, directory: str) -> list[str]:
        """Return the paths that the images would have in `directory`."""
        start = len(posixpath.commonpath({posixpath.dirname(name) for name in self.images}))
        return [f"{directory}/{name[start:].lstrip('/')}" for name in self.images]

    @property
    def is_val_used_as_test(self) -> bool:
        """Whether this is an FFIW validation video that substitutes for the missing test release."""
        return self.dataset == "ffiw" and self.splits.get("official") == "test" and "/val/" in self.id.lower()

    @property
    def has_named_group(self) -> bool:
        """Whether a table's `group` column defined the target."""
        return self.target.partition("/")[2].startswith(GROUP_PREFIX)


class ScanOptions(Struct, frozen=True, kw_only=True):
    """The arguments of `scan_dataset` that determine a dataset's records. Paths are absolute."""

    dataset: str
    root: str
    compression: str | None = None
    subset: str | None = None
    splits_dir: str | None = None
    ffpp_root: str | None = None
    split_seed: int = 0
    clean_reals: bool = False
    images: str = "auto"


def describe_differences(
    recorded: Struct, requested: Struct, names: Sequence[str] = (), *, recorded_label: str = "there"
) -> list[str]:
    """Describe each differing field of `names` (default: all) as "`size` is 256 {where}, 224 requested"."""
    messages = []
    for name in names or recorded.__struct_fields__:
        old, new = getattr(recorded, name), getattr(requested, name)
        if isinstance(old, Struct) and isinstance(new, Struct):
            messages += describe_differences(old, new, recorded_label=recorded_label)
        elif old != new:
            messages.append(f"`{name}` is {old} {recorded_label}, {new} requested")
    return messages
