"""The calls of `fla_npu` and of `torch_npu` for linear attention, as an engine makes them."""

import inspect
import tracemalloc

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from tests.helpers import found, refused
from tests.torch_backend.conversions import agree, to_numpy, unwritten, upload

torch = pytest.importorskip("torch")

RAW = ops.RecurrentGatedDeltaRule.modes["raw"]


@pytest.fixture
def fla(device):
    from fla_npu.ops import ascendc

    return ascendc


def ints(*values):
    return torch.tensor(values, dtype=torch.int32).npu()


def in_pages(pool, axis=0, slots=None):
    """The same values, with uninitialised gaps after each entry of an axis."""
    shape = [slots or len(pool), *pool.shape[1:]]
    shape[axis + 1] += 16
    view = pool.new_empty(shape).narrow(axis + 1, 0, pool.shape[axis + 1])
    view[: len(pool)] = pool
    return view


def update(fla, t, **options):
    return fla.causal_conv1d_update(
        *(t["x"], t["convStates"], t["weight"], t["bias"], "silu", t["cacheIndices"]),
        *(t["numAcceptedTokens"], t["queryStartLoc"]),
        **options,
    )


def recurrent(fla, t):
    return fla.recurrent_gated_delta_rule(
        *(t["query"], t["key"], t["value"], t["state"]),
        beta=t["beta"],
        g=t["g"],
        actual_seq_lengths=t["actualSeqLengths"],
        ssm_state_indices=t["ssmStateIndices"],
        num_accepted_tokens=t["numAcceptedTokens"],
        A_log=t["aLog"],
        dt_bias=t["dtBias"],
        **RAW,
    )


def kimi(fla, t, **options):
    return fla.recurrent_kda(
        *(t[name] for name in ("query", "key", "value", "g", "beta", "state")),
        cu_seqlens=t["cuSeqlens"],
        ssm_state_indices=t["ssmStateIndices"],
        num_accepted_tokens=t["numAcceptedTokens"],
        A_log=t["aLog"],
        dt_bias=t["dtBias"],
        **RAW | options,
    )


UPDATE, RECURRENT = ops.CausalConv1dUpdate(activation="silu"), ops.RecurrentGatedDeltaRule(**RAW)
KIMI = ops.RecurrentKda(**RAW)
DECODERS = {"update": (UPDATE, update, "convStates"), "recurrent": (RECURRENT, recurrent, "state")}


def test_a_client_finds_the_switches_by_name(fla):
    names = inspect.signature(fla._get_direct_op("npu_recurrent_gated_delta_rule")).parameters
    assert {*RAW, "A_log", "dt_bias"} <= names.keys()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", DECODERS)
