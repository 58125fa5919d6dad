import contextlib

import pytest

from tests.cards import as_on_a_card


@pytest.fixture(params=[contextlib.nullcontext, as_on_a_card], ids=["here", "card"])
def either_route(request):
    """Runs a test's eager calls on this machine's route, and on an accelerator's."""
    with request.param():
        yield
