import pytest

from tests.datasets.trees import create_small_celebdf


@pytest.fixture
def celebdf_root(tmp_path):
    return create_small_celebdf(tmp_path / "clean")
