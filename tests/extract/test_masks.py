"""Masks are binary before and after they are warped."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from ffkit.core.records import VideoRecord
from ffkit.extract.masks import MaskReader


@pytest.mark.parametrize("levels", [np.linspace(20, 255, 20), 1])
def test_shaded_or_unit_mask_is_binary_and_keeps_its_area(levels):
    pixels = np.zeros((40, 40), np.uint8)
    pixels[10:30, 10:30] = levels
    cv2.imwrite("mask.png", pixels)
    mask = MaskReader(VideoRecord(id="a.png", root=str(Path.cwd()), dataset="", mask="mask.png")).read([0])[0]
    expected = (pixels > 0).repeat(3, axis=0).repeat(3, axis=1) * 255
    for result in (mask.crop((40, 40), np.array([(3.0, 0, 1), (0, 3, 1)]), 120), mask.resize(120)):
        assert set(np.unique(result)) == {0, 255}
        assert np.count_nonzero(result != expected) <= 4  # the corners
