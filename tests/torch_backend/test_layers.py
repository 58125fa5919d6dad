"""The layer calls against plain PyTorch in float64, used as serving frameworks use them."""

import re

import pytest

import sim_npu as npu
from sim_npu import testing
from tests.helpers import found, refused

torch = pytest.importorskip("torch")


@pytest.fixture
def torch_npu(device):
    import torch_npu

    torch.manual_seed(0)
    return torch_npu


def randn(*shape):
    return torch.randn(shape).bfloat16().npu()


def exact(x):
    return x.cpu().double()


def close(got, want, band=2**-7):
    torch.testing.assert_close(exact(got), want, rtol=band, atol=band)


def norm(x, gamma, epsilon):
    return torch.nn.functional.rms_norm(exact(x), gamma.shape, exact(gamma), epsilon)


def rope(x, cos, sin):
    even, odd = exact(x).unflatten(-1, (32, 2)).unbind(-1)
    return torch.cat([even, odd], -1) * exact(cos) + torch.cat([-odd, even], -1) * exact(sin)


def write_arguments(slots, batch=None):
    batch = batch or len(slots)
    kv = randn(batch, 1, len(slots) // batch, 600)[..., 24:]
    tables = [randn(*kv.shape[:3], 64) for _ in range(2)]
    caches = [torch.zeros(3, 32, 1, width, dtype=kv.dtype, device="npu") for width in (64, 512)]
    return [kv, randn(512), *tables, torch.as_tensor(slots).npu(), *caches]


def test_cache_writes_land_in_the_callers_tensors(torch_npu):
    kv, gamma, cos, sin, _, keys, latents = arguments = write_arguments([70, -1, 5])
    results = torch_npu.npu_kv_rmsnorm_rope_cache(*arguments, cache_mode="PA", is_output_kv=True)
    rows = rope(kv[..., 512:], cos, sin), norm(kv[..., :512], gamma, 1e-5)
    for cache, same, new, want in zip((keys, latents), results[:2], results[2:], rows, strict=True):
        assert same.data_ptr() == cache.data_ptr()
        close(new, want)
        pool = torch.zeros(96, want.shape[-1], dtype=torch.float64)
        pool[[70, 5]] = want[[0, 2], 0, 0]
        close(cache.view(96, -1), pool)


def test_rows_not_asked_for_are_uninitialised(torch_npu):
    *_, key, latent = torch_npu.npu_kv_rmsnorm_rope_cache(*write_arguments([3]), cache_mode="PA")
    assert key.cpu().isnan().all() and latent.cpu().isnan().all()


def test_per_token_slots_in_a_per_page_mode(torch_npu):
    write = torch_npu.npu_kv_rmsnorm_rope_cache
    with found("kv-cache.page-offset", "warning", "is 33, row 1 of page 1.*mode PA or PA_NZ"):
        write(*write_arguments([32, 33, 34]), cache_mode="PA_BLK_BNSD")
    with refused("TILING_ERROR", "infer_shape", "kv-cache.index-shape", "use cache mode PA_NZ"):
        write(*write_arguments([32, 33, 34], batch=1), cache_mode="PA_BLK_NZ")


@pytest.mark.parametrize("mode", ["PA", "PA_BLK_NZ"])
def test_an_uninitialised_slot_list(torch_npu, mode):
    arguments = write_arguments([0, 32])
    arguments[4] = torch.empty(2, dtype=torch.int64, device="npu")
    with found("memory.poisoned-index", match=r"\(index\).*allocated at .*test_layers.py"):
        torch_npu.npu_kv_rmsnorm_rope_cache(*arguments, cache_mode=mode)


def test_a_captured_write_reads_the_slots_of_each_replay(torch_npu):
    arguments, graph = write_arguments([0]), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        torch_npu.npu_kv_rmsnorm_rope_cache(*arguments, cache_mode="PA_BNSD")
    for slot in (7, 40):
        arguments[4].fill_(slot)
        graph.replay()
    assert arguments[5].cpu().view(96, 64).any(-1).nonzero().flatten().tolist() == [7, 40]


def test_rope_of_a_slice(torch_npu):
    x, cos, sin = randn(2, 4, 3, 192)[..., 128:], randn(2, 1, 1, 64), randn(2, 1, 1, 64)
    y = torch_npu.npu_interleave_rope(x, cos, sin)
    assert y.is_contiguous()
    close(y, rope(x, cos, sin))


@pytest.mark.parametrize("rows", [3, 0])
def test_norms(torch_npu, rows):
    x, residual, gamma = randn(rows, 2, 256), randn(rows, 2, 256), randn(2, 256)
    y, rstd = torch_npu.npu_rms_norm(x, gamma, epsilon=0.5)
    close(y, norm(x, gamma, 0.5))
    assert rstd.dtype == torch.float32
    close(rstd, (exact(x).square().mean((1, 2), keepdim=True) + 0.5).rsqrt(), 1e-6)
    y, _, total = torch_npu.npu_add_rms_norm(x, residual, gamma)
    close(total, exact(x) + exact(residual))
    close(y, norm(exact(x) + exact(residual), gamma, 1e-6))
    with refused("PARAM_INVALID", "infer_shape", "acl-rms-norm.gamma-shape"):
        torch_npu.npu_rms_norm(x, randn(128))


def test_dynamic_quant_rounds_ties_to_even(torch_npu):
    x = torch.zeros(2, 512, dtype=torch.bfloat16)
    x[0, :4] = torch.tensor([-254, 1, 3, 5])
    y, scale = torch_npu.npu_dynamic_quant(x.npu(), dst_type=torch.int8)
    assert y[:, :4].tolist() == [[-127, 0, 2, 2], [0] * 4] and scale.tolist() == [2, 0]
    with pytest.raises(npu.UnsupportedError, match="dst_type"):
        torch_npu.npu_dynamic_quant(x.npu(), dst_type=torch.quint4x2)


def test_value_up_projection(torch_npu):
    x, weight = randn(3, 5, 64), randn(3, 64, 32)
    y = torch_npu.npu_transpose_batchmatmul(
        x, torch_npu.npu_format_cast(weight, 29), perm_y=(1, 0, 2)
    )
    close(y, torch.bmm(exact(x), exact(weight)).transpose(0, 1))
    with refused("PARAM_INVALID", "infer_shape", "batch-matmul.bias"):
        torch_npu.npu_transpose_batchmatmul(x, weight, bias=randn(32))
    with pytest.raises(npu.UnsupportedError, match="scale"):
        torch_npu.npu_transpose_batchmatmul(x, weight, scale=randn(96))


def test_the_prolog_takes_every_tensor_by_its_real_name(torch_npu):
    options = {"rmsnorm_epsilon_cq": 0.5, "rmsnorm_epsilon_ckv": 0.1, "cache_mode": "PA_NZ"}
    params = npu.ops.MlaPrologV2(**options)
    inputs = testing.make_inputs(params)
    tensors = {}
    for slot, array in inputs.items():
        tensor = torch.from_numpy(array.view("u1")).view(getattr(torch, array.dtype.name))
        tensors[re.sub("([A-Z])", r"_\1", slot).lower()] = tensor.npu()
    before = tensors["kv_cache"].clone()
    with refused("PARAM_INVALID", "setup", "wrapper.nz-format", match="weight_dq: "):
        torch_npu.npu_mla_prolog_v2(**tensors, **options)
    assert torch.equal(tensors["kv_cache"], before)
    for name in ("weight_dq", "weight_uq_qr", "weight_dkv_kr"):
        tensors[name] = torch_npu.npu_format_cast(tensors[name], 29)
    query, rope, _, _, scale = torch_npu.npu_mla_prolog_v2(**tensors, **options)
    results = query, rope, tensors["kv_cache"], tensors["kr_cache"], scale
    for got, want in zip(results, testing.launch(params, inputs), strict=True):
        close(got, torch.from_numpy(want.astype(float)), 0)


@pytest.mark.parametrize(
    ("shape", "dim"), [((5, 64), -1), ((2, 6, 8), 1), ((4, 3), 0), ((0, 8), 1)]
)
def test_swiglu(torch_npu, shape, dim):
    x = randn(*shape)
    gate, value = exact(x).chunk(2, dim)
    close(torch_npu.npu_swiglu(x, dim), torch.nn.functional.silu(gate) * value)


def test_matmul_add_accumulates_in_place(torch_npu):
    x, weight, total = randn(3, 4), randn(3, 5), torch.ones(4, 5, device="npu")
    torch_npu._npu_matmul_add_fp32(x, weight, total)
    close(total, 1 + exact(x).T @ exact(weight), 2**-20)


@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        ({"k": 2}, [1, 2, 4]),
        ({"p": 0.6}, [1, 4]),
        ({"p": 0.0}, [1]),
        ({"p": 1.0, "k": 5}, [0, 1, 2, 3, 4]),
        ({"p": 0.5, "k": 3}, [1]),
    ],
)
def test_top_k_keeps_ties_and_top_p_breaks_them_by_position(torch_npu, filters, kept):
    logits = torch.tensor([[0.05, 0.5, 0.2, 0.05, 0.2]]).log().npu()
    dtypes = {"p": torch.float32, "k": torch.int32}
    given = {
        name: torch.tensor([value], dtype=dtypes[name]).npu() for name, value in filters.items()
    }
    out = torch_npu.npu_top_k_top_p(logits, **given)[0]
    assert out.isfinite().nonzero()[:, 0].tolist() == kept
    assert torch.equal(out[kept], logits[0, kept])
