"""Poison that a kernel loads reaches what it stores, and is an error in an address or a branch."""

import pytest

import sim_npu as npu
from tests.helpers import found

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

from tests.torch_backend.test_poison import marks, padded  # noqa: E402


@triton.jit
def by_row(x, out, HOW: tl.constexpr):
    rows, columns = tl.arange(0, 3)[:, None], tl.arange(0, 4)[None, :]
    at = rows * 4 + columns
    y = tl.load(x + at)
    if HOW == "arithmetic":
        y = (y + 1) * 2 - y
    elif HOW == "test":
        y = y > 0
    elif HOW == "sum":
        y = tl.sum(y, 1)[:, None] + columns
    elif HOW == "maximum":
        y = tl.max(y, 1, keep_dims=True) + columns
    elif HOW == "scan":
        y = tl.cumsum(y, 0)
    elif HOW == "moved":
        y = tl.reshape(tl.split(tl.join(y.T, y.T))[1].T, (12,)).reshape(3, 4)
    elif HOW == "product":
        y = tl.dot(y.to(tl.float32), tl.full((4, 4), 1, tl.float32))
    elif HOW == "library":
        y = tl.extra.cann.libdevice.tanh(y.to(tl.float32))
    elif HOW == "slice":
        part = tl.extract_slice(y, [1, 0], [2, 4], [1, 1])
        y = tl.insert_slice(tl.zeros_like(y), part, [1, 0], [2, 4], [1, 1])
    elif HOW == "other":
        y = tl.load(x + columns + rows * 0, mask=rows < 2, other=y)
    elif HOW == "through memory":
        tl.store(out + at, y)
        y = tl.load(out + at)
    elif HOW == "atomic":
        tl.store(out + at, 0)
        tl.atomic_add(out + at, y)
        y = tl.atomic_add(out + at, tl.zeros_like(y))
    elif HOW == "discarded":
        y = tl.sum(tl.where(rows < 2, y, 0), 0)[None, :] + rows
    elif HOW == "masked":
        y = (y > 0) & (rows < 2)
    elif HOW == "position":
        y = tl.argmax(y, 1)[:, None] + columns
    elif HOW == "written first":
        tl.store(x + at, 1)
        y = tl.load(x + at)
    tl.store(out + at, y)


SPOILED = (
    *("copy", "arithmetic", "test", "sum", "maximum", "scan", "moved", "product", "library"),
    *("slice", "other", "through memory", "atomic"),
)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
@pytest.mark.parametrize("how", [*SPOILED, "discarded", "masked", "position", "written first"])
def test_padding_poisons_only_what_depends_on_it(how, dtype):
    by_row[(1,)](x := padded(dtype), out := torch.empty_like(x), how)
    assert marks(out).tolist() == [[False] * 4] * 2 + [[how in SPOILED] * 4]
    by_row[(1,)](x.fill_(1), out, how)
    assert not marks(out).any()


@triton.jit
def pick(x, index, out, count, HOW: tl.constexpr):
    lanes = tl.arange(0, 4)
    at = tl.load(index + lanes)
    if HOW == "load":
        tl.store(out + lanes, tl.load(x + 4 + at, mask=lanes < count))
    elif HOW == "store":
        tl.store(out + 4 + at, 4 + at, mask=lanes < count)
    elif HOW == "bounded":
        tl.store(out + lanes, tl.load(x + tl.minimum(tl.maximum(at, 0), 7)))
    else:
        for _ in range(tl.load(index + count - 1)):
            tl.store(out + 5, 5)


@pytest.mark.parametrize("how", ["load", "store", "loop"])
def test_poison_in_the_address_of_an_active_lane_is_an_error(how):
    x, out = torch.arange(8.0).npu(), torch.zeros(8).npu()
    index = torch.empty(4, dtype=torch.int32, device="npu")
    index[:3] = 1
    pick[(1,)](x, index, out, 3, how)
    assert out.max() == 5
    with found("memory.poisoned-index", match=f"pick .* at {__file__}.* allocated at {__file__}"):
        pick[(1,)](x, index, out, 4, how)
    assert out[3] == 0
    pick[(1,)](x, index, out, 4, "bounded")
    assert out[:4].tolist() == [1, 1, 1, 0]


