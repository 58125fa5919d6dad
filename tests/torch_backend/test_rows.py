"""Two streams may share a cache in no set order, as long as their rows do not meet."""

import itertools
from contextlib import nullcontext

import pytest

import sim_npu as npu
from tests.helpers import found

torch = pytest.importorskip("torch")
npu.torch_backend.install()

import torch_npu  # noqa: E402

ROWS, WIDTH = 6, 4


def ints(values, like, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=like.device)


def grid(x, row):
    return ints([[row, row]], x)


def mask(x, row):
    return torch.arange(ROWS, device=x.device) == row


WRITES = {
    "index_copy_": lambda x, row: x.index_copy_(0, ints([row], x), -x.new_ones(1, WIDTH)),
    "index_fill_": lambda x, row: x.index_fill_(-1, ints([row], x), -1),
    "index_add_": lambda x, row: x.index_add_(0, ints([row], x), x.new_ones(1, WIDTH)),
    "index_put_": lambda x, row: x.index_put_(
        [ints([row - ROWS], x), ints([3], x)], -x.new_ones(1)
    ),
    "by a mask": lambda x, row: x.index_put_([mask(x, row)], -x.new_ones(WIDTH)),
    "scatter_": lambda x, row: x.scatter_(0, grid(x, row), -1),
    "put_": lambda x, row: x.put_(ints([row * WIDTH + 1], x), -x.new_ones(1)),
    "scatter_add_": lambda x, row: x.scatter_add_(0, grid(x, row), x.new_ones(1, 2)),
    "accumulating": lambda x, row: x.index_put_([ints([row], x)], x.new_ones(1), accumulate=True),
    "columns": lambda x, row: x.__setitem__(
        (slice(row, row + 1), ints([row], x)), x.new_full([1], -1)
    ),
    "a slice": lambda x, row: x[row, 2:].fill_(-1),
}
READS = {
    "index_select": lambda x, row: x.index_select(0, ints([row], x)),
    "index": lambda x, row: x[:, ints([row], x)],
    "gather": lambda x, row: x.gather(0, grid(x, row)),
    "take": lambda x, row: x.take(ints([row * WIDTH + 3], x)),
    "embedding": lambda x, row: torch.nn.functional.embedding(ints([row], x), x),
    "select into out": lambda x, row: torch.index_select(x, 0, ints([row], x), out=x.new_ones(0)),
    "gather into out": lambda x, row: torch.gather(x, 0, grid(x, row), out=x.new_ones(1, 2)),
    "take_along_dim": lambda x, row: x.take_along_dim(ints([[row]], x), 0),
    "embedding_bag": lambda x, row: torch.nn.functional.embedding_bag(ints([[row]], x), x),
    "a blocking copy": lambda x, row: x[row].cpu(),
}
LAYOUTS = {
    "plain": lambda whole: whole[: ROWS * WIDTH].view(ROWS, WIDTH),
    "strided": lambda whole: whole[3:].as_strided((ROWS, WIDTH), (2, 2 * ROWS + 1)),
}


def touched(name, layout, row):
    """Every element holds its own address, so the CPU shows which are used."""
    before = torch.arange(64.0)
    result = (WRITES | READS)[name](LAYOUTS[layout](after := before.clone()), row)
    return set((result if name in READS else before[after != before]).flatten().tolist())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", WRITES | READS)
def test_a_race_is_reported_if_and_only_if_elements_are_shared(name, layout):
    outcomes = set()
    for other, row, swap in itertools.product(["index_copy_", "scatter_"], [1, 3], [False, True]):
        steps = [(other, 1), (name, row)][:: -1 if swap else 1]
        races = bool(touched(other, layout, 1) & touched(name, layout, row))
        races &= steps[0][0] not in ("a blocking copy", "by a mask")  # The host waits for these.
        cache = LAYOUTS[layout](torch.arange(64.0).npu())
        with found("stream.race") if races else nullcontext():
            for step, at in steps:
                with torch.npu.Stream():
                    (WRITES | READS)[step](cache, at)
        outcomes.add(races)
        torch.npu.synchronize()
    assert outcomes == {False, True}


