import pytest

from tests.support import require_module


@pytest.fixture(autouse=True)
def fixed_seed():
    require_module("torch").manual_seed(0)
