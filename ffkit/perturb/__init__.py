"""The perturbations of the robustness protocol: for an image, a dataset's faces, or a whole store."""

from .distorted_video import DistortedMedia
from .images import PerturbFaces, perturb_image
from .stores import perturb_store, stream_perturbed
from .variants import IMAGE_KINDS, KINDS, LEVELS, PAPER_KINDS, Variant, variants_of

__all__ = [
    "IMAGE_KINDS",
    "KINDS",
    "LEVELS",
    "PAPER_KINDS",
    "DistortedMedia",
    "PerturbFaces",
    "Variant",
    "perturb_image",
    "perturb_store",
    "stream_perturbed",
    "variants_of",
]
