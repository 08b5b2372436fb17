"""Perturb single images and stored crops."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ffkit.core.errors import InputError

from .patch import Patch
from .variants import DEFAULT_LEVEL, Variant, validate_variants


def perturb_image(image: np.ndarray, kind: str, level: int = DEFAULT_LEVEL, seed: int = 0) -> np.ndarray:
    """Perturb one image.

    Args:
        image: RGB uint8, HxWx3. It is not modified.
        kind, level: The variant. `compression` requires a video, and is rejected.
        seed: Seeds `noise` and `block`.

    Returns:
        An image of the same shape and type.
    """
    variant = _create_image_variant(kind, level)
    return variant.effect.apply(Patch.from_image(_validate_image(image)), variant.derive_seed(seed))


def perturb_crop(
    image: np.ndarray, variant: Variant, seed: int, video_id: str, frame: int, affine: np.ndarray
) -> np.ndarray:
    """Perturb a stored crop. The seed includes `affine`, which distinguishes the faces of one frame."""
    face_seed = variant.derive_seed(seed, video_id, int(frame), affine.tobytes())
    return variant.effect.apply(Patch.from_image(image), face_seed)


@dataclass(frozen=True)
class PerturbFaces:
    """A `transform` for `FaceDataset` that yields the pixels that `ffkit perturb --on crop` stores.

    `then` is applied to each perturbed image, for example to convert it to a tensor.
    """

    kind: str
    level: int = DEFAULT_LEVEL
    seed: int = 0
    then: Callable[[np.ndarray], Any] | None = None

    def __post_init__(self) -> None:
        _create_image_variant(self.kind, self.level)

    def apply_to_face(self, face: dict[str, Any]) -> dict[str, Any]:
        variant = _create_image_variant(self.kind, self.level)
        image = perturb_crop(face["image"], variant, self.seed, face["video"], face["frame"], face["affine"])
        return {**face, "image": self._postprocess(image)}

    def __call__(self, image: np.ndarray) -> Any:
        """Inside another transform the video id is unavailable, so the seed is derived from the pixels."""
        checksum = zlib.crc32(_validate_image(image).tobytes())
        return self._postprocess(perturb_image(image, self.kind, self.level, self.seed << 32 | checksum))

    def _postprocess(self, image: np.ndarray) -> Any:
        return self.then(image) if self.then else image


def _create_image_variant(kind: str, level: int) -> Variant:
    return validate_variants([(kind, level)], on="crop")[0]


def _validate_image(image: np.ndarray) -> np.ndarray:
    image = np.asarray(image)
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
        raise InputError(f"`image` must be RGB uint8 HxWx3, not {image.dtype} {image.shape}.")
    return image
