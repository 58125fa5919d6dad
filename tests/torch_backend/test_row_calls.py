"""The small calls of DeepSeek-V4 and Kimi, with the views and the padding that vLLM gives them."""

import tracemalloc

import pytest

import sim_npu as npu
from sim_npu import ops
from tests.helpers import found, refused
from tests.torch_backend.conversions import agree, unwritten, upload
from tests.torch_backend.samples import declared_call

torch = pytest.importorskip("torch")
C, NPU = torch.ops._C_ascend, torch.ops.npu


def ints(values):
    return torch.tensor(values, dtype=torch.int32).npu()


def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16, device="npu")


def marked(tensor):
    """The rows that hold anything uninitialised."""
    return unwritten(tensor).any(axis=-1).ravel().nonzero()[0].tolist()


@pytest.mark.parametrize("by_pages", [True, False])
@pytest.mark.parametrize("fork", [True, False])
def test_a_scatter_touches_only_its_rows_of_a_pool_with_gaps(fork, by_pages):
    pool = torch.zeros(1024, 3, 4, 512, dtype=torch.bfloat16, device="npu")
    cache, indices = pool[:, 1], ints([[7, 2], [-1, 3], [-1, -1]])
    if not by_pages:
        cache, indices = pool.flatten(1)[:, 6 * 512 : 7 * 512], indices[:, :1]
    rows, other = torch.empty_like(ones(3, 512)), torch.npu.Stream()
    rows[0] = 1
    other.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(other):
        pool[7, 0] = 2
    tracemalloc.start()
    (C.npu_scatter_nd_update_sk if fork else NPU.npu_scatter_nd_update_)(cache, indices, rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    torch.npu.synchronize()
    assert peak < cache.nbytes / 4
    assert pool[7, 1, 2].all() and pool[6:9].count_nonzero() == 5 * 512 and not pool[-1].any()


@pytest.mark.parametrize(
    ("indices", "rows", "rule"),
    [
        ([[0, 1], [2, -1]], (2, 8), "index-range"),
        ([[0, 1], [0, 4]], (2, 8), "index-range"),
        ([[0, 1], [-1, 4]], (2, 8), "index-range"),
        ([[0, 1], [3, 0]], (2, 8), "index-range"),
        ([[0, 1], [0, 2]], (1, 8), "update-shape"),
        ([[0, 1], [0, 2]], (2, 16), "update-shape"),
    ],
)
def test_what_the_forked_scatter_leaves_unchecked(indices, rows, rule):
    with found(f"scatter-nd.{rule}"):
        C.npu_scatter_nd_update_sk(ones(3, 4, 8), ints(indices), ones(*rows))


def test_a_stray_coordinate_lands_where_the_forked_scatter_folds_it(device):
    device.sanitizer.mode = "warn"
    pool = 0 * ones(4, 4, 8)
    C.npu_scatter_nd_update_sk(pool[:3], ints([[2, -1], [0, 5], [2, 4]]), ones(3, 8))
    assert pool[..., 0].nonzero().tolist() == [[1, 1], [1, 3]]
    assert [finding.rule for finding in device.findings] == ["scatter-nd.index-range"]


def test_the_forked_scatter_takes_equal_repeats_and_any_negative_row():
    var, indices, rows = 0 * ones(3, 4, 1, 8), ints([[2, 1], [-7, 2], [2, 1]]), ones(4, 1, 1, 8)
    C.npu_scatter_nd_update_sk(var, indices, rows)
    C.npu_scatter_nd_update_sk(var, indices[:0], rows[:0])
    assert var[2, 1].all() and var.sum() == 8
    rows[2] = 5
    with found("scatter-nd.repeated-index", "warning", "rows 0 and 2"):
        C.npu_scatter_nd_update_sk(var, indices, rows)
    with refused("PARAM_INVALID", "setup", "wrapper.contiguous-input"):
        C.npu_scatter_nd_update_sk(var[..., :4], indices, ones(3, 1, 4))


def test_unwritten_rows_are_rotated_quantised_and_scattered_to_no_slot():
    rows, table = torch.empty_like(ones(3, 1, 1, 128)), ones(3, 1, 1, 64).float()
    rows[1] = 1
    C.inplace_partial_rotary_mul(rows, 0 * table, table, "interleave", [64, 128])
    assert unwritten(rows)[[0, 2]].all()
    codes, scales = C.npu_rms_norm_dynamic_quant(rows, ones(128))
    assert marked(rows) == marked(codes) == marked(scales) == [0, 2]
    cache = torch.zeros(2, 4, 1, 128, dtype=torch.int8, device="npu")
    C.npu_scatter_nd_update_sk(cache, ints([[-1, 3], [1, 0], [-1, 3]]), codes)
    assert cache[1, 0, 0, 62:66].tolist() == [127, 127, -127, 127] and not marked(cache)
    C.npu_scatter_nd_update_sk(cache, ints([[0, 2], [1, 0], [-1, 3]]), codes)
    assert marked(cache) == [2]


def test_a_rotation_and_the_other_channels_do_not_spoil_each_other():
    x, table = torch.empty_like(ones(2, 1, 2, 96)), torch.empty_like(ones(2, 1, 1, 32))
    x[0, ..., 64:], x[1], table[0] = 1, 1, 1
    C.inplace_partial_rotary_mul(x, table, table, "interleave", [64, 96])
    spoiled = unwritten(x).reshape(2, 2, 3, 32).any(axis=(1, 3))
    assert spoiled.tolist() == [[True, True, False], [False, False, True]]


def test_a_replay_reads_the_ids_and_the_slots_afresh():
    *_, gate, arguments = declared_call("_C_ascend::moe_gating_top_k_hash", tokens=2)
    cache, slots = torch.zeros(4, 2, 6, dtype=torch.int64, device="npu")[:, 0], ints([[0], [1]])
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        C.npu_scatter_nd_update_sk(cache, slots, gate(**arguments)[1].long())
    for ids, places in (([3, 4], [0, 1]), ([5, 6], [3, -1])):
        arguments["input_ids"].copy_(ints(ids))
        slots.copy_(ints(places)[:, None])
        graph.replay()
    assert cache[[0, 1, 3]].tolist() == arguments["tid2eid"][3:6].tolist() and not cache[2].any()


@pytest.mark.parametrize(
    "name", ["hc_pre_v2", "hc_post", "rms_norm_cast", "rms_norm_dynamic_quant"]
)
def test_these_refuse_a_batch_of_no_rows(name):
    *_, op, arguments = declared_call(f"_C_ascend::npu_{name}")
    with refused("PARAM_INVALID", "setup", "wrapper.empty-input"):
        op(**arguments | {"x": arguments["x"][:0]})


def test_rows_in_no_group_of_a_clipped_swiglu_are_unwritten():
    assert marked(NPU.npu_clipped_swiglu(ones(5, 8), group_index=ints([1, 0, 2]).long())) == [3, 4]


@pytest.mark.parametrize(
    ("mask", "smoothed", "made"),
    [
        (None, "", (1, 0)),
        (None, "2", (1, 0)),
        (None, "12", (1, 1)),
        ([True, True], "", (1, 1)),
        ([False, True], "2", (0, 1)),
    ],
)
def test_which_results_a_quantising_norm_makes(mask, smoothed, made):
    arrays, t = upload(ops.AddRmsNormDynamicQuant(output_mask=(1, 1)))
    scales = {f"smooth_scale{n}": t[f"smoothScale{n}"] for n in smoothed}
    results = NPU.npu_add_rms_norm_dynamic_quant(
        t["x1"], t["x2"], t["gamma"], beta=t["beta"], output_mask=mask, **scales
    )
    unused = [f"smoothScale{n}" for n in (1, 2) if f"{n}" not in smoothed or not made[n - 1]]
    arrays = {name: arrays[name] for name in arrays if name not in unused}
    agree(ops.AddRmsNormDynamicQuant(output_mask=made), arrays, *(x for x in results if x.ndim))
    assert [x.ndim == 0 and bool(unwritten(x)) for x in results] == [
        not x for x in (*made, 1, *made)
    ]


def test_a_norm_that_quantises_to_int4_is_not_modelled():
    x = ones(2, 8)
    NPU.npu_add_rms_norm_dynamic_quant(x, x, ones(8), y_dtype=torch.int8)
    with pytest.raises(npu.UnsupportedError, match="y_dtype"):
        NPU.npu_add_rms_norm_dynamic_quant(x, x, ones(8), y_dtype=torch.quint4x2)


def residual(prefix, addend, bank, valid, **options):
    return C.attn_res_fwd(prefix, addend, bank, ones(1, 32), ones(32), 1e-5, valid, **options)


def two_layers(x, bank):
    first, same, again = residual(x, None, bank, 0, block_write_idx=0)
    return same, again, *residual(first, 2 * x, bank, 1, return_materialized=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_bank_fills_row_by_row(compiled):
    pool, x = torch.empty_like(ones(3, 4, 32)), ones(3, 32)
    run = torch.compile(two_layers, backend="aot_eager", fullgraph=True) if compiled else two_layers
    results = run(x, pool[:, :2])
    assert [each.unique().tolist() for each in results] == [[1], [1], [2], [3], [2]]
    assert marked(pool) == [row for row in range(12) if row % 4]


def test_the_results_of_an_attention_residual_are_aliases():
    x, bank = ones(3, 32), ones(3, 2, 32)
    output, raw, third = residual(x, None, bank, 1)
    assert raw.data_ptr() == x.data_ptr() != output.data_ptr() == third.data_ptr()
    results = residual(x, x, bank, 1, return_materialized=True)
    assert len({each.data_ptr() for each in (x, *results)}) == 4
    assert residual(x[:0], x[:0], bank[:0], 1, block_write_idx=1)[0].shape == (0, 32)
    assert residual(x, None, bank[:, :0], 0)[0].all()


def test_the_layouts_that_an_attention_residual_refuses():
    x, wide, pool = ones(3, 32), ones(3, 2, 64), ones(9, 32)
    for prefix, bank in ((wide[:, 0, :32], ones(3, 2, 32)), (x, wide[..., :32])):
        with refused("PARAM_INVALID", "setup", "wrapper.contiguous-input"):
            residual(prefix, None, bank, 0)
    with refused("PARAM_INVALID", "setup", "wrapper.empty-input", "addend"):
        residual(x, x[:0], ones(3, 2, 32), 0)
    residual(x, pool[:3], pool[3:].view(3, 2, 32), 1)
    with refused("PARAM_INVALID", "setup", "wrapper.shared-storage", "addend"):
        residual(x, pool[:3], pool[3:].view(3, 2, 32), 1, block_write_idx=1)
