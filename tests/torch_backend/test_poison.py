"""Poison follows PyTorch's operators exactly as NaN does."""

import pytest

from sim_npu.tensor.shadow import Mark

torch = pytest.importorskip("torch")


def at(x, *values):
    return torch.tensor(values, device=x.device)


def ones(x, *shape):
    return torch.ones(shape, device=x.device)


CASES = {
    "clone": lambda x: x.clone(),
    "transposed cast": lambda x: x.permute(2, 0, 1).half().contiguous(),
    "strided copy": lambda x: x.new_zeros(6, 5, 16)[..., 1::2].copy_(x),
    "broadcast copy": lambda x: x.new_zeros(6, 5, 8).copy_(x[:, 1:2]),
    "cat": lambda x: torch.cat([x, ones(x, 6, 2, 8), x[:, 1:]], 1),
    "stack": lambda x: torch.stack([x[0], x[1]], -1),
    "flip": lambda x: x.flip(0, 2).roll(1, 1),
    "pad": lambda x: torch.nn.functional.pad(x, (1, -2, 2, 0), value=5),
    "arithmetic": lambda x: (x[:, :1] * 2 + x).exp(),
    "in place": lambda x: x[:, 1:3].add_(1),
    "cleaned": lambda x: x.nan_to_num(),
    "where": lambda x: torch.where(at(x, True, False, True, True, False)[:, None], x, 0),
    "masked": lambda x: x.masked_fill_(torch.arange(8, device=x.device) > 5, 0),
    "strided fill": lambda x: x[::2, :, 3:5].fill_(1),
    "rows": lambda x: x[at(x, 1, -1, 1)],
    "apart": lambda x: x[at(x, 1, 0), :, at(x, 2, 3)],
    "inner": lambda x: x[:, at(x, [1], [4]), at(x, 2, 3, 7)],
    "select": lambda x: x.index_select(1, at(x, 4, 1)),
    "gather": lambda x: x.gather(2, at(x, 7, 0, 2).expand(3, 2, 3)),
    "put": lambda x: x.index_put_([at(x, 0, 3), at(x, 2, 4)], ones(x, 8)),
    "put poison": lambda x: x.new_zeros(9, 5, 8).index_put_([at(x, 8, 3)], x[:2]),
    "put by mask": lambda x: x.index_put_([torch.arange(6, device=x.device) < 2], ones(x, 1)),
    "index copy": lambda x: x.index_copy(1, at(x, 3, 0), x[:, :2]),
    "index fill": lambda x: x.index_fill_(2, at(x, 5), 1),
    "scatter": lambda x: x.scatter_(0, at(x, 4, 2).view(2, 1, 1).expand(2, 3, 4), x.clone()),
}


def poisoned(x):
    """Which elements of the whole storage the sanitizer takes for poison, and which are NaN."""
    storage = x.untyped_storage()
    whole = x.as_strided((storage.nbytes() // x.itemsize,), (1,), 0)
    marks = storage.allocation.buffer.shadow.read(x.itemsize, torch.arange(len(whole)).numpy())
    return torch.from_numpy(marks & Mark.POISON.value != 0), whole.cpu().isnan()


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_poison_is_where_nan_is(device, name, captured):
    x = torch.empty(6, 5, 8, device="npu")
    x[1], x[:, 1, ::2], x[4:, :, 7] = 1, 2, 3
    if captured:
        with torch.npu.graph(graph := torch.npu.NPUGraph(), capture_error_mode="relaxed"):
            device.sanitizer.mode = "warn"  # Indices made here are dropped before the replay.
            result = CASES[name](x)
        graph.replay()
    else:
        result = CASES[name](x)
    marks, nans = poisoned(result)
    assert torch.equal(marks, nans) and nans.any() == (name != "cleaned") and not nans.all()


def test_any_size():
    x = torch.empty(9, 1 << 20, device="npu")
    x[at(x, 2, 7), 5:] = 1
    assert torch.equal(*poisoned(torch.cat([x[:3], x[7:]]).clone() * 2))


def test_an_integer_that_is_bounded_or_masked_is_clean():
    slots = torch.empty(4, dtype=torch.int32, device="npu")
    assert poisoned(slots + 5)[0].all()
    for valid in (slots.clamp(0, 3), slots % 4, slots * 0, torch.where(slots < 0, 1, 2)):
        assert not poisoned(valid)[0].any()
