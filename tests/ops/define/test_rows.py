import numpy as np
import pytest

from sim_npu.ops.define.rows import map_rows


def sizes_seen(counts, width):
    """Maps a kernel that needs no compiling, and checks that every row comes back in its place."""
    sizes = set()

    def kernel(x, absent, offset):
        assert absent is None
        sizes.add(x.shape[0])
        return x, x.array[:, 0] + offset

    for count in counts:
        x = np.broadcast_to(np.arange(count, dtype=np.int32)[:, None], (count, width))
        same, shifted = map_rows(kernel, [x, None], 7)
        np.testing.assert_array_equal(same, x, strict=True)
        np.testing.assert_array_equal(shifted, np.arange(count) + 7)
    return sizes


def test_any_row_count_takes_one_of_four_shapes():
    assert sizes_seen([*range(1, 3000, 13), 1024, 1025], 2) == {16, 64, 256, 1024}


@pytest.mark.parametrize(("width", "rows"), [(1 << 21, {2, 1}), (1 << 22, {1})])
def test_very_wide_rows_are_hardly_padded(width, rows):
    assert sizes_seen([3], width) == rows
