"""Operations on a region or on YUV planes equal those on the whole RGB frame."""

import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffkit.media import Frame, Video
from ffkit.media.yuv import Yuv
from tests.videos import create_moving_pattern, decode_sequentially, write_video


@pytest.mark.parametrize("tags", [{}, {"colorspace": "bt709"}, {"colorspace": "bt709", "color_range": "pc"}])
def test_region_operations_equal_full_frame_operations(tmp_path, tags):
    path = write_video(tmp_path / "a.mp4", create_moving_pattern(1, 161, 121), pixels="yuv444p", **tags)
    (full_frame,) = decode_sequentially(path)
    with Video(path) as video:
        (frame,) = video.get_frames_at([0])

    @given(
        st.integers(0, 160), st.integers(0, 120), st.integers(1, 99), st.floats(-180, 180), st.floats(0.3, 3)
    )
    def check_region(left, top, side, degrees, scale):
        right, bottom = min(left + side, 161), min(top + side, 121)
        assert np.array_equal(
            frame.get_region((left, top, right, bottom)), full_frame[top:bottom, left:right]
        )
        affine = cv2.getRotationMatrix2D((left - 20, top - 20), degrees, scale)
        expected = cv2.warpAffine(full_frame, affine, (48, 48)).astype(int)
        assert np.abs(frame.crop(affine, 48) - expected).max() <= 1
        assert np.array_equal(frame.crop(affine, 48), Frame(0, full_frame).crop(affine, 48))
        assert np.abs(frame.warp_thumbnail(affine, (48, 48)) - expected).mean() < 1
        integral_affine = np.array([[1 / (side % 6 + 1), 0, left - 80], [0, 1 / (side % 6 + 1), top - 60]])
        expected = cv2.warpAffine(full_frame, integral_affine, (48, 48))
        assert np.array_equal(Frame(0, full_frame).warp_thumbnail(integral_affine, (48, 48)), expected)
        assert np.abs(frame.warp_thumbnail(integral_affine, (48, 48)).astype(int) - expected).max() <= 1

    check_region()


@pytest.mark.parametrize("colorspace", [1, 2, 6])
def test_every_legal_colour_converts_as_in_ffmpeg(colorspace):
    planes = np.array(np.meshgrid(range(16, 236), range(16, 241), range(16, 241)), np.uint8).reshape(
        3, 4950, -1
    )
    frame = av.VideoFrame.from_ndarray(planes, format="yuv444p")
    frame.colorspace = colorspace
    converted = Yuv.from_frame(frame).get_rgb_planes((0, 0, frame.width, frame.height))
    assert np.array_equal(np.dstack(converted), frame.to_ndarray(format="rgb24"))
