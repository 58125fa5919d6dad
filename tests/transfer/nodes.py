"""An engine with a cache of blocks, and ways to see what is wrong with it."""

import contextlib

import pytest
import torch
from mooncake.engine import TransferEngine

import sim_npu as npu
from sim_npu.torch_backend.tensors import memory, poison
from sim_npu.torch_backend.transfer.regions import regions_of

ALIGNMENT, BLOCKS, BLOCK_BYTES = 2 << 20, 16, 1024


def aligned(nbytes=BLOCKS * BLOCK_BYTES):
    """Uninitialised."""
    raw = torch.empty(nbytes + ALIGNMENT, dtype=torch.uint8, device="npu")
    return raw[-raw.data_ptr() % ALIGNMENT :][:nbytes]


def started():
    engine = TransferEngine()
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "ascend", "") == 0
    return engine


def addresses(base, blocks):
    return [base + block * BLOCK_BYTES for block in blocks]


class Node:
    def __init__(self, engine):
        self.engine, self.cache = engine, aligned().view(torch.int32).view(BLOCKS, -1)
        self.name, self.base = f"127.0.0.1:{self.engine.get_rpc_port()}", self.cache.data_ptr()

    @classmethod
    @contextlib.contextmanager
    def registered(cls, engine):
        node = cls(engine)
        assert node.engine.register_memory(node.base, node.cache.nbytes) == 0
        try:
            yield node
        finally:
            for region in regions_of(engine):
                with contextlib.suppress(npu.SanitizerError):
                    engine.unregister_memory(region.start)
            npu.torch_backend.install().sanitizer.clear()

    def move(self, verb, peer, ours, theirs):
        call = getattr(self.engine, f"batch_transfer_sync_{verb}")
        sizes = [BLOCK_BYTES] * len(ours)
        return call(peer.name, addresses(self.base, ours), addresses(peer.base, theirs), sizes)


def is_poison(block):
    return poison.of(memory.alias(block)) is not None


@contextlib.contextmanager
def reported(rule, match=None, *, unless=False):
    """The mistake, or with `unless` its fixed twin."""
    if unless:
        yield
        return
    with pytest.raises(npu.SanitizerError, match=match) as error:
        yield
    assert {each.rule for each in error.value.findings} == {rule}
    npu.torch_backend.install().sanitizer.clear()


def warned(device):
    """The messages of failed transfers, which must be all that was found."""
    found = device.findings
    device.sanitizer.clear()
    assert {each.rule for each in found} <= {"transfer.failed"}
    return " ".join(each.message for each in found)


twins = pytest.mark.parametrize("fixed", [False, True], ids=["mistake", "fixed"])