@triton.jit
def steer(x, out, HOW: tl.constexpr):
    value = tl.load(x)
    if HOW == "if":
        if value > 0:
            tl.store(out, 1)
    elif HOW == "return":
        if value <= 0:
            return
        tl.store(out, 1)
    elif HOW == "while":
        rounds = 0
        while (rounds < 1) & (value > 0):
            tl.store(out, 1)
            rounds += 1
    elif HOW == "carried":
        total = 0
        for _ in range(2):
            if total > 0:
                tl.store(out, 1)
            total += value
    elif HOW == "mask":
        tl.store(out, 1, mask=value > 0)
    else:
        tl.atomic_add(out, 1, mask=value > 0)


@pytest.mark.parametrize("how", ["if", "return", "while", "carried", "mask", "atomic"])
def test_poison_in_a_branch_or_in_the_mask_of_a_store_is_an_error(how):
    x, out = torch.empty(1, dtype=torch.int32, device="npu"), torch.zeros(1).npu()
    with found("memory.poisoned-index", match=f"steer .* at {__file__}.* allocated at {__file__}"):
        steer[(1,)](x, out, how)
    steer[(1,)](x.fill_(1), out.zero_(), how)
    assert out.item() == 1


def test_a_load_takes_each_lane_that_a_poisoned_mask_might_let_through():
    @triton.jit
    def prefix(x, length, out):
        lanes = tl.arange(0, 256)
        tl.store(out + lanes, tl.load(x + lanes, mask=lanes < tl.load(length)))

    length, out = torch.empty(1, dtype=torch.int32, device="npu"), torch.zeros(256).npu()
    prefix[(1,)](out.clone(), length, out)
    assert marks(out).all()
    with pytest.raises(npu.SanitizerError, match=r"triton\.stray-load"):
        prefix[(1,)](torch.zeros(8).npu(), length, out)


@triton.jit
def bound(short, table, out, HOW: tl.constexpr, GUARDED: tl.constexpr):
    lanes = tl.arange(0, 8)
    x = tl.load(short + lanes)
    real = (lanes < 5) | (not GUARDED)
    index = tl.minimum(tl.maximum(x, 0), 7)
    if HOW == "position":
        tl.store(out, tl.argmax(tl.where(real, x, -1), 0))
    elif HOW == "count":
        tl.store(out, tl.sum(tl.where(real & (x > 0), 1, 0)))
    elif HOW == "bits":
        tl.store(out, tl.sum((x & 15) * real))
    elif HOW == "lookup":
        tl.store(out + lanes, tl.load(table + index), mask=real)
    else:
        tl.store(out + index, 1, mask=real)


@pytest.mark.parametrize("how", ["position", "count", "bits", "lookup", "address"])
def test_unlike_poison_a_stray_value_is_not_forgiven_for_being_bounded(how):
    short, table = torch.arange(5).npu(), torch.arange(8).npu()
    bound[(1,)](short, table, table.clone(), how, GUARDED=True)
    with found("triton.stray-value", match="loads 3 elements"):
        bound[(1,)](short, table, table.clone(), how, GUARDED=False)


@triton.jit
def even_rows(cache):
    tl.store(cache + 16 * tl.program_id(0) + tl.arange(0, 8), 1.0)


def test_a_race_on_any_of_many_scattered_rows_is_reported(device):
    cache, side = torch.zeros(80, 8).npu(), torch.npu.Stream()
    with side:
        even_rows[(40,)](cache)
    for row in range(1, 80, 2):
        cache[row].sum()
    for row in range(0, 80, 2):
        with pytest.raises(npu.SanitizerError, match=r"stream\.race"):
            cache[row].sum()
