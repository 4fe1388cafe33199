import pytest


@pytest.fixture
def pycolmap():
    return pytest.importorskip("pycolmap")
