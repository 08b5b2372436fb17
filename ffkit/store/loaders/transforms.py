"""Apply a user's transform to a sample, keeping the mask and the points aligned with the image.

Each kind of transform is adapted to a function of a sample and a seed. The frames of a clip share one seed.
"""

import copy
import inspect
import logging
import random
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ffkit.core.errors import InputError

from .clips import POINT_KEYS, Sample, split_frames, stack_frames

logger = logging.getLogger(__name__)

_thread_local = threading.local()


class SampleTransform:
    """Adapts a function of an image or of a sample, or a torchvision v2 or albumentations pipeline.

    With `takes_sample`, a plain function receives the sample (and optionally a NumPy generator) instead of the image.
    """

    def __init__(self, transform: Any, *, takes_sample: bool):
        self.transform = transform
        self._warned = False
        self._apply: Callable[[Sample, int | None], Sample]
        if hasattr(transform, "apply_to_face"):
            self.transform, takes_sample = transform.apply_to_face, True
        if _is_from_package(transform, "albumentations"):
            self._apply = self._apply_albumentations
        elif _is_from_package(transform, "torchvision.transforms.v2"):
            self._apply = self._apply_v2
        elif takes_sample:
            accepts_rng = len(inspect.signature(self.transform).parameters) > 1
            self._apply = self._apply_with_rng if accepts_rng else self._apply_to_sample
        else:
            self._apply = self._apply_to_image

    def __call__(self, sample: Sample, seed: int | None = None) -> Sample:
        """Transform a face or a clip. With `seed`, the call is thread-safe and deterministic."""
        if sample["image"].ndim == 4:
            return stack_frames(self.apply_to_frames(split_frames(sample), seed))
        return self._apply(sample, seed) if seed is None else self.apply_to_frames([sample], seed)[0]

    def apply_to_frames(self, faces: Sequence[Sample], seed: int | None = None) -> list[Sample]:
        if seed is not None:
            return [self._apply_seeded(face, seed) for face in faces]
        seed, frames = _draw_seed(), []
        states = _get_global_rng_states()
        for face in faces:
            for set_state, state in states:  # a plain function uses the global generators
                set_state(state)
            frames.append(self._apply(face, seed))
        return frames

    def _apply_seeded(self, face: Sample, seed: int) -> Sample:
        if "torch" not in sys.modules:
            return self._apply(face, seed)
        from .torch_transforms import SeededGeneratorMode

        with SeededGeneratorMode(seed):
            return self._apply(face, seed)

    def _apply_to_sample(self, face: Sample, seed: int | None) -> Sample:
        return _validate_sample(self.transform(face))

    def _apply_with_rng(self, face: Sample, seed: int | None) -> Sample:
        return _validate_sample(
            self.transform(face, np.random.default_rng(_draw_seed() if seed is None else seed))
        )

    def _apply_to_image(self, face: Sample, seed: int | None) -> Sample:
        """A function of the image does not report its geometry; only a change of size is detectable."""
        image = self.transform(face["image"])
        if _get_image_size(image) in (None, face["image"].shape[:2]):
            return {**face, "image": image}
        remedy = "Pass a torchvision v2 or albumentations pipeline, or a `sample_transform`."
        if "mask" in face or "mesh" in face:
            raise InputError(f"`transform` resizes the image, but not its mask and landmarks. {remedy}")
        if not self._warned:
            logger.warning("`transform` resizes the image, so `landmarks` and `affine` are NaN. %s", remedy)
            self._warned = True
        return {**face, "image": image, **{key: face[key] * np.nan for key in ("landmarks", "affine")}}

    def _apply_v2(self, face: Sample, seed: int | None) -> Sample:
        from .torch_transforms import apply_v2

        outputs = apply_v2(self.transform, face["image"], face.get("mask"), _collect_points(face))
        return _update_sample(face, *outputs)

    def _apply_albumentations(self, face: Sample, seed: int | None) -> Sample:
        pipeline, points = _get_thread_pipeline(self.transform), _collect_points(face)
        if seed is None and getattr(self.transform, "seed", None) is not None:
            seed = self.transform.py_random.getrandbits(32) ^ _get_worker_seed()
        pipeline.set_random_seed(_draw_seed() if seed is None else seed)
        masks = {"mask": face["mask"]} if "mask" in face else {}
        result = pipeline(image=face["image"], keypoints=points, index=list(range(len(points))), **masks)
        # A reflected border duplicates points. The copy nearest to the centre is the original.
        moved, centre = np.full_like(points, np.nan), np.array(_get_image_size(result["image"]))[::-1] / 2
        outputs = np.reshape(result["keypoints"], (-1, 2))
        order = np.argsort(-np.linalg.norm(outputs - centre, axis=1))
        moved[np.array(result["index"], int)[order]] = outputs[order]
        return _update_sample(face, result["image"], result.get("mask"), moved)


