import contextlib
import os

# Tests run in parallel, where BLAS and OpenMP threads would mostly spin and wait for each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import jax.monitoring
import pytest

import sim_npu as npu

_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **details: (
        _compilations.append(details) if event.endswith("backend_compile_duration") else None
    )
)


@pytest.fixture
def device():
    """A device on which any finding fails the test."""
    return npu.Device(sanitize="strict")


@pytest.fixture
def compilations():
    """`with compilations() as seen:` lists every XLA compilation in the block."""

    @contextlib.contextmanager
    def watch():
        seen, before = [], len(_compilations)
        yield seen
        seen += _compilations[before:]

    return watch


def pytest_addoption(parser):
    parser.addoption("--fuzz", type=int, default=30, help="Random launches for each operator mode.")
