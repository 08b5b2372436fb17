"""Perturbation variants: kinds, levels, their validation and their seeds."""

import hashlib
import operator
from collections.abc import Iterable
from typing import NamedTuple

from ffkit.core.errors import InputError, check_choice

from .effects import EFFECTS, Effect

COMPRESSION = "compression"
PAPER_KINDS = ("saturation", "contrast", "noise", "blur", "pixel")
IMAGE_KINDS = tuple(EFFECTS)
KINDS = (*IMAGE_KINDS, COMPRESSION)
LEVELS = (1, 2, 3, 4, 5)
DEFAULT_LEVEL = 3
TARGETS = ("frame", "crop")
_ALL = "all"


class Variant(NamedTuple):
    kind: str
    level: int = DEFAULT_LEVEL

    def __str__(self) -> str:
        return f"{self.kind}-{self.level}"

    @property
    def effect(self) -> Effect:
        return EFFECTS[self.kind][self.level - 1]

    def derive_seed(self, seed: int, *image_key: str | int | bytes) -> int:
        """Derive a seed that depends only on this variant, `seed` and `image_key`."""
        key = repr((str(self), operator.index(seed), image_key))
        return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=16).digest())


def variants_of(kinds: str | Iterable[str], levels: int | str | Iterable[int | str] = ()) -> list[Variant]:
    """Combine each kind with each level.

    Args:
        kinds: Names from `KINDS`. `all` expands to the five kinds of the paper's protocol.
        levels: 1 to 5, or `all`. The default is every level for the kind `all`, and otherwise 3.

    Returns:
        The distinct variants.
    """
    level_names = [levels] if isinstance(levels, int | str) else list(levels)
    for level in level_names:
        check_choice("level", str(level), (*map(str, LEVELS), _ALL))
    selected_levels = LEVELS if _ALL in level_names else [int(level) for level in level_names]
    variants = []
    for name in [kinds] if isinstance(kinds, str) else kinds:
        check_choice("kind", name, (*KINDS, _ALL))
        expanded, defaults = (PAPER_KINDS, LEVELS) if name == _ALL else ((name,), (DEFAULT_LEVEL,))
        variants += [(kind, level) for kind in expanded for level in selected_levels or defaults]
    return validate_variants(variants)


def validate_variants(pairs: Iterable[tuple[str, int]], on: str = "frame") -> list[Variant]:
    """Validate pairs of kind and level, and return the distinct variants."""
    check_choice("`on`", on, TARGETS)
    variants = []
    for kind, level in pairs:
        check_choice("kind", kind, KINDS)
        check_choice("level", level, LEVELS)
        if kind == COMPRESSION and on == "crop":
            raise InputError(
                "The kind 'compression' re-encodes a whole video, so it cannot apply to a crop or an image. "
                'Perturb a store with `on="frame"`, which requires the videos.'
            )
        variants.append(Variant(str(kind), int(level)))
    if not variants:
        raise InputError(f"No kind was specified. Choose at least one kind from: {', '.join(KINDS)}.")
    return list(dict.fromkeys(variants))
