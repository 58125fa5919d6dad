"""The FRACTAL_NZ layout, against its element-offset formula."""

import math

import ml_dtypes
import numpy as np
import pytest

from sim_npu.tensor import cache_from_nz, cache_to_nz, from_nz, nz_shape, nz_strip, to_nz

STRIPS = [(np.float16, 16), (ml_dtypes.bfloat16, 16), (np.int8, 32)]


def nonzero(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(1, 128, shape).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "shape", "offset"),
    [("float16", (1, 3, 32, 16), 1299), ("int8", (1, 2, 32, 32), 1571)],
)
def test_one_element(dtype, shape, offset):
    matrix = np.zeros((20, 40), dtype)
    matrix[17, 35] = 1
    assert to_nz(matrix).shape == nz_shape((20, 40), dtype) == shape
    assert np.flatnonzero(to_nz(matrix)).tolist() == [offset]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("dtype", "strip"), STRIPS)
def test_every_element_lands_on_its_offset_and_comes_back(dtype, strip, seed):
    rng = np.random.default_rng(seed)
    rows, columns = rng.integers(1, 70, 2)
    nd = nonzero((*rng.integers(1, 4, seed % 3), rows, columns), dtype, seed)
    matrices = nd.reshape(-1, rows, columns)
    strips, height = math.ceil(columns / strip), math.ceil(rows / 16) * 16
    want = np.zeros((len(matrices), strips, height, strip), dtype)
    b, m, n = np.indices(matrices.shape)
    want.reshape(-1)[((b * strips + n // strip) * height + m) * strip + n % strip] = matrices

    assert nz_strip(dtype) == strip
    np.testing.assert_array_equal(to_nz(nd), want, strict=True)
    for form in want, want.reshape(-1, strips, height // 16, 16, strip):
        np.testing.assert_array_equal(from_nz(form, rows, columns), matrices, strict=True)
    assert from_nz(want).shape == (len(matrices), height, strips * strip)


def test_bits_survive_and_memory_is_not_shared():
    nd = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(1, -1, 16)
    nz = to_nz(nd)
    back = from_nz(nz)
    assert back.tobytes() == nd.tobytes()
    assert not np.shares_memory(nd, nz) and not np.shares_memory(nz, back)


@pytest.mark.parametrize(
    ("dtype", "heads", "width", "shape"),
    [
        ("float16", 1, 512, (3, 32, 128, 16)),
        ("int8", 1, 512, (3, 16, 128, 32)),
        ("float16", 1, 64, (3, 4, 128, 16)),
        ("float16", 2, 64, (3, 8, 128, 16)),
    ],
)
def test_paged_caches(dtype, heads, width, shape):
    cache = nonzero((3, 128, heads, width), dtype)
    nz = cache_to_nz(cache)
    assert nz.shape == shape
    np.testing.assert_array_equal(nz[2, 1, 5], cache[2, 5, 0, shape[3] : 2 * shape[3]])
    np.testing.assert_array_equal(cache_from_nz(nz, heads), cache, strict=True)


def test_a_padded_cache_comes_back():
    cache = nonzero((3, 5, 2, 12), "float16")
    back = cache_from_nz(cache_to_nz(cache), 2, block_size=5, width=12)
    np.testing.assert_array_equal(back, cache, strict=True)


NZ = np.zeros((1, 2, 16, 16), np.float16)


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (to_nz, [np.zeros((4, 4), np.float32)], "float16, bf16 and int8, got float"),
        (to_nz, [np.zeros(4, np.int8)], "needs a matrix"),
        (nz_shape, [(-1, 16), "int8"], "needs a matrix"),
        (from_nz, [NZ[0]], "rank 4"),
        (from_nz, [NZ, 17, 32], "Cannot crop"),
        (from_nz, [NZ, 16, 33], "Cannot crop"),
        (from_nz, [NZ, -1, 32], "Cannot crop"),
        (cache_to_nz, [NZ[0]], "rank 4"),
        (cache_from_nz, [NZ, 3], "32 columns into 3 heads"),
        (cache_from_nz, [NZ, 0], "32 columns into 0 heads"),
    ],
)
def test_bad_input_is_refused(function, args, message):
    with pytest.raises(ValueError, match=message):
        function(*args)
