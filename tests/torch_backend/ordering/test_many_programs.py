"""The same for 2,000 more programs, or as many as `RANDOM_PROGRAMS` says."""

import os

import pytest

from tests.torch_backend.ordering.compare import compare

COUNT, BATCH = int(os.environ.get("RANDOM_PROGRAMS", "2000")), 500


@pytest.mark.parametrize("first", range(200, 200 + COUNT, BATCH))
def test_programs(first):
    compare(range(first, first + BATCH))
