"""Count what a dataset's test split shares with its train and val splits. `scan` imports this, so it needs no NumPy."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from ffkit.core.errors import check_choice
from ffkit.core.records import FAKE, REAL, SCHEMES, VideoRecord


class Leakage(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The overlap between the test split and the training splits of one scheme."""

    scheme: str
    test_videos: int
    test_fakes: int
    fakes_with_target_in_training: int
    """Test fakes whose real target video is in training."""
    videos_sharing_target: int
    """Test videos whose target is the target or source of any training video."""
    videos_sharing_source: int
    """Test fakes whose source is the target or source of any training video."""
    unknown: int = 0
    """Other test videos that have no group, and so may also leak."""

    def __str__(self) -> str:
        if not self.test_videos:
            return "no test videos"
        unknown = f"unknown for {self.unknown:,} of {self.test_videos:,} test videos, which have no group"
        if self.videos_sharing_target or self.videos_sharing_source:
            return (
                f"{self.fakes_with_target_in_training:,} of {self.test_fakes:,} test fakes have their target video "
                f"in training; of {self.test_videos:,} test videos, {self.videos_sharing_target:,} share their "
                f"target and {self.videos_sharing_source:,} their source with a training video"
            ) + (f"; {unknown}" if self.unknown else "")
        if self.unknown:
            return unknown
        return f"none of the {self.test_videos:,} test videos shares a known target or source with training"


def count_leakage(videos: Iterable[VideoRecord], scheme: str = "official") -> Leakage:
    """Count what a scheme's test split shares with its train and val splits.

    Args:
        videos: The videos of a dataset or a store.
        scheme: `official`, `grouped` or `paper`.

    Returns:
        The counts. `str` formats them as a sentence.
    """
    check_choice("scheme", scheme, SCHEMES)
    by_split = defaultdict(list)
    for video in videos:
        by_split[video.splits.get(scheme)].append(video)
    return count_leakage_between(by_split["train"] + by_split["val"], by_split["test"], scheme)


def count_leakage_between(
    training: Sequence[VideoRecord], test: Sequence[VideoRecord], scheme: str
) -> Leakage:
    fakes = [video for video in test if video.label == FAKE]
    originals = {video.target for video in training if video.label == REAL} - {""}
    footage = {name for video in training for name in (video.target, video.source)} - {""}
    return Leakage(
        scheme=scheme,
        test_videos=len(test),
        test_fakes=len(fakes),
        fakes_with_target_in_training=sum(video.target in originals for video in fakes),
        videos_sharing_target=sum(video.target in footage for video in test),
        videos_sharing_source=sum(video.source in footage for video in test),
        unknown=sum(not v.group_known and v.target not in footage for v in test) if training else 0,
    )
