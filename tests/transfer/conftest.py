"""These run on the real Mooncake, in a network that has only loopback: `make test-transfer`."""

import pytest
import torch

import sim_npu as npu
from tests.transfer.nodes import Node, started


@pytest.fixture(autouse=True)
def device():
    device = npu.torch_backend.install(npu.Device(), devices=2)
    torch.npu.set_device(0)
    return device


@pytest.fixture(scope="session")
def engines():
    """They are kept, since each takes a second to stop."""
    torch.npu.set_device(0)
    return started(), started()


@pytest.fixture
def near(engines):
    with Node.registered(engines[0]) as node:
        yield node


@pytest.fixture
def far(engines):
    """Its cache counts up."""
    with Node.registered(engines[1]) as node:
        node.cache.copy_(torch.arange(node.cache.numel()).view_as(node.cache))
        yield node