def _get_thread_pipeline(transform: Any) -> Any:
    """Return this thread's copy of a pipeline, which keeps all points. Its random state is not thread-safe."""
    import albumentations

    copies = vars(_thread_local).setdefault("pipelines", {})
    if id(transform) not in copies:
        clone = copy.deepcopy(transform)
        steps, probability = (
            (clone.transforms, clone.p) if isinstance(clone, albumentations.Compose) else ([clone], 1)
        )
        points = albumentations.KeypointParams("xy", label_fields=["index"], remove_invisible=False)
        copies[id(transform)] = (
            transform,
            albumentations.Compose(steps, keypoint_params=points, p=probability),
        )
    return copies[id(transform)][1]


def _get_anchors(face: Sample) -> np.ndarray:
    """Return three points near the centre, whose transformed positions determine the transform's affine."""
    return np.array([(0.45, 0.45), (0.55, 0.45), (0.5, 0.55)]) * face["image"].shape[1::-1]


def _collect_points(face: Sample) -> np.ndarray:
    points = [_get_anchors(face), *(face[key] for key in POINT_KEYS if key in face)]
    return np.nan_to_num(np.concatenate(points)).astype(np.float32)


def _update_sample(face: Sample, image: Any, mask: Any, points: np.ndarray) -> Sample:
    """Update `face` with a transform's outputs. `points` is ordered as by `_collect_points`; NaN stays NaN."""
    affine = np.linalg.solve(np.c_[_get_anchors(face), np.ones(3)], points[:3]).T
    updated = {**face, "image": image, "affine": (affine @ [*face["affine"], (0, 0, 1)]).astype(np.float32)}
    points = points[3:]
    for key in filter(face.__contains__, POINT_KEYS):
        key_points, points = np.split(points, [len(face[key])])
        updated[key] = np.where(np.isnan(face[key]), face[key], key_points)
    return updated if mask is None else {**updated, "mask": mask}


def _validate_sample(sample: Any) -> Sample:
    if not isinstance(sample, dict) or "image" not in sample:
        raise InputError(f"A sample transform must return the sample's dict, not {type(sample).__name__}.")
    return sample


def _get_image_size(image: Any) -> tuple[int, ...] | None:
    """Return the height and width of a PIL image, or of a channels-first or channels-last array."""
    if hasattr(image, "getbands"):
        return image.height, image.width
    shape = tuple(getattr(image, "shape", ()))
    if len(shape) not in (2, 3):
        return None
    return shape[:2] if shape[-1] <= shape[0] else shape[-2:]


def _is_from_package(transform: Any, package: str) -> bool:
    return any(base.__module__.startswith(package) for base in type(transform).__mro__)


def _draw_seed() -> int:
    """Draw from torch if it is imported, because programs and DataLoaders set `torch.manual_seed`."""
    torch = sys.modules.get("torch")
    return int(torch.randint(2**31, ())) if torch else np.random.randint(2**31)


def _get_worker_seed() -> int:
    torch_data = sys.modules.get("torch.utils.data")
    worker = torch_data and torch_data.get_worker_info()
    return worker.seed % 2**32 if worker else 0


def _get_global_rng_states() -> list[tuple[Any, Any]]:
    """Return the setter and the current state of Python's, NumPy's and torch's global generators."""
    torch = sys.modules.get("torch")
    states = [(random.setstate, random.getstate()), (np.random.set_state, np.random.get_state())]
    return [*states, (torch.set_rng_state, torch.get_rng_state())] if torch else states
