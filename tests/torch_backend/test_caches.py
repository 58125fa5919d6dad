"""Cache writes and reads, and the merge, through `torch_npu`."""

import tracemalloc

import pytest

import sim_npu as npu
from sim_npu import ops
from tests.helpers import found, refused
from tests.torch_backend.conversions import agree, upload

torch = pytest.importorskip("torch")


@pytest.fixture
def torch_npu(device):
    import torch_npu

    return torch_npu


def test_attention_update(torch_npu):
    params = ops.AttentionUpdate(sp=2, update_type=1)
    arrays, t = upload(params)
    lse, outs = (t["lse0"], t["lse1"]), [t["go0"], t["go1"]]
    agree(params, arrays, *torch_npu.npu_attention_update(lse, outs, 1))
    assert torch_npu.npu_attention_update(lse, outs, 0)[1] is None
    out, total = torch_npu.npu_attention_update([lse[0][:0]], [outs[0][:0]], 1)
    assert (out.shape, out.dtype, total.shape) == ((0, 128), torch.float16, (0,))
    with refused("PARAM_INVALID", "create"):
        torch_npu.npu_attention_update([lse[0][:0]], [outs[0][:0]], 2)
    with refused("PARAM_INVALID", "setup", "attention-update.list-lengths"):
        torch_npu.npu_attention_update(lse, outs[:1], 0)


@pytest.mark.parametrize("index", [torch.int32, torch.int64])
@pytest.mark.parametrize("mode", ops.GatherPaKvCache.modes)
def test_gather(torch_npu, mode, index):
    params = ops.GatherPaKvCache(**ops.GatherPaKvCache.modes[mode])
    arrays, t = upload(params)
    *args, offsets = (x.to(index) if x.dtype == torch.int32 else x for x in t.values())
    if params.nz:
        args[0] = torch_npu.npu_format_cast(args[0], 29)
    options = {"seq_offset": offsets, "is_seq_lens_cumsum": params.is_seq_lens_cumsum}
    agree(params, arrays, *torch_npu.npu_gather_pa_kv_cache_functional(*args, **options))
    assert (t["key"].cpu().numpy() == arrays["key"]).all()
    torch_npu.npu_gather_pa_kv_cache(*args, **options)
    agree(params, arrays, t["key"], t["value"])
    with found("paged.table-width"):
        far = torch.full_like(offsets, torch.iinfo(index).max // 128 * 128)
        torch_npu.npu_gather_pa_kv_cache(*args, **options | {"seq_offset": far})
    with found("cache-load.row-overrun"):
        torch_npu.npu_gather_pa_kv_cache(*args[:4], t["key"][:9], t["value"][:9], **options)


@pytest.mark.parametrize(
    ("mode", "options"),
    [("pa_nz", {}), ("norm", {"cache_mode": "Norm"}), (0, {"cache_mode": None})],
)
def test_scatter(torch_npu, mode, options):
    params = ops.ScatterPaKvCache(cache_mode=mode)
    arrays, t = upload(params)
    arrays["slotMapping"][3] = t["slotMapping"][3] = -1
    args = [t["key"], t["value"], t["keyCache"], t["valueCache"], t["slotMapping"].long()]
    agree(params, arrays, *torch_npu.npu_scatter_pa_kv_cache_functional(*args, **options))
    assert (t["keyCache"].cpu().numpy() == arrays["keyCache"]).all()
    torch_npu.npu_scatter_pa_kv_cache(*args, **options)
    agree(params, arrays, t["keyCache"], t["valueCache"])
    with found("cache.slot-range"):  # Narrowed to 32 bits, these would be the same slots.
        torch_npu.npu_scatter_pa_kv_cache(*args[:4], args[4] + 2**32, **options)


def test_scatter_mistakes(torch_npu):
    _, t = upload(ops.ScatterPaKvCache())
    key, value, rest = t["key"], t["value"], (t["keyCache"], t["valueCache"], t["slotMapping"])
    scatter = torch_npu.npu_scatter_pa_kv_cache
    with refused("PARAM_INVALID", "setup", "scatter-cache.strip", match='cache_mode="Norm"'):
        scatter(key, value, *rest)
    with refused("PARAM_INVALID", "setup", "wrapper.contiguous-input"):
        scatter(key, key[..., :64], *rest, cache_mode="Norm")
    with pytest.raises(npu.UnsupportedError, match="rank 4"):
        scatter(key[None], value[None], *rest, cache_mode="Norm")
    with pytest.raises(npu.UnsupportedError, match="seq_lens"):
        scatter(key, value, *rest, seq_lens=rest[2])
    scatter(key[:0], value[:0], *rest[:2], rest[2][:0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.bool, torch.int64])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_scatter_nd_is_indexed_assignment(torch_npu, dtype, axes):
    torch.manual_seed(axes)
    whole = torch.randint(0, 99, (6, 4, 10)).to(dtype)
    want = whole.clone()
    places = torch.randperm(want[..., 5:].shape[:axes].numel())[:6].view(2, 3)
    indices = torch.stack(torch.unravel_index(places, (6, 4, 5)[:axes]), -1)
    updates = torch.randint(0, 3, (2, 3, *(6, 4, 5)[axes:])).to(dtype)
    want[..., 5:][indices.unbind(-1)] = updates
    view = (pool := whole.npu())[..., 5:]
    copy = torch_npu.npu_scatter_nd_update(view, indices.npu(), updates.npu())
    assert torch.equal(copy.cpu(), want[..., 5:]) and torch.equal(pool.cpu(), whole)
    assert torch_npu.npu_scatter_nd_update_(view, indices.npu(), updates.npu()) is view
    assert torch.equal(pool.cpu(), want)


def test_scatter_nd_findings(torch_npu):
    var, updates = torch.zeros(3, 4, 8).npu(), torch.ones(2, 8).npu()
    for indices, rule, severity in [
        ([[0, 1], [0, 4]], "index-range", "error"),  # Inside the tensor, but beyond its axis.
        ([[0, 1], [-1, 0]], "index-range", "error"),
        ([[-1, -1], [3, 0]], "index-range", "error"),
        ([[2, 1], [2, 1]], "repeated-index", "warning"),
    ]:
        with found(f"scatter-nd.{rule}", severity):
            torch_npu.npu_scatter_nd_update_(var, torch.tensor(indices).npu(), updates)
    assert not var.any()
    indices = torch.tensor([[-1, -1], [1, 2], [-1, -1]]).npu()
    torch_npu.npu_scatter_nd_update_(var, indices, torch.ones(3, 8).npu())
    assert var[1, 2].all() and var.sum() == 8


def test_writes_do_not_copy_the_pool(torch_npu):
    pools = [torch.zeros(128, 128, 1, 512, dtype=torch.float16, device="npu") for _ in "kv"]
    token, slot = pools[0].new_ones(1, 1, 512), torch.tensor([300]).npu()
    tracemalloc.start()
    torch_npu.npu_scatter_pa_kv_cache(token, token, *pools, slot, cache_mode="Norm")
    torch_npu.npu_scatter_nd_update_(pools[0].view(-1, 1, 512), slot.view(1, 1) + 1, token)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < pools[0].nbytes / 16
    assert pools[0][2, 44:46].all() and pools[0].count_nonzero() == 1024
