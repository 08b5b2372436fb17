import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support import require_module

torch = require_module("torch")

from sfdt_model.nn.fecam import FECAM  # noqa: E402


@given(size=st.integers(1, 14))
def test_dct_matches_scipy_in_ascending_frequency(size):
    grid = torch.randn(2, 3, size, size)
    spectrum = require_module("scipy.fft").dctn(grid.numpy(), axes=(2, 3), norm="ortho")
    rows, columns = zip(*sorted(itertools.product(range(size), repeat=2), key=sum), strict=True)
    np.testing.assert_allclose(grid.flatten(2) @ FECAM(size).dct.T, spectrum[:, :, rows, columns], atol=1e-5)
