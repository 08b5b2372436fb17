"""Masks and landmarks stay aligned with the image under any transform, and a clip's frames share parameters."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest

from ffkit import FaceDataset, Store
from ffkit.core.errors import InputError
from ffkit.store import RunDataset, SampleTransform
from tests.stores import make_synthetic_video, write_store
from tests.support import require_module

SPOT = np.array([27.0, 35.0])


def write_spot_store(shifts):
    """Write faces with one bright spot, which is also the mask and every landmark. `shifts` simulate jitter."""
    images = np.zeros((len(shifts), 64, 64, 3), np.uint8)
    for image, (x, y) in zip(images, (SPOT + shifts).astype(int), strict=True):
        image[y - 3 : y + 4, x - 3 : x + 4] = 255
    video = make_synthetic_video("a.mp4", label=1, images=images, masks=True)
    video.rows["frame"], video.rows["affine"][:, :, 2] = np.arange(len(shifts)), shifts
    video.rows["landmarks"] = (SPOT + shifts)[:, None]
    return write_store(Path("spot"), [video], run_length=len(shifts))


@pytest.fixture
def static_store():
    return write_spot_store(np.zeros((6, 2)))


def find_centre(array):
    array = np.asarray(array, float)
    array = array if array.ndim == 2 else array.take(0, np.argmin(array.shape))
    return np.argwhere(array > (array.max() + array.min()) / 2).mean(axis=0)[::-1]


def create_v2_pipeline():
    v2, torch = require_module("torchvision.transforms.v2"), require_module("torch")
    steps = [v2.RandomResizedCrop(48, (0.7, 1)), v2.RandomHorizontalFlip(), v2.RandomRotation(20)]
    return v2.Compose([v2.ToImage(), *steps, lambda image: image, v2.ToDtype(torch.float32, scale=True)])


def create_albumentations_pipeline():
    library = require_module("albumentations")
    rotation = library.Affine(rotate=(-20, 20), border_mode=cv2.BORDER_REFLECT_101)
    return library.Compose(
        [library.RandomResizedCrop((48, 48), (0.7, 1)), library.HorizontalFlip(), rotation]
    )


def create_augmix():
    """AugMix samples from a Dirichlet distribution."""
    v2 = require_module("torchvision.transforms.v2")
    return v2.Compose([v2.ToImage(), v2.Lambda(v2.AugMix())])


def create_random_shift():
    return lambda image: np.roll(image, random.randrange(20) + np.random.randint(9), axis=1)


@pytest.fixture(autouse=True)
def disabled_update_check(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")


@pytest.mark.parametrize("create_transform", [create_v2_pipeline, create_albumentations_pipeline])
def test_pipeline_transforms_mask_and_points_with_the_image(static_store, create_transform):
    faces = FaceDataset(static_store, transform=create_transform(), masks=True)
    samples = [faces[0] for _ in range(20)]
    for sample in samples:
        assert sample["mask"].shape == (48, 48)
        for point in (find_centre(sample["mask"]), sample["landmarks"][4], sample["affine"] @ [*SPOT, 1]):
            assert point == pytest.approx(find_centre(sample["image"]), abs=1.5)
    assert np.ptp([sample["landmarks"][0, 0] for sample in samples]) > 4


@pytest.mark.parametrize(
    "create_transform", [create_v2_pipeline, create_albumentations_pipeline, create_random_shift]
)
def test_clip_frames_share_random_parameters(static_store, create_transform):
    clips = RunDataset(FaceDataset(static_store, transform=create_transform()))
    outputs = [clips[0]["image"] for _ in range(6)]
    assert all((clip == clip[0]).all() for clip in outputs)
    assert len({clip.tobytes() for clip in outputs}) > 1


@pytest.mark.parametrize(
    "create_transform", [create_v2_pipeline, create_albumentations_pipeline, create_augmix]
)
def test_seeded_transform_is_deterministic_across_threads(static_store, create_transform):
    transform, sample = SampleTransform(create_transform(), takes_sample=True), FaceDataset(static_store)[0]

    sample["image"] = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)

    def apply_seeded(seed):
        return np.asarray(transform(sample, seed)["image"]).tobytes()

    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(apply_seeded, range(20)))
    assert outputs == list(map(apply_seeded, range(20))) and len(set(outputs)) == 20


def test_resizing_function_invalidates_the_geometry(static_store, caplog):
    def halve_image(image):
        return image[::2, ::2]

    assert (
        np.isnan(FaceDataset(static_store, transform=halve_image)[0]["landmarks"]).all()
        and "NaN" in caplog.text
    )
    with pytest.raises(InputError, match="not its mask"):
        FaceDataset(static_store, transform=halve_image, masks=True)[0]
    faces = FaceDataset(
        static_store, masks=True, sample_transform=lambda face: face | {"mask": halve_image(face["mask"])}
    )
    assert faces[0]["mask"].shape == (32, 32)


def test_smooth_and_fixed_alignment_remove_jitter():
    faces = FaceDataset(write_spot_store(np.random.default_rng(0).integers(-3, 4, (12, 2))), masks=True)
    jitter = {}
    for alignment in ("frame", "smooth", "fixed"):
        clip = RunDataset(faces, alignment=alignment)[0]
        for key in ("image", "mask"):
            assert np.array(list(map(find_centre, clip[key]))) == pytest.approx(
                clip["landmarks"][:, 0], abs=0.6
            )
        assert clip["affine"] @ [*SPOT, 1] == pytest.approx(clip["landmarks"][:, 0], abs=1e-3)
        assert np.unique(clip["mask"]).tolist() == [0, 255]
        jitter[alignment] = np.abs(np.diff(clip["landmarks"], axis=0)).mean()
    assert jitter["fixed"] < 1e-4 < jitter["smooth"] < jitter["frame"] / 5


def test_store_converts_to_pandas():
    require_module("pandas")
    source_videos = [
        make_synthetic_video("a.mp4"),
        make_synthetic_video("b.mp4", faces=0),
        make_synthetic_video("c.mp4", label=None, faces=2),
    ]
    videos, faces = Store(store := write_store(Path("store"), source_videos)).to_pandas()
    assert videos[["video", "face_count", "official_split"]].to_numpy().tolist() == [
        ["a.mp4", 4, "train"], ["b.mp4", 0, "train"], ["c.mp4", 2, "train"]
    ]  # fmt: skip
    assert faces["label"].isna().sum() == 2
    assert faces[["video", "frame", "nose_y"]].to_numpy().tolist() == [
        [face["video"], face["frame"], face["landmarks"][2, 1]] for face in FaceDataset(store)
    ]