def test_rows_are_those_that_the_indices_named_at_the_time():
    cache, row, side = torch.zeros(50, 2).npu(), torch.zeros(1).long().npu(), torch.npu.Stream()
    first, last = ints([1], cache), ints([49], cache)
    with side:
        for _ in range(40):
            cache.index_fill_(0, row.add_(1), 1)
    cache.index_select(0, last)
    with found("stream.race", match="index_select at .* rows .*index_fill_ at"):
        cache.index_select(0, first)
    side.synchronize()
    cache.index_fill_(0, first, 2)
    assert sum(map(len, cache.untyped_storage().allocation.buffer.uses.values())) <= 2


def test_each_replay_has_its_own_rows():
    cache, rows = torch.zeros(4, 2).npu(), torch.tensor([0, 1]).npu()
    graph, side = torch.npu.NPUGraph(), torch.npu.Stream()
    with torch.npu.graph(graph):
        side.wait_stream(torch.npu.current_stream())
        with side:
            cache.index_fill_(0, rows[:1], 1)
        cache.index_select(0, rows[1:])
        torch.npu.current_stream().wait_stream(side)
    graph.replay()
    rows.fill_(2)
    with found("stream.race"):
        graph.replay()


@pytest.mark.parametrize(
    ("copied", "rule", "severity"),
    [(0, None, None), (1, "stream.race", "error"), (..., "copy.source-partly-written", "warning")],
)
def test_a_row_that_is_written_during_a_download(copied, rule, severity):
    cache, row = torch.zeros(4, 2).npu(), torch.tensor([1]).npu()
    with torch.npu.Stream():
        host = cache[copied].to("cpu", non_blocking=True)
    with found(rule, severity) if rule else nullcontext():
        cache.index_fill_(0, row, 1)
    torch.npu.synchronize()
    assert not host.any()


def caches(spaced):
    """Keys and values of three pages, as views of one pool."""
    shape = (3, 2) if spaced else (2, 3)
    return torch.zeros(*shape, 128, 1, 128).half().npu().unbind(int(spaced))


def writer(keys, values, slot):
    token, slots = torch.ones(1, 1, 128).half().npu(), ints([slot], keys, torch.int32)
    if keys.is_contiguous():
        return lambda: torch_npu._npu_reshape_and_cache(token, token, keys, values, slots)
    return lambda: torch_npu.npu_scatter_pa_kv_cache(
        token, token, keys, values, slots, cache_mode="Norm"
    )


def unordered(*launches):
    for launch in launches:
        with torch.npu.Stream():
            launch()


@pytest.mark.parametrize("spaced", [False, True])
@pytest.mark.parametrize("slot", [129, 130, 2, -1])
def test_a_cache_write_beside_another_and_beside_pytorchs_operators(spaced, slot):
    keys, values = caches(spaced)
    second, last = writer(keys, values, 130), ints([1], keys)
    for other in (second, lambda: values[:, 2].index_select(0, last)):
        with found("stream.race") if slot == 130 else nullcontext():
            unordered(writer(keys, values, slot), other)
        torch.npu.synchronize()


def paged_attention(keys, values, table):
    query, lengths = torch.ones(1, 1, 128).half().npu(), torch.tensor([131], dtype=torch.int32)
    out = torch.empty_like(query)
    return lambda: torch_npu._npu_paged_attention(
        query, keys, values, 1, 1, 0.1, table, lengths, out
    )


def fused_attention(keys, values, table):
    query = torch.ones(1, 1, 128).half().npu()
    options = {"block_table": table, "block_size": 128, "actual_seq_lengths_kv": [131]}
    return lambda: torch_npu.npu_fused_infer_attention_score(
        query, keys.flatten(2), values.flatten(2), **options
    )


@pytest.mark.parametrize("attention", [paged_attention, fused_attention])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("slot", "races"), [(256, True), (130, True), (131, False), (0, False)])
def test_a_cache_write_beside_paged_attention(attention, order, slot, races):
    keys, values = caches(spaced=False)
    table = ints([[2, 1, 0]], keys, torch.int32)
    launches = writer(keys, values, slot), attention(keys, values, table)
    with found("stream.race") if races else nullcontext():
        unordered(*launches[::order])
