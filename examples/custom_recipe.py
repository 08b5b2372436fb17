"""The default recipe plus one fake source and one loss.

ffkit train shards/ffpp --recipe examples/custom_recipe.py:recipe
"""

import cv2
import numpy as np

from ffkit.blending import self_blend
from sfdt_model import RECIPES


def blend_frequencies(image, landmarks, rng):
    """Combine the low frequencies of a real face with the high frequencies of its self-blend."""
    blend, mask = self_blend(image, landmarks, rng)
    difference = blend.astype(np.float32) - image
    detail = difference - cv2.GaussianBlur(difference, (0, 0), rng.uniform(1, 4))
    fake = image + detail * (mask > 0)[..., None]
    return fake.round().clip(0, 255).astype(np.uint8), mask


def compute_center_loss(output, batch):
    """Return the mean squared distance of the real faces' unit-length features from their centre."""
    features = output.features / output.features.norm(dim=1, keepdim=True).clamp(min=1e-6)
    is_real = (batch["label"] == 0)[:, None]  # a mask: boolean indexing would wait for the GPU
    real_count = is_real.sum().clamp(min=1)
    center = (features * is_real).sum(dim=0) / real_count
    return ((features - center).square() * is_real).sum() / real_count


recipe = RECIPES["ffkit"].add_parts(fake_sources={blend_frequencies: 0.15}, losses={compute_center_loss: 0.1})
