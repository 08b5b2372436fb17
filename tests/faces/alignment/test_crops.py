import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ffkit.faces.alignment.crops import PRESETS

FRAME = np.array([(640, 360)])
ARCFACE = np.array(
    [(38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041)]
)
boxes = st.tuples(st.floats(-40, 600), st.floats(-40, 320), st.floats(10, 500), st.floats(10, 500))


def make_detection(box=(0, 0, 9, 9), landmarks=ARCFACE):
    left, top, width, height = box
    return np.array([[left, top, left + width, top + height, *landmarks.ravel(), 0.9]])


def compute_crop_distance(first, second):
    """Return the mean distance between the quarter points of two 256 px crops."""
    quarters = np.array([[(64, 64), (192, 64), (64, 192), (192, 192)]], np.float64)
    in_frame = cv2.transform(quarters, cv2.invertAffineTransform(np.array(first)))
    return np.linalg.norm(cv2.transform(in_frame, second) - quarters, axis=2).mean()


def get_frame_corners(affine, side):
    return np.linalg.solve(affine[:, :2], (np.array([(0, 0), (side, side)]) - affine[:, 2]).T).T


@given(st.integers(0, 10_000), st.integers(16, 512))
def test_aligned_is_least_squares_similarity(seed, size):
    points = np.random.default_rng(seed).uniform(0, 500, (5, 2))
    equations = [row for x, y in points for row in ((x, -y, 1, 0), (y, x, 0, 1))]
    a, b, x, y = np.linalg.lstsq(equations, ((ARCFACE / 112 + 0.15) / 1.3 * size).ravel())[0]
    assert np.allclose(
        PRESETS["aligned"].compute_affines(make_detection(landmarks=points), FRAME, size),
        [(a, -b, x), (b, a, y)],
    )


@given(boxes)
def test_ffpp_is_a_square_inside_the_frame(box):
    first, last = get_frame_corners(PRESETS["ffpp"].compute_affines(make_detection(box), FRAME, 299)[0], 298)
    assert np.allclose(last - first + 1, min(1.3 * max(box[2:]), 360))
    assert (first > -1e-6).all()
    assert (last < FRAME - 1 + 1e-6).all()


@given(boxes)
def test_sbi_is_the_box_with_its_margin(box):
    first, last = get_frame_corners(PRESETS["sbi"].compute_affines(make_detection(box), FRAME, 380)[0], 380)
    corner, sides = np.reshape(box, (2, 2))
    assert np.allclose([first, last], [corner - sides / 8, corner + sides * 9 / 8])


@given(st.floats(-180, 180), st.floats(0.3, 5), st.integers(16, 512))
def test_mouth_is_invariant_to_roll_and_scale(degrees, scale, size):
    points = cv2.transform(ARCFACE[None], cv2.getRotationMatrix2D((200, 90), degrees, scale))
    (affine,) = PRESETS["mouth"].compute_affines(make_detection(landmarks=points), FRAME, size)
    (fractions,) = cv2.transform(points, affine) / size
    assert np.allclose(fractions[3:].mean(axis=0), (0.5, 0.46), atol=0.005)
    assert np.allclose(fractions[1] - fractions[0], (54 / 96, 0), atol=0.04)
