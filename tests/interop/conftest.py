import pytest

from .ranks import Pair


@pytest.fixture(scope="session")
def pair():
    pair = Pair()
    yield pair
    pair.stop()
