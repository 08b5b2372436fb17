"""Times self-blending against the same steps in albumentations: `python -m benchmarks.blending`.

Requires albumentations. Both create a 256 px pair on one core: the blend, then one augmentation for both faces.
"""

import os
import time
import timeit

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # disables its network request for the latest version

import albumentations as A
import cv2
import numpy as np

from benchmarks.measuring import describe_hardware
from ffkit.blending import self_blend
from ffkit.cli.output import print_table
from sfdt_model.recipes import AUGMENTATIONS
from tests.videos import load_portrait

SIZE, ROUNDS, PAIR_COUNT = 256, 10, 50
FACE = cv2.resize(load_portrait(), (SIZE, SIZE), interpolation=cv2.INTER_AREA)
LANDMARKS = np.array([(97, 120), (159, 120), (128, 156), (102, 192), (154, 192)])
OUTLINE = cv2.ellipse2Poly((128, 150), (65, 82), 0, 0, 360, 10)
RNG = np.random.default_rng(0)

SOURCE_TRANSFORM = A.Compose(
    [
        A.RGBShift(20, 20, 20, p=0.3),
        A.RandomBrightnessContrast(0.1, 0.1, p=1),
        A.OneOf([A.Downscale((0.25, 0.5), p=1), A.Sharpen(p=1)], p=1),
    ]
)
AFFINE = A.Affine(scale=(0.95, 1.05), translate_percent={"x": (-0.03, 0.03), "y": (-0.015, 0.015)}, p=1)
ELASTIC = A.ElasticTransform(alpha=50, sigma=7, p=1)
AUGMENT = A.Compose(
    [
        A.HorizontalFlip(),
        A.Affine(scale=(0.9, 1.1), translate_percent=(-0.05, 0.05), p=1),
        A.RGBShift(20, 20, 20, p=0.3),
        A.RandomBrightnessContrast(0.3, 0.3, p=0.3),
        A.ImageCompression(quality_range=(40, 100), p=0.5),
    ],
    additional_targets={"fake": "image"},
)


def blend_reference() -> np.ndarray:
    hull = cv2.fillConvexPoly(np.zeros((SIZE, SIZE), np.float32), cv2.convexHull(OUTLINE), 1)
    warped = AFFINE(image=SOURCE_TRANSFORM(image=FACE)["image"], mask=hull)
    mask = cv2.erode(ELASTIC(image=warped["mask"])["image"], np.ones((5, 5)))
    kernel = 2 * int(RNG.integers(2, 13)) + 1
    opacity = RNG.choice([0.25, 0.5, 0.75, 1, 1, 1])
    weights = cv2.GaussianBlur(mask, (kernel, kernel), 0)[..., None] * opacity
    return (weights * warped["image"] + (1 - weights) * FACE).astype(np.uint8)


def create_ffkit_pair() -> None:
    (fake, mask), seed = self_blend(FACE, LANDMARKS, RNG), int(RNG.integers(2**32))
    for image in (FACE, fake):
        AUGMENTATIONS["sbi"]({"image": image, "mask": mask}, np.random.default_rng(seed))


def main() -> None:
    cv2.setNumThreads(1)
    cases = {
        "the blend": (blend_reference, lambda: self_blend(FACE, LANDMARKS, RNG)),
        "the augmented pair": (lambda: AUGMENT(image=FACE, fake=blend_reference()), create_ffkit_pair),
    }
    rows = []
    for name, functions in cases.items():  # interleaved to cancel speed drift
        timers = [timeit.Timer(function, timer=time.process_time) for function in functions]
        seconds = [[timer.timeit(PAIR_COUNT) for timer in timers] for _ in range(ROUNDS)]
        baseline_ms, ffkit_ms = 1000 * np.median(seconds, axis=0) / PAIR_COUNT
        rows.append((name, f"{baseline_ms:.2f}", f"{ffkit_ms:.2f}", f"{baseline_ms / ffkit_ms:.1f}x"))
    print(f"{describe_hardware()}; albumentations {A.__version__}")
    print_table(("CPU ms for", "albumentations", "ffkit", "speed"), rows)


if __name__ == "__main__":
    main()
