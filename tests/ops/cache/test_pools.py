"""A pool's life across launches: writes in place, and what the sanitizer remembers of them."""

import re
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import found, mla

import sim_npu as npu
from sim_npu import testing
from sim_npu.ops import PagedCacheLoad, ReshapeAndCache
from sim_npu.tensor import cache_to_nz
from tests.cards import on_the_host

BLOCKS, WIDTHS = 16, (512, 64)
"""Enough blocks for the rotary cache too to be written by a donated program."""

both_layouts = pytest.mark.parametrize("nz", [False, True], ids=["nd", "nz"])


def normal(*shape):
    return np.float16(np.random.default_rng(shape).standard_normal(shape))


def cache_desc(width, nz):
    if nz:
        return npu.TensorDesc("float16", (BLOCKS, width // 16, 128, 16), "fractal_nz")
    return npu.TensorDesc("float16", (BLOCKS, 128, 1, width))


class Pool:
    """A latent and a rotary cache. Every launch goes through new handles, in either layout."""

    def __init__(self, device, caches=None):
        self.device = device
        self.allocated_at = re.escape(f"{__file__}:{sys._getframe().f_lineno + 1}")
        self.caches = caches or [device.empty(cache_desc(width, False)) for width in WIDTHS]

    def views(self, nz):
        pairs = zip(WIDTHS, self.caches, strict=True)
        return [npu.Tensor(cache_desc(width, nz), cache.buffer) for width, cache in pairs]

    def addresses(self):
        return [cache.buffer._array.unsafe_buffer_pointer() for cache in self.caches]

    def write(self, slots, nz, key=None):
        rows = [normal(len(slots), 1, width) for width in WIDTHS]
        inputs = [key or rows[0], rows[1], *self.views(nz), np.int32(slots)]
        params = ReshapeAndCache(kv_cache_cfg=2 * nz)
        npu.Operation(params, self.device)(*testing.to_device(params, inputs, self.device))
        return rows

    def attend(self, pages, length, nz):
        queries = [normal(1, 16, width) for width in WIDTHS]
        inputs = [*queries, *self.views(nz), np.int32([pages]), np.int32([length])]
        params = mla(cache_mode="nzcache" if nz else "krope_ctkv")
        (out,) = testing.launch(params, inputs, self.device)
        return out, params, inputs

    def load(self, pages, length, nz):
        shapes = [(length, width) if nz else (length, 1, width) for width in WIDTHS]
        rows = [self.device.zeros(npu.TensorDesc("float16", shape)) for shape in shapes]
        inputs = [*self.views(nz), np.int32([pages]), np.int32([length]), *rows]
        params = PagedCacheLoad(kv_cache_cfg="nz" if nz else "nd")
        inputs += [] if nz else [np.int32([0])]
        return npu.Operation(params, self.device)(*testing.to_device(params, inputs, self.device))


@both_layouts
def test_every_handle_sees_every_write(device, nz):
    pool, rng = (
        Pool(device, [device.zeros(cache_desc(w, nz)) for w in WIDTHS]),
        np.random.default_rng(0),
    )
    models = [np.zeros((BLOCKS, 128, 1, width), np.float16) for width in WIDTHS]
    for count in (1, 9, 16, 3):
        slots = rng.choice(BLOCKS * 128, count, replace=False)
        for cache, model, rows in zip(pool.caches, models, pool.write(slots, nz), strict=True):
            model[slots // 128, slots % 128] = rows
            np.testing.assert_array_equal(cache.numpy(), cache_to_nz(model) if nz else model)


@pytest.mark.parametrize("wrap", [np.array, jnp.array])
def test_a_users_arrays_outlive_later_writes(device, wrap):
    given = [wrap(normal(BLOCKS, 128, 1, width)) for width in WIDTHS]
    pool = Pool(device, [device.tensor(array) for array in given])
    held = [(given[0], normal(BLOCKS, 128, 1, 512))]
    for slot in range(3):
        cache = pool.caches[0]
        held += [(array, cache.numpy()) for array in (cache.jax(), cache.numpy())]
        pool.write([slot], False)
        assert (cache.numpy() != held[-1][1]).any()
    for array, expected in held:
        np.testing.assert_array_equal(array, expected)


@both_layouts
@pytest.mark.parametrize("start", ["empty", "zeros", "uploaded"])
def test_no_launch_moves_the_pool_after_its_first_write(device, nz, start):
    def allocate(desc):
        if start == "uploaded":
            return device.tensor(normal(*desc.shape), format=desc.format)
        return getattr(device, start)(desc)

    pool = Pool(device, [allocate(cache_desc(width, nz)) for width in WIDTHS])
    pool.write([0], nz)
    addresses = pool.addresses()
    for length in range(1, 5):
        pool.attend([0], length, nz)
        assert pool.addresses() == addresses
        pool.load([0], length, nz)
        pool.caches[0].numpy()
        pool.write([length], nz)
        assert pool.addresses() == addresses


@on_the_host
@both_layouts
def test_changing_token_counts_compile_few_programs(device, compilations, nz):
    pool = Pool(device)
    with compilations() as seen:
        for count in range(1, 65):
            pool.write(range(count), nz)
            pool.load([0], count, nz)
    assert len(seen) <= (7 if nz else 4)


@both_layouts
def test_attention_is_right_up_to_the_first_unwritten_slot(device, nz):
    pool = Pool(device)
    pool.write([*range(640, 768), 256, 257], nz)
    out, params, inputs = pool.attend([5, 2], 130, nz)
    testing.assert_close(out, testing.reference(params, inputs)[0])
    where = rf"position 130 \(slot 258 in block 2\) is uninitialised.*{pool.allocated_at}"
    with found("cache.unwritten-slot", match=where):
        pool.attend([5, 2], 131, nz)


@both_layouts
def test_of_two_tokens_in_one_slot_the_last_is_kept(nz):
    pool = Pool(npu.Device())
    key, _ = pool.write([0, 1, 0], nz)
    assert [(f.rule, f.severity) for f in pool.device.findings] == [
        ("cache.repeated-slot", "warning")
    ]
    np.testing.assert_array_equal(pool.load([0], 2, nz)[0].numpy().ravel(), key[[2, 1]].ravel())


@both_layouts
@pytest.mark.parametrize("read", [Pool.attend, Pool.load])
@pytest.mark.parametrize("length", [3, 128])
def test_a_page_read_in_the_other_layout_is_found(device, nz, read, length):
    pool = Pool(device)
    pool.write(range(length), nz)
    read(pool, [0], length, nz)
    message = "as NZ and is read as ND" if nz else "as ND and is read as NZ"
    with found("cache.layout", match=message):
        read(pool, [0], length, not nz)


@both_layouts
def test_uploaded_data_is_written_in_no_particular_layout(device, nz):
    pool = Pool(device)
    pool.write(range(128), not nz)
    for cache in pool.caches:
        device.copy(cache, normal(*cache.shape))
    pool.write([128], not nz)
    assert np.isfinite(pool.attend([0, 2], 200, nz)[0]).all()


@both_layouts
@pytest.mark.parametrize("same_layout", [True, False])
def test_a_recycled_page_is_silent(device, nz, same_layout):
    pool = Pool(device)
    pool.write(range(100), nz == same_layout)
    pool.write(range(5), nz)
    assert np.isfinite(pool.attend([0], 5, nz)[0]).all()


@both_layouts
def test_poison_flows_through_the_cache_until_it_is_attended(device, nz):
    pool = Pool(device)
    key, line = device.empty(npu.TensorDesc("float16", (4, 1, 512))), sys._getframe().f_lineno
    device.copy(key, normal(3, 1, 512))
    pool.write(range(4), nz, key)
    loaded, _ = pool.load([0], 4, nz)
    pool.write(range(128, 132), nz, npu.Tensor(key.desc, loaded.buffer))
    for page in (0, 1):
        pool.attend([page], 3, nz)
        with found("cache.unwritten-slot", match=f"position 3 .*written from.*py:{line}"):
            pool.attend([page], 4, nz)
    with found("cache.unwritten-slot", match=pool.allocated_at):
        pool.attend([2], 1, nz)
    pool.write([3], nz)
    pool.attend([0], 4, nz)
