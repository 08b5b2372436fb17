"""Seeded sampling by hashed names, which gives the same result on every machine and Python version."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import PurePosixPath

from ffkit.core.records import VideoRecord


@dataclass(frozen=True)
class HashSampler:
    seed: int
    salt: str
    """Makes samplers with the same seed independent."""

    def hash_name(self, name: str) -> float:
        """Return a uniform number in [0, 1)."""
        digest = blake2b(f"{self.seed}/{self.salt}/{name}".encode(), digest_size=6).digest()
        return int.from_bytes(digest) / 2**48

    def draw_splits(
        self, strata: Mapping[str, Hashable], shares: Mapping[str, float], exact: bool
    ) -> dict[str, str]:
        """Assign each name in `strata` to a split in `shares`, or to train.

        With `exact`, the shares are met in each stratum, which requires the complete list of names. Otherwise names
        are drawn independently: the shares are approximate, and adding or removing names changes no other split.
        """
        if not exact:
            return {name: self._draw_split(name, shares) for name in strata}
        names_by_stratum = defaultdict(list)
        for name, stratum in strata.items():
            names_by_stratum[stratum].append(name)
        splits = dict.fromkeys(strata, "train")
        for names in names_by_stratum.values():
            # Each split gets at least one name, as long as one remains for train.
            held_out = [s for s, share in shares.items() for _ in range(max(1, round(share * len(names))))]
            splits |= zip(sorted(names, key=self.hash_name)[:-1], held_out, strict=False)
        return splits

    def _draw_split(self, name: str, shares: Mapping[str, float]) -> str:
        value = self.hash_name(name)
        for split, share in shares.items():
            if (value := value - share) < 0:
                return split
        return "train"


def sample_videos(videos: Sequence[VideoRecord], per_class: int, seed: int = 0) -> list[VideoRecord]:
    """Sample videos per class. Samples are nested, so raising `per_class` only adds videos to a store.

    Args:
        videos: The population.
        per_class: The maximum number of videos per label.
        seed: The random seed.

    Returns:
        The sampled videos, in their original order.
    """
    sampler, keys_by_label = HashSampler(seed, "sample"), defaultdict(list)
    for index, video in enumerate(videos):
        # Method and stem are the same in every compression. The id only breaks ties between equal file names.
        name = f"{video.method}/{PurePosixPath(video.id).stem}"
        keys_by_label[video.label].append((sampler.hash_name(name), sampler.hash_name(video.id), index))
    indices = (index for keys in keys_by_label.values() for *_, index in sorted(keys)[:per_class])
    return [videos[index] for index in sorted(indices)]
