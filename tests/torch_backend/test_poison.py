"""Poison follows PyTorch's operators into the results that depend on it, and no others."""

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
    "repeat": lambda x: x.repeat(2, 1, 2, 1, 3),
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


def marks(x):
    """Which of its elements the sanitizer takes for poison."""
    if x.is_cpu or not x.numel():
        return torch.zeros(x.shape, dtype=torch.bool)
    storage = x.untyped_storage()
    at = torch.arange(storage.nbytes() // x.itemsize).numpy()
    flags = storage.allocation.buffer.shadow.read(x.itemsize, at) & Mark.POISON.value != 0
    return torch.from_numpy(flags).as_strided(x.shape, x.stride(), x.storage_offset())


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_poison_is_where_nan_is(device, name, captured, shortcut):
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


def padded(dtype):
    """Two real rows, and one of padding."""
    x = torch.empty(3, 4, dtype=dtype, device="npu")
    x[:2] = 1
    return x


def like(x, *shape):
    return torch.ones(shape, dtype=x.dtype, device=x.device)


def fresh(x, *shape):
    return torch.empty(shape, dtype=x.dtype, device=x.device)


BY_ROW = {
    "sum": lambda x: x.sum(1),
    "sum of a test": lambda x: (x > 0).sum(-1, keepdim=True),
    "sum into out": lambda x: torch.sum(x, 1, dtype=x.dtype, out=fresh(x, 3)),
    "sum into an out that grows": lambda x: torch.sum(x, 1, dtype=x.dtype, out=fresh(x, 0)),
    "any": lambda x: x.any(1),
    "scan": lambda x: x.cumsum(0),
    "scan in place": lambda x: x.cumsum_(1),
    "running maximum": lambda x: x.cummax(1).values,
    "maximum": lambda x: x.max(1).values,
    "second result": lambda x: x.aminmax(dim=1).max,
    "sort": lambda x: x.sort().values,
    "top": lambda x: x.topk(2).values,
    "product": lambda x: x.half() @ like(x, 4, 2).half(),
    "product of int8": lambda x: torch._int_mm(x.to(torch.int8), like(x, 4, 8).to(torch.int8)),
    "added to": lambda x: ones(x, 3, 2).addmm_(x.float(), ones(x, 4, 2)),
    "norm of a cast": lambda x: torch.nn.functional.layer_norm(x.float(), [4]),
    "softmax of a test": lambda x: (x == 1).half().softmax(1),
    "narrow integers": lambda x: x.to(torch.uint8) + 1,
    "a zero that it makes": lambda x: (x + 1) * 2,
    "test in place": lambda x: x.eq_(1),
    "list": lambda x: torch._foreach_add([like(x, 2), x], 1)[1],
    "cat": lambda x: torch.cat([like(x, 2, 4), x[2:]]),
    "search": lambda x: torch.searchsorted(like(x, 5), x),
    "rows added": lambda x: like(x, 3, 4).index_add_(0, at(x, 2, 2), x[1:].flip(0)),
    "added to rows": lambda x: x.index_add_(0, at(x, 2, 0), like(x, 2, 4)),
    "accumulated": lambda x: x.index_put_([at(x, 2)], like(x, 4), accumulate=True),
    "scattered sum": lambda x: x.scatter_add(0, at(x, [2, 2, 2, 2]), like(x, 1, 4)),
    "put": lambda x: like(x, 3, 1).put_(at(x, [2], [0]), x[1:, 0].flip(0)),
    "take": lambda x: x.take(at(x, 0, 5, -1)),
    "fill": lambda x: torch.stack([like(x, 2), like(x, 2), like(x, 2).fill_(x[2, 0])]),
}
CLEAN = {
    "like it": torch.zeros_like,
    "random fill": lambda x: x.random_(3),
    "overwritten": lambda x: torch.add(like(x, 3, 4), 1, out=x),
    "ignored": lambda x: torch.addmm(x.float(), ones(x, 3, 2), ones(x, 2, 4), beta=0),
    "masked out": lambda x: x.masked_fill(at(x, [False], [False], [True]), 0).sum(0),
    "masked test": lambda x: (x > 0) & at(x, [True], [True], [False]),
    "cut off": lambda x: x.triu(2),
    "replaced": lambda x: x.scatter_reduce(
        0, at(x, [2] * 4), like(x, 1, 4), "sum", include_self=False
    ),
    "position": lambda x: x.argmax(1),
    "positions of a sort": lambda x: x.sort().indices,
    "positions of the top": lambda x: x.topk(2).indices,
    "positions of a running maximum": lambda x: x.cummax(1).indices,
}


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
@pytest.mark.parametrize("name", BY_ROW)
def test_padding_poisons_its_own_row_and_no_other(device, name, dtype, shortcut):
    device.sanitizer.mode = "raise"
    found = marks(BY_ROW[name](padded(dtype)))
    assert found[2].all() and not found[:2].any()
    assert not marks(BY_ROW[name](padded(dtype).fill_(1))).any()


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
@pytest.mark.parametrize("name", CLEAN)
def test_what_is_valid_whatever_the_padding_holds_is_clean(device, name, dtype):
    device.sanitizer.mode = "raise"
    assert not marks(CLEAN[name](padded(dtype))).any()


def test_an_integer_that_is_not_bounded_is_poison():
    slots = torch.empty(4, dtype=torch.int32, device="npu")
    for wrong in (slots.clamp(max=3), 4 % slots, slots * slots, slots.float().exp().int(), ~slots):
        assert marks(wrong).all()
    assert marks(torch.empty(4, device="npu").clamp(0, 3).long()).all()  # NaN passes a clamp.
