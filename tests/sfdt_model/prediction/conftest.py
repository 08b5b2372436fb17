import pytest

from tests.sfdt_model.prediction.support import DETECTOR, write_detector
from tests.support import require_module


@pytest.fixture
def detector():
    """Also writes `net.py` for the CLI."""
    require_module("torch")
    from sfdt_model import load_run

    write_detector()
    return load_run(DETECTOR, "cpu", trained_on="none")
