"""Shadow memory and row access, against models that keep every byte."""

from functools import partial

import numpy as np
import pytest

from sim_npu.tensor import Buffer
from sim_npu.tensor.borrowed import BorrowedBuffer
from sim_npu.tensor.extent import Extent
from sim_npu.tensor.shadow import Mark, Shadow, ShadowWindow
from sim_npu.tensor.spaced import SpacedBuffer
from sim_npu.tensor.sparse_shadow import SparseShadow


def some_units(rng, nbytes):
    unit = int(rng.choice([size for size in (1, 2, 3, 4, 8, 12, 32, 48, nbytes) if size <= nbytes]))
    count = nbytes // unit
    return unit, rng.choice(count, rng.integers(min(count, 6) + 1), replace=False)


def as_units(model, unit):
    return model[: len(model) // unit * unit].reshape(-1, unit)


KINDS = pytest.mark.parametrize("kind", [Shadow, partial(SparseShadow, page=16)])


@KINDS
@pytest.mark.parametrize("seed", range(40))
def test_a_shadow_agrees_with_a_mark_for_every_byte(seed, kind):
    rng = np.random.default_rng(seed)
    starts = [(int(rng.choice([7, 96, 100, 384])), Mark(int(rng.integers(2)))) for _ in range(2)]
    pairs = [(kind(size, mark), np.full(size, mark, np.uint8)) for size, mark in starts]
    for _ in range(60):
        (shadow, model), (other, other_model) = pairs[:: rng.choice([1, -1])]
        mark, size = int(rng.choice([0, 0, 1, 2, 3, 4])), int(rng.integers(1, len(model) + 9))
        unit, at = some_units(rng, len(model))
        match rng.integers(6):
            case 0:
                shadow.fill(mark)
                model[:] = mark
            case 1:
                shadow.fill_range(0, size, mark)
                model[:size] = mark
            case 2:
                shadow.copy_from(other, size)
                size = min(size, len(model), len(other_model))
                model[:size] = other_model[:size]
            case 3:
                shadow.write(unit, at, mark)
                as_units(model, unit)[at] = mark
            case _:
                marks = rng.integers(0, 6, len(at))
                shadow.write(unit, at, marks)
                as_units(model, unit)[at] = marks[:, None]
        unit, _ = some_units(rng, len(model))
        expected = np.bitwise_or.reduce(as_units(model, unit), axis=1)
        np.testing.assert_array_equal(shadow.read(unit, np.arange(len(expected))), expected)
        assert not np.bitwise_or.reduce(model) & ~np.uint8(shadow.may_hold)


@KINDS
@pytest.mark.parametrize("seed", range(20))
def test_windows_agree_with_a_mark_for_every_byte(seed, kind):
    rng = np.random.default_rng(seed)
    whole, model = kind(390, Mark.POISON), np.full(390, Mark.POISON, np.uint8)
    step = int(rng.choice([1, 4, 16]))
    for _ in range(60):
        start, stop = step * np.sort(rng.choice(390 // step + 1, 2, replace=False))
        window, part = ShadowWindow(whole, int(start), int(stop - start)), model[start:stop]
        unit, at = some_units(rng, len(part))
        expected = np.bitwise_or.reduce(as_units(part, unit)[at], axis=1)
        np.testing.assert_array_equal(window.read(unit, at), expected)
        if rng.integers(3):
            marks = rng.integers(0, 6, len(at))
            window.write(unit, at, marks)
            as_units(part, unit)[at] = marks[:, None]
        else:
            part[:] = mark = int(rng.integers(3))
            window.fill(mark)
    np.testing.assert_array_equal(whole.read(1, np.arange(390)), model)


@pytest.mark.parametrize("pool", [False, True])
@pytest.mark.parametrize("nbytes", [960, 1000, 1 << 18, (1 << 18) + 2])
def test_rows_agree_with_a_plain_array_under_changing_views(nbytes, pool):
    rng = np.random.default_rng(0)
    buffer, model = Buffer(nbytes), np.full(nbytes, 0xFF, np.uint8)
    for name, width in [("float16", 16), ("int8", 32), ("int64", 8), ("float16", 16)]:
        dtype = np.dtype(name)
        rows = as_units(model, width * dtype.itemsize)
        at, elsewhere = rng.choice(len(rows), (2, 5), replace=False)
        rows[at] = rng.integers(0, 256, rows[at].shape)
        buffer.write_rows(at, rows[at].view(dtype), pool=pool)
        for where in (at, elsewhere):
            assert buffer.read_rows(where, width, dtype).tobytes() == rows[where].tobytes()
        assert buffer.peek(model.dtype, model.shape).tobytes() == model.tobytes()


@KINDS
@pytest.mark.parametrize("seed", range(5))
def test_blocks_that_lie_apart_agree_with_a_mark_for_every_byte(seed, kind):
    rng, offset, blocks, size, pitch = np.random.default_rng(seed), 6 * seed, 5, 24, 40 + seed
    whole, model = BorrowedBuffer.of(np.zeros(256, np.uint8)), np.full(256, Mark.POISON, np.uint8)
    whole.shadow = kind(256, Mark.POISON)
    span = whole.part(Extent(offset, (blocks - 1) * pitch + size))
    shadow = SpacedBuffer(span, blocks, size, pitch).shadow
    places = offset + np.add.outer(np.arange(blocks) * pitch, np.arange(size))
    for unit in rng.choice([2, 3, 8, 12, size], 20).tolist():
        rows = places.reshape(-1, unit)
        at, marks = rng.choice(len(rows), 3, replace=False), rng.integers(0, 6, 3)
        expected = np.bitwise_or.reduce(model[rows], axis=1)
        np.testing.assert_array_equal(shadow.read(unit, np.arange(len(rows))), expected)
        shadow.write(unit, at, marks)
        model[rows[at]] = marks[:, None]
    np.testing.assert_array_equal(whole.shadow.read(1, np.arange(256)), model)
