import pytest
from helpers import Decode


@pytest.fixture
def it(device):
    return Decode(device)