def test_a_strided_pool_is_changed_in_place_slot_by_slot(fla, name, axis):
    params, call, slot = DECODERS[name]
    arrays, t = upload(params)
    count = len(t[slot])
    t[slot] = pool = in_pages(t[slot], axis, (256 << 20) // t[slot][0].nbytes)
    agree(params, arrays, call(fla, t), pool[:count].contiguous())
    assert unwritten(pool[count : count + 2].contiguous()).all()
    before = torch.npu.max_memory_allocated()
    tracemalloc.start()
    call(fla, t)
    peak = tracemalloc.get_traced_memory()[1] + torch.npu.max_memory_allocated() - before
    tracemalloc.stop()
    assert peak < pool.nbytes / 8


@pytest.mark.parametrize("axis", [0, 1])
def test_two_streams_race_only_on_one_slot(fla, axis):
    _, t = upload(UPDATE, lengths=[2])
    t["convStates"] = in_pages(t["convStates"], axis)
    steps = [t | {"x": t["x"].clone(), "cacheIndices": ints(slot)} for slot in (1, 2, 1)]
    torch.npu.synchronize()
    for step in steps[:2]:
        with torch.npu.stream(torch.npu.Stream()):
            update(fla, step)
    with pytest.raises(npu.SanitizerError, match="race"):
        update(fla, steps[2])


def test_an_update_overwrites_x_unless_it_has_an_out(fla):
    arrays, t = upload(UPDATE)
    t["cacheIndices"][1] = arrays["cacheIndices"][1] = 0
    out, pool = torch.zeros_like(t["x"]), t["convStates"].clone()
    assert update(fla, t | {"convStates": pool}, out=out) is out
    agree(UPDATE, arrays, out, pool)
    assert np.array_equal(to_numpy(t["x"]), arrays["x"])
    x = torch.cat([t["x"], t["x"]], 1)[:, 128:]
    assert update(fla, t | {"x": x}) is x
    out[3] = t["x"][3]  # That of the skipped request.
    assert torch.equal(x, out)


@pytest.mark.parametrize("shift", [-1, 0, 1])
def test_an_out_may_lie_on_x_but_not_a_row_off(fla, shift):
    arrays, t = upload(UPDATE)
    rows = len(t["x"])
    whole = t["x"].new_zeros(rows + 2, t["x"].shape[1])
    x, out = whole[1:-1].copy_(t["x"]), whole[1 + shift :][:rows]
    if shift:
        with found("memory.overlap", match=r"overlaps input 0 \(x\), and does not lie exactly"):
            update(fla, t | {"x": x}, out=out)
    else:
        agree(UPDATE, arrays, update(fla, t | {"x": x}, out=out), t["convStates"])


def test_a_prompt_needs_no_pool_and_its_heads_lead(fla):
    params = ops.CausalConv1dFn(activation="silu", head_num=4)
    arrays, t = upload(params)
    y = fla.causal_conv1d_fn(t["x"], t["weight"], None, None, t["queryStartLoc"], head_num=4)
    given = {name: arrays[name] for name in ("x", "weight", "queryStartLoc")}
    assert y.is_contiguous()
    testing.assert_close(y, testing.reference(params, given)[0])


def test_the_results_of_the_chunked_calls(fla):
    params = ops.ChunkGatedDeltaRuleFwd(output_final_state=True)
    arrays, t = upload(params, lengths=[20, 3])
    tokens = list(t.values())[:5]
    options = {"cu_seqlens": tuple(t["cuSeqlens"].tolist()), "chunk_indices": t["chunkIndices"]}
    results = fla.chunk_gated_delta_rule_fwd(
        *tokens, initial_state=t["state"], output_final_state=True, **options
    )
    agree(params, arrays, *results[:2])
    assert results[2:] == (None,) * 8 and np.array_equal(to_numpy(t["state"]), arrays["state"])
    assert fla.chunk_gated_delta_rule_fwd(*tokens)[1] is None
    for state, dtype in ((None, torch.float32), (t["state"].half(), torch.float16)):
        options |= {"initial_state": state, "output_final_state": True}
        assert fla.chunk_gated_delta_rule_fwd(*tokens, **options)[1].dtype == dtype
    with refused("INVALID_PARAM", "setup", "wrapper.host-lengths"):
        fla.chunk_gated_delta_rule_fwd(*tokens, cu_seqlens=t["cuSeqlens"].npu())

    arrays, t = upload(params := ops.ChunkKdaFwd(scale=0.125), lengths=[9], depth=64, width=64)
    out, *others, last = fla.chunk_kda_fwd(*list(t.values())[:5], None, initial_state=t["state"])
    agree(params, arrays, out)
    assert others == [None] * 10 and last is t["state"]


def test_kimis_pool_is_its_final_state_and_starts_as_zeros(fla):
    arrays, t = upload(KIMI)
    out, final = kimi(fla, t, output_final_state=True)
    agree(KIMI, arrays, out, final)
    assert final is t["state"] and kimi(fla, t)[1] is None
    absent = dict.fromkeys(("state", "ssmStateIndices", "numAcceptedTokens"))
    arrays |= absent | {"state": 0 * arrays["state"][:3]}
    agree(KIMI, arrays, *kimi(fla, t | absent, output_final_state=True))


@pytest.mark.parametrize("name", ["key", "value"])
def test_a_missing_input_of_kimis_is_named_with_or_without_a_pool(fla, name):
    _, t = upload(KIMI)
    for pool in (t["state"], None):
        with pytest.raises(npu.LaunchError, match=f"{name[0]}: expected a tensor, got None"):
            kimi(fla, t | {name: None, "state": pool})


def test_the_functional_twin_leaves_its_pool_alone():
    import torch_npu

    arrays, t = upload(params := ops.AclRecurrentGatedDeltaRule())
    results = torch_npu.npu_recurrent_gated_delta_rule_functional(
        *(t[name] for name in ("query", "key", "value", "state")),
        **{name: t[name] for name in ("beta", "g", "gk")},
        actual_seq_lengths=t["actualSeqLengths"],
        ssm_state_indices=t["ssmStateIndices"],
        num_accepted_tokens=t["numAcceptedTokens"],
    )
    agree(params, arrays, *results)
    assert np.array_equal(to_numpy(t["state"]), arrays["state"])


@pytest.mark.parametrize(
    ("name", "lengths", "values"),
    [("update", "queryStartLoc", [0, 2, 2, 5, 5]), ("recurrent", "actualSeqLengths", [0, 2, 0, 3])],
)
def test_a_replay_sees_new_lengths_and_has_the_same_findings(fla, name, lengths, values):
    params, call, slot = DECODERS[name]
    arrays, t = upload(params)
    t[slot] = pool = in_pages(t[slot], slots=20)
    options = {"out": torch.zeros_like(t["x"])} if "x" in t else {}
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        out = call(fla, t, **options)
    arrays[lengths] = np.int32(values)
    t[lengths].copy_(ints(*values))
    graph.replay()
    agree(params, arrays, out, pool[: len(arrays[slot])].contiguous())
    slots = t["cacheIndices" if "x" in t else "ssmStateIndices"]
    for value, rule in ((19, "state.unwritten"), (20, "state.slot-range")):
        slots[0] = value
        for launch in (graph.replay, lambda: call(fla, t, **options)):
            with found(rule):
                launch()


@pytest.mark.parametrize("name", DECODERS)
def test_a_compiled_call_writes_to_a_strided_pool(fla, name):
    params, call, slot = DECODERS[name]
    arrays, t = upload(params)
    t[slot] = in_pages(t[slot])
    torch.compiler.reset()
    out = torch.compile(call, backend="aot_eager", fullgraph=True)(fla, t)
    agree(params, arrays, out, t[slot].contiguous())


def test_what_only_pytorch_shows_is_refused(fla):
    _, t = upload(UPDATE)
    with refused("PARAM_INVALID", "setup", "wrapper.empty-input"):
        update(fla, t | {"x": t["x"][:0]})
    for pool in (t["convStates"].mT.contiguous().mT, t["convStates"][:1].expand(6, -1, -1)):
        with refused("PARAM_INVALID", "setup", "state.pool-layout"):
            update(fla, t | {"convStates": pool})
    _, t = upload(KIMI)
    with refused("PARAM_INVALID", "setup", "state.pool-layout"):
        kimi(fla, t | {"state": in_pages(t["state"], 2)})
    _, t = upload(RECURRENT)
    with refused("PARAM_INVALID", "setup", "wrapper.shared-storage", match="g's"):
        recurrent(fla, t | {"g": t["state"][0, 0, :6, :2]})
    with refused("PARAM_INVALID", "setup", "wrapper.empty-input"):
        recurrent(fla, t | {name: t[name][:0] for name in ("query", "key", "value", "g", "beta")})


def test_an_empty_input_is_not_taken_for_an_absent_one(fla):
    for params, call, slot in (
        (UPDATE, update, "cacheIndices"),
        (RECURRENT, recurrent, "numAcceptedTokens"),
        (KIMI, kimi, "ssmStateIndices"),
    ):
        _, t = upload(params)
        with refused("PARAM_INVALID", "setup", "wrapper.empty-input", match="pass None"):
            call(fla, t | {slot: t[slot][:0]})
    tokens = [t[name] for name in ("query", "key", "value", "g", "beta")]
    with refused("PARAM_INVALID", "setup", "wrapper.empty-input", match="initial_state"):
        fla.chunk_kda_fwd(*tokens, None, initial_state=t["state"][:0])
    nobody = {"cuSeqlens": ints(0), "ssmStateIndices": ints(), "numAcceptedTokens": ints()}
    assert unwritten(kimi(fla, t | nobody)[0]).all()


def test_what_is_not_modelled_is_refused_by_name(fla):
    _, t = upload(KIMI)
    with pytest.raises(npu.UnsupportedError, match="inplace_final_state"):
        kimi(fla, t, inplace_final_state=False)
    with pytest.raises(npu.UnsupportedError, match="return_intermediate_states"):
        fla.chunk_kda_fwd(*list(t.values())[:5], 1.0, return_intermediate_states=True)
    with pytest.raises(npu.UnsupportedError, match="initial_state_idx"):
        update(fla, upload(UPDATE)[1], initial_state_idx=ints(0))
    with pytest.raises(npu.UnsupportedError, match="chunk_gated_delta_rule_fwd_h_vllm"):
        torch.ops._C_ascend.chunk_gated_delta_rule_fwd_h_vllm()
    with pytest.raises(npu.UnsupportedError, match="chunk_fwd_o_vllm"):
        torch.ops._C_ascend.chunk_fwd_o_vllm()
