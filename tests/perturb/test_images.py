import pickle

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffkit import FaceDataset
from ffkit.core.errors import InputError
from ffkit.media import Frame
from ffkit.perturb import IMAGE_KINDS, LEVELS, PerturbFaces, Variant, perturb_image, variants_of
from ffkit.perturb.video_faces import crop_perturbed_frame
from tests.perturb.reference import DETERMINISTIC, compute_max_difference, perturb_reference, warp_frame
from tests.stores import make_synthetic_video, write_store
from tests.support import SHARED, needs_shared

NOISE_DEVIATIONS = {1: (15.9, 11.9, 18.8), 3: (35.6, 26.6, 41.9), 5: (87.0, 74.5, 93.0)}


def create_flat_image(height, width, value=128):
    return np.full((height, width, 3), value, np.uint8)


def create_random_image(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def crop_perturbed(frame, affine, size, variant, video="a.mp4", index=0):
    return next(crop_perturbed_frame(Frame(index, frame), np.float32(affine), size, [variant], 0, video))


def compute_correlations(first, second):
    """Return the correlation at each cyclic shift, in standard deviations of the null distribution."""
    first, second = (((x - x.mean()) / x.std()).ravel() for x in (first, second))
    return np.abs(np.fft.irfft(np.fft.rfft(first) * np.fft.rfft(second).conj())) / first.size**0.5


@needs_shared
@pytest.mark.parametrize("kind", DETERMINISTIC)
def test_outputs_match_golden_files(kind):
    golden = np.load(SHARED / "data/golden/perturbations.npz")
    for level in LEVELS:
        assert (
            compute_max_difference(perturb_image(golden["input"], kind, level), golden[f"{kind}_{level}"])
            <= 1
        )


@pytest.mark.parametrize("level", NOISE_DEVIATIONS)
def test_noise_has_the_listed_deviations(level):
    full_result = perturb_image(create_flat_image(300, 300), "noise", level)
    region = crop_perturbed(
        create_flat_image(400, 500), [[1, 0, -70], [0, 1, -50]], 300, Variant("noise", level)
    )
    for noisy in (full_result, region):
        assert noisy.std(axis=(0, 1)) == pytest.approx(NOISE_DEVIATIONS[level], rel=0.02)


@pytest.mark.parametrize("level", LEVELS)
def test_crop_noise_matches_reference_distribution(level):
    frame, affine = create_flat_image(400, 400, (200, 120, 30)), np.float32([[0.7, 0.1, -30], [-0.1, 0.7, 0]])
    actual = crop_perturbed(frame, affine, 200, Variant("noise", level)).reshape(-1, 3)
    expected = warp_frame(perturb_reference(frame, "noise", level), affine, 200).reshape(-1, 3)
    assert actual.std(axis=0) == pytest.approx(expected.std(axis=0), rel=0.03)
    assert (np.abs(actual.mean(axis=0) - expected.mean(axis=0)) < 0.03 * expected.std(axis=0)).all()
    assert np.corrcoef(actual.T) == pytest.approx(np.corrcoef(expected.T), abs=0.03)


def test_noise_is_gaussian_and_white():
    red = perturb_image(create_flat_image(512, 512), "noise", 1)[..., 0].astype(float)
    standard = (red - red.mean()) / red.std()
    assert (standard**4).mean() == pytest.approx(3, abs=0.04)
    assert np.abs(standard).max() > 4
    assert compute_correlations(red, red)[1:].max() < 6


def test_noise_is_independent_between_faces():
    frame, left_affine, right_affine = (
        create_flat_image(200, 400),
        [[1, 0, -10], [0, 1, -10]],
        [[1, 0, -200], [0, 1, -10]],
    )
    first = crop_perturbed(frame, left_affine, 128, Variant("noise", 1))
    others = [
        crop_perturbed(frame, left_affine, 128, Variant("noise", 1), video="b.mp4"),
        crop_perturbed(frame, left_affine, 128, Variant("noise", 1), index=1),
        crop_perturbed(frame, left_affine, 128, Variant("noise", 2)),
        crop_perturbed(frame, right_affine, 128, Variant("noise", 1)),
    ]
    assert max(compute_correlations(first[..., 0], other[..., 0]).max() for other in others) < 6


@pytest.mark.parametrize(("height", "width", "blocks"), [(720, 1280, 32), (300, 2000, 16), (168, 1000, 16)])
def test_blocks_are_counted_by_the_shorter_side(height, width, blocks):
    blocked = perturb_image(create_flat_image(height, width, 0), "block", 1)
    assert set(np.unique(blocked)) == {0, 128}
    assert 0.9 * 64 * blocks < np.count_nonzero(blocked[..., 0]) <= 64 * blocks


@st.composite
def generate_frame_and_affine(draw):
    """Generate a frame of any size, and a crop that can extend beyond its edges."""
    height, width = draw(st.integers(1, 260)), draw(st.integers(1, 260))
    centre = np.array([draw(st.floats(-0.1, 1.1)) * width, draw(st.floats(-0.1, 1.1)) * height])
    scale, angle = draw(st.floats(0.4, 3)), draw(st.floats(-1, 1))
    rotation = scale * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return create_random_image(height, width), np.float32(np.column_stack([rotation, 24 - rotation @ centre]))


@given(generate_frame_and_affine())
def test_region_result_equals_full_frame_result(face):
    frame, affine = face
    variants = variants_of(DETERMINISTIC, "all")
    for variant, crop in zip(
        variants, crop_perturbed_frame(Frame(0, frame), affine, 48, variants, 0, ""), strict=True
    ):
        assert (
            compute_max_difference(crop, warp_frame(perturb_reference(frame, *variant), affine, 48)) <= 1
        ), variant


@given(st.integers(0, 200), st.integers(0, 200))
def test_blocks_use_frame_coordinates(left, top):
    frame = create_random_image(300, 300)
    full_result = crop_perturbed(frame, np.eye(2, 3), 300, Variant("block", 5))
    crop = crop_perturbed(frame, [[1, 0, -left], [0, 1, -top]], 100, Variant("block", 5))
    assert np.array_equal(crop, full_result[top : top + 100, left : left + 100])


@given(
    st.sampled_from(IMAGE_KINDS),
    st.sampled_from(LEVELS),
    st.integers(1, 20),
    st.integers(1, 20),
    st.integers(),
)
def test_output_keeps_shape_and_input_is_unmodified(kind, level, height, width, seed):
    view = create_random_image(height, width)[::-1, :, ::-1]
    view.flags.writeable = False
    result = perturb_image(view, kind, level, seed)
    assert (result.shape, result.dtype) == (view.shape, np.uint8)
    assert np.array_equal(result, perturb_image(view.copy(), kind, level, seed))


@pytest.mark.parametrize("kind", ["noise", "block"])
def test_seed_changes_the_output(kind):
    assert not np.array_equal(
        *(perturb_image(create_random_image(64, 64), kind, seed=seed) for seed in (0, 1))
    )


@pytest.mark.parametrize(
    ("image", "kind", "level", "message"),
    [
        (
            create_flat_image(8, 8),
            "fog",
            3,
            "saturation, contrast, noise, blur, pixel, block, jpeg, compression",
        ),
        (create_flat_image(8, 8), "blur", 0, "1, 2, 3, 4, 5"),
        (create_flat_image(8, 8), "compression", 3, "whole video"),
        (create_flat_image(8, 8) / 255, "blur", 3, "float64"),
        (create_flat_image(8, 8)[..., 0], "blur", 3, "HxWx3"),
        (create_flat_image(0, 8), "blur", 3, "HxWx3"),
    ],
)
def test_invalid_input_raises(image, kind, level, message):
    with pytest.raises(InputError, match=message):
        perturb_image(image, kind, level)


@given(st.sampled_from(LEVELS), st.integers(0, 90), st.integers(0, 70))
def test_jpeg_crop_equals_full_frame_jpeg(level, left, top):
    frame, quality = create_random_image(101, 121), (90, 70, 50, 30, 10)[level - 1]
    file = cv2.imencode(".jpg", frame[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    expected = cv2.imdecode(file, cv2.IMREAD_COLOR)[top : top + 31, left : left + 31, ::-1]
    assert np.array_equal(
        crop_perturbed(frame, [[1, 0, -left], [0, 1, -top]], 31, Variant("jpeg", level)), expected
    )


def test_transform_is_independent_of_access_order(tmp_path):
    store = write_store(
        tmp_path / "store",
        [make_synthetic_video(name, images=[create_flat_image(32, 32)] * 2) for name in "ab"],
    )
    faces = FaceDataset(store, transform=PerturbFaces("noise", 2, then=np.ravel))
    images = [face["image"].tobytes() for face in faces]
    copied = pickle.loads(pickle.dumps(faces))
    assert [copied[index]["image"].tobytes() for index in (3, 2, 1, 0)] == images[::-1]
    assert len(set(images)) == 4
    assert faces[0]["image"].shape == (32 * 32 * 3,)


def test_transform_as_function_seeds_from_pixels():
    transform = PerturbFaces("noise", 1)
    first, second = (transform(create_flat_image(64, 64, value))[..., 0] for value in (120, 130))
    assert compute_correlations(first, second).max() < 6
