"""Rows that the allocator has taken back are poison until they are written again."""

import numpy as np
import pytest
from helpers import found, mla

import sim_npu as npu
from sim_npu.serving import PageAllocator
from sim_npu.tensor import nz_shape


class Layer:
    """Caches zeros, and attends to them."""

    def __init__(self, device, pages, nz=False):
        self.device, self.pages = device, pages
        shapes = [nz_shape((4, 128, n), "float16") if nz else (4, 128, 1, n) for n in (512, 64)]
        format = "fractal_nz" if nz else "nd"
        self.pools = [device.empty(npu.TensorDesc("float16", x, format)) for x in shapes]
        config = "k_cache_v_cache_nz" if nz else "k_cache_v_cache"
        self.store = npu.Operation(npu.ops.ReshapeAndCache(kv_cache_cfg=config), device)
        self.op = npu.Operation(mla(cache_mode="nzcache" if nz else "krope_ctkv"), device)

    def rows(self, *shape):
        return [self.device.tensor(np.zeros((*shape, n), np.float16)) for n in (512, 64)]

    def write(self, slots):
        self.store(*self.rows(len(slots), 1), *self.pools, self.device.tensor(slots))

    def attend(self, name):
        table, lengths = self.pages.block_tables([name]), self.pages.lengths([name])
        query = self.rows(1, self.op.params.head_num)
        return self.op(*query, *self.pools, self.device.tensor(table), npu.host_tensor(lengths))


@pytest.mark.parametrize("nz", [False, True])
def test_a_reused_page_must_be_written_again(device, nz):
    pages = PageAllocator(4)
    layers, slots = [Layer(device, pages, nz) for _ in range(2)], pages.allocate("a", 200)
    for layer in layers:
        layer.write(slots)
    pages.free("a")
    slots = pages.allocate("b", 140)
    for layer in layers:
        layer.write(slots[:-1])
        with pytest.raises(npu.SanitizerError, match=r"position 139 .* is stale"):
            layer.attend("b")
        layer.write(slots[-1:])
        assert not layer.attend("b")[0].numpy().any()


def test_rejected_drafts_are_stale_and_shared_pages_are_not(device):
    layer = Layer(device, pages := PageAllocator(4))
    layer.write(pages.allocate("a", 130))
    pages.fork("a", "b")
    layer.write(pages.append("b", 4))
    pages.free("a")
    pages.truncate("b", 129)
    layer.attend("b")
    pages.append("b")
    with found("cache.unwritten-slot"):
        layer.attend("b")


def test_an_allocator_spares_the_pools_of_its_twin(device):
    one, two = (Layer(device, PageAllocator(4)) for _ in range(2))
    slots = [layer.pages.allocate("a", 10) for layer in (one, two)]
    one.write(slots[0]), two.write(slots[1])
    one.pages.free("a")
    two.attend("a")
    assert device.findings == []


def test_an_earlier_allocator_hides_nothing(device):
    earlier = Layer(device, PageAllocator(4))
    earlier.write(earlier.pages.allocate("a", 10))
    layer = Layer(device, pages := PageAllocator(4))
    layer.write(pages.allocate("a", 10))
    pages.free("a")
    earlier.attend("a")
    pages.allocate("b", 10)
    with found("cache.unwritten-slot"):
        layer.attend("b")


def test_attention_that_was_queued_before_the_free_is_sound(device):
    layer, ready = Layer(device, pages := PageAllocator(4)), npu.Event(external=True)
    layer.write(pages.allocate("a", 10))
    inputs = *layer.rows(1, layer.op.params.head_num), *layer.pools, device.tensor(np.int32([[0]]))
    with device.stream() as stream:
        stream.wait_stream(device.default_stream)
        ready.wait(stream)
        (out,) = layer.op(*inputs, npu.host_tensor([10]))
    pages.free("a")
    ready.record(device.default_stream)
    device.synchronize()
    assert not out.numpy().any() and device.findings == []
