"""MlaPreprocess: its numbers in every mode, what it refuses, and what it only reports."""

import dataclasses
import functools

import jax
import ml_dtypes
import numpy as np
import pytest
from helpers import check, found, refused

import sim_npu as npu
from sim_npu import testing
from sim_npu.kernels import Bits, matmul, quant
from sim_npu.kernels.preprocess import mla_preprocess
from sim_npu.tensor import cache_from_nz, to_nz
from sim_npu.tensor.buffer import POISON
from sim_npu.tensor.shadow import Mark

FUSED, SPLIT, INT8, NZ = ({"cache_mode": mode} for mode in range(4))
PER_TOKEN = {"quant_mode": 1}
SMALL = {"hidden": 2077}  # It ends inside an NZ strip.
FLOAT = SMALL | {"weights": "float"}


@functools.lru_cache(maxsize=4)
def _inputs(params, **sizes):
    return testing.make_inputs(params, **sizes)


def sample(options, dtype="float16", **sizes):
    params = npu.ops.MlaPreprocess(**options)
    return params, dict(_inputs(params, dtype=dtype, **sizes))


def same(left, right):
    return all(a.tobytes() == b.tobytes() for a, b in zip(left, right, strict=True))


@pytest.mark.parametrize(
    ("options", "dtype", "sizes"),
    [
        (FUSED, "float16", {"block_size": 1}),
        (SPLIT, "bfloat16", {"block_size": 100}),
        (INT8, "float16", {}),
        (FUSED | PER_TOKEN, "bfloat16", {"wuk": "nz", "heads": 3}),
        (INT8 | PER_TOKEN, "float16", {}),
        (NZ, "float16", SMALL),
        (SPLIT, "bfloat16", FLOAT),
        (SPLIT, "float16", SMALL | {"tokens": 261}),
    ],
)
def test_matches_the_reference(options, dtype, sizes):
    params, inputs = sample(options, dtype, **sizes)
    outputs = check(params, inputs)
    # The tolerance would hide a misplaced rounding, which changes most elements' last bit.
    expected = testing.reference(params, inputs)
    assert np.mean(outputs[0] == expected[0]) > 0.5
    assert np.mean(outputs[0] != 0) > 0.9


def test_int8_products_are_exact_beyond_float32():
    rng = np.random.default_rng(0)
    x, weight = rng.integers(100, 128, (3, 8190), np.int8), rng.integers(100, 128, (16, 8190))
    x[0], weight[0] = -128, -128
    strips = Bits(to_nz(weight.astype(np.int8))[0].view(np.uint8), np.int8)
    got = jax.jit(matmul.int8_product)(x, strips)
    np.testing.assert_array_equal(got, (x.astype(int) @ weight.T).astype(np.int32), strict=True)


def test_quantising_rounds_twice_and_saturates():
    values = np.array([0.5, 1.5, 100.51, 100.54, 101.49, 200, -1e9], np.float32)
    assert jax.jit(quant.quantise)(values).tolist() == [0, 2, 100, 101, 102, 127, -128]


@pytest.mark.parametrize(("sizes", "matters"), [({}, False), (SMALL, True), (FLOAT, True)])
def test_only_the_general_route_uses_epsilon(sizes, matters):
    params, inputs = sample(SPLIT, **sizes)
    other = dataclasses.replace(params, epsilon=0.5, q_rotary_coeff=4, transpose_wuk=False)
    assert same(check(params, inputs), check(other, inputs)) != matters


def test_float_weights_leave_the_quantisation_inputs_unread():
    params, inputs = sample(SPLIT, **FLOAT)
    unread = [slot for slot in inputs if slot.startswith(("gamma0", "beta", "quant", "de", "bias"))]
    zeros = {slot: np.zeros_like(inputs[slot]) for slot in unread}
    assert same(check(params, inputs), check(params, inputs | zeros))


def test_weights_are_flat_memory_whatever_shape_they_declare():
    params, inputs = sample(SPLIT)
    logical = {"wdqkv": inputs["wdqkv"].reshape(2112, 7168), "wuq": doubled(inputs["wuq"])}
    outputs = testing.launch(params, inputs | logical, npu.Device(sanitize="off"))
    assert same(outputs, check(params, inputs))


def test_nz_caches_hold_the_same_rows_and_a_slot_of_minus_one_is_skipped():
    slots = {"slotmapping": np.array([255, -1, 0, -1, 130], np.int32)}
    (nd, inputs), (nz, nz_inputs) = sample(SPLIT), sample(NZ)
    plain, tiled = check(nd, inputs | slots), check(nz, nz_inputs | slots)
    assert same(plain[1::2], map(cache_from_nz, tiled[1::2]))
    assert np.flatnonzero(~np.isnan(plain[1][..., 0])).tolist() == [0, 130, 255]
    assert same(plain[::2], check(nd, inputs)[::2])


def test_only_addressed_rows_reach_a_separate_output():
    (params, inputs), device = sample(FUSED), npu.Device()
    tensors = testing.to_device(params, inputs, device)
    op = npu.Operation(params, device)
    _, cache = op(*tensors, out=[device.zeros(desc) for desc in op.infer_shape(tensors)])
    assert set(np.flatnonzero(cache.numpy().any(axis=-1))) == set(inputs["slotmapping"])
    assert np.isnan(tensors[19].numpy()).all()


def test_a_serving_loop_compiles_once_per_bucket():
    (params, inputs), device = sample(SPLIT, tokens=16), npu.Device()
    names = [slot.name for slot in params.signature().inputs]
    tensors = dict(zip(names, testing.to_device(params, inputs, device), strict=True))
    op = npu.Operation(params, device)
    whole, before = op(**tensors)[0].numpy(), mla_preprocess._cache_size()
    for tokens in (5, 6, 11, 15):
        rows = {
            s: device.tensor(inputs[s][:tokens]) for s in ("input", "cos", "sin", "slotmapping")
        }
        np.testing.assert_array_equal(op(**tensors | rows)[0].numpy(), whole[:tokens])
    assert mla_preprocess._cache_size() == before


def test_poison_follows_a_token_into_the_cache():
    (params, inputs), device = sample(SPLIT), npu.Device(sanitize="strict")
    inputs["cos"] = device.empty(npu.TensorDesc("float16", (5, 64)))
    inputs["slotmapping"] = np.arange(5, dtype=np.int32)
    q, kv, _, kv_rope = npu.Operation(params, device)(*testing.to_device(params, inputs, device))
    attention = npu.ops.MultiLatentAttention(head_num=8, kv_head_num=1, cache_mode="krope_ctkv")
    queries = [device.zeros(npu.TensorDesc("float16", (1, 8, width))) for width in (512, 64)]
    table, lengths = device.tensor(np.zeros((1, 1), np.int32)), npu.host_tensor(np.int32([5]))
    with found("cache.unwritten-slot", match="kvCacheRope"):
        npu.Operation(attention, device)(*queries, kv, kv_rope, table, lengths)
    assert np.isfinite(q.numpy()).all()


# Refusals.


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"cache_mode": 4, "quant_mode": 2}, "cache-mode"),
        ({"quant_mode": 2, "rsv": [1]}, "quant-mode"),
        ({"quant_mode": "unquant"}, "quant-mode"),
        ({"rsv": [0, 1]}, "reserved"),
    ],
)
def test_creation_refusals(options, rule):
    with refused("PARAM", "create", f"preprocess.{rule}"):
        npu.Operation(npu.ops.MlaPreprocess(**options), npu.Device())


@functools.cache
def described(params):
    op = npu.Operation(params, npu.Device())
    arrays = testing.make_inputs(params, dtype="float16")
    inputs = [tensor.desc for tensor in testing.to_device(params, arrays, op.device)]
    return op, dict(zip(op.signature.slots, inputs + op.infer_shape(inputs), strict=True))


def changed(options, changes):
    """The operation and its descriptors, some with another shape or other fields."""
    op, descs = described(npu.ops.MlaPreprocess(**options))
    fields = {slot: c if isinstance(c, dict) else {"shape": c} for slot, c in changes.items()}
    return op, [dataclasses.replace(desc, **fields.get(slot, {})) for slot, desc in descs.items()]


HALF_WEIGHTS = {"wdqkv": {"dtype": "float16"}, "wuq": {"dtype": "float16"}}
ONE_TOO_MANY = ["gamma0", "beta0", "quantScale0", "quantOffset0", "deScale0", "gamma1", "beta1"]
ONE_TOO_MANY += ["quantScale1", "quantOffset1", "deScale1", "gamma2", "cos", "sin", "slotmapping"]


@pytest.mark.parametrize(
    ("options", "changes", "status", "match"),
    [
        (SPLIT, {"kvCacheRope": ()}, "DIM", "kvCacheRope"),
        (INT8, {"qNopeScale": ()}, "DIM", "qNopeScale"),
        (FUSED, {"wdqkv": {"format": "nd"}}, "INI_MATCH", "wdqkv"),
        (FUSED, {"wuq": {"dtype": "float16"}}, "INI_MATCH", "wuq"),
        (FUSED, {"deScale0": {"dtype": "float"}}, "INI_MATCH", "deScale0"),
        (FUSED, {"input": (1025, 7168)}, "DIM", "at most 1024 tokens, got 1025"),
        (FUSED, {"kvCache": (2, 129, 1, 576)}, "DIM", "1 to 128, or 256"),
        (NZ, {"kvCache": (2, 32, 256, 16)}, "DIM", r"\(dim 2\) of 128"),
        (PER_TOKEN, {"input": (5, 1, 7168)}, "PARAM", "got 1 and int8 weights"),
        (PER_TOKEN, HALF_WEIGHTS, "PARAM", "got 7168 and float16 weights"),
        ({"quant_mode": 4}, HALF_WEIGHTS, "PARAM", "quantMode is not 0"),
        (FUSED, {"input": (5, 1, 7168)}, "DIM_NUM", "input"),
        (FUSED, {"input": (5, 2047)}, "DIM", "2048 to 8192"),
        (FUSED, {"input": (5, 8193)}, "DIM", "2048 to 8192"),
        (FUSED, {"wuk": (3, 128, 512)}, "DIM", r"deScale1.*\[576\], got \[384\]"),
        (FUSED, {"gamma1": (7,), "cos": (5, 1, 64)}, "DIM", "gamma1"),
        (PER_TOKEN, {"quantScale0": {"shape": (0,), "dtype": "float16"}}, "DIM", "quantScale0"),
        *((FUSED, {slot: (5, 1, 64)}, "DIM_NUM", slot) for slot in ONE_TOO_MANY),
        *((FUSED, {s: (6, 64) if s in ("cos", "sin") else (6,)}, "DIM", s) for s in ONE_TOO_MANY),
    ],
)
def test_input_refusals(options, changes, status, match):
    op, descs = changed(options, changes)
    with refused(status, "infer_shape", match=match):
        op.infer_shape(descs[:24])


@pytest.mark.parametrize(
    ("options", "changes", "status", "rule"),
    [
        (SPLIT, {"qOut0": (5, 2, 7), "kvCacheOut1": (256, 64)}, "DIM_NUM", "output-rank"),
        (FUSED, {"qOut0": (5, 2, 512)}, "DIM", "q-out0-shape"),
        (FUSED, {"kvCacheOut0": (3, 128, 1, 576)}, "DIM", "cache-in-place"),
        (SPLIT, {"kvCacheOut0": (2, 128, 1, 576)}, "DIM", "kv-cache-out0-shape"),
        (SPLIT, {"qOut1": (5, 1, 64)}, "DIM", "q-out1-shape"),
        (SPLIT, {"kvCacheOut1": (1, 128, 1, 64)}, "DIM", "kv-cache-out1-shape"),
    ],
)
def test_output_refusals(options, changes, status, rule):
    op, descs = changed(options, changes)
    tensors = [npu.Tensor(desc) for desc in descs]
    with refused(status, "setup", f"preprocess.{rule}"):
        op.setup(npu.VariantPack(tensors[:24], tensors[24:]))


# Findings. Each is one change to inputs that are silent, beside a like change that stays silent.


def flat(x):
    return x.reshape(-1)


def row(x):
    return x.reshape(1, -1)


def short(x):
    return flat(x)[:-1]


def doubled(x):
    return np.tile(flat(x), 2)


def put(index, value):
    def change(x):
        x = x.copy()
        x[index] = value
        return x

    return change


def copy(x):
    return x.copy()


@pytest.mark.parametrize(
    ("options", "slot", "wrong", "harmless", "rule", "severity"),
    [
        *(
            (INT8, slot, change, row, f"preprocess.{rule}", severity)
            for slot in ("wdqkv", "wuq", "bias0", "bias1", "qNopeScale")
            for change, rule, severity in [
                (short, "overread", "error"),
                (doubled, "surplus", "warning"),
            ]
        ),
        (INT8, "ctkvScale", doubled, row, "preprocess.surplus", "warning"),
        (
            SPLIT,
            "wuk",
            lambda x: x[:, :64],
            lambda x: x.reshape(2, -1),
            "preprocess.overread",
            "error",
        ),
        (SPLIT, "wuk", lambda x: x.swapaxes(1, 2), copy, "preprocess.transposed-wuk", "warning"),
        (
            NZ,
            "kvCache",
            lambda x: x.reshape(2, 512, 128),
            copy,
            "preprocess.cache-shape",
            "warning",
        ),
        (FUSED, "kvCache", lambda x: x[..., :512], copy, "preprocess.cache-shape", "warning"),
        (NZ, "kvCacheRope", lambda x: x[:1], copy, "preprocess.cache-shape", "warning"),
        (SPLIT, "slotmapping", put(1, -2), put(1, -1), "cache.slot-range", "error"),
        (NZ, "slotmapping", put(1, 256), put(1, 255), "cache.slot-range", "error"),
        (SPLIT, "slotmapping", put([1, 2], 9), put([1, 2], -1), "cache.repeated-slot", "warning"),
        *(
            (INT8, slot, put(0, 0), put(0, 2**-4), "preprocess.zero-divisor", "error")
            for slot in ("quantScale0", "quantScale1", "ctkvScale")
        ),
        (INT8, "qNopeScale", put(1, 0), put(1, 1), "preprocess.zero-factor", "warning"),
        (INT8, "deScale1", put(..., 0), put(3, 0), "preprocess.zero-factor", "warning"),
    ],
)
def test_findings(options, slot, wrong, harmless, rule, severity):
    params, inputs = sample(options)
    inputs["slotmapping"] = np.arange(5, dtype=np.int32)
    twin = inputs | {slot: harmless(inputs[slot])}
    testing.launch(params, twin, npu.Device(sanitize="strict"))
    inputs[slot] = wrong(inputs[slot])
    with found(rule, severity, match=slot):
        testing.launch(params, inputs, npu.Device(sanitize="strict"))
    testing.launch(params, inputs, npu.Device(sanitize="off"))


def test_an_unknown_quant_mode_is_undefined():
    _, inputs = sample(SPLIT)
    with found("preprocess.unknown-quant-mode", match="quantMode 6"):
        testing.launch(npu.ops.MlaPreprocess(quant_mode=6, **SPLIT), inputs)


@pytest.mark.parametrize(
    ("shape", "rule"), [((5, 2, 511), "overrun"), ((6, 2, 512), "output-shape")]
)
def test_nz_output_shapes_are_only_reported(shape, rule):
    (params, inputs), device = sample(NZ), npu.Device(sanitize="warn")
    op, tensors = npu.Operation(params, device), testing.to_device(params, inputs, device)
    query, *others = op(*tensors)
    op(*tensors, out=[device.empty(dataclasses.replace(query.desc, shape=(5, 1024))), *others])
    assert not device.findings
    op(*tensors, out=[device.empty(dataclasses.replace(query.desc, shape=shape)), *others])
    assert [finding.rule for finding in device.findings] == [f"tensor.{rule}"]


def test_float16_scales_are_read_as_bfloat16():
    (params, inputs), device = sample(INT8 | PER_TOKEN, "bfloat16"), npu.Device(sanitize="warn")
    inputs["ctkvScale"] = np.array([1 / 32], ml_dtypes.bfloat16).view(np.float16)
    check(params, inputs, device)
    (finding,) = device.findings
    assert finding.rule == "preprocess.scale-bits"
    assert "float16 1.25 is read as the bf16 0.03125" in finding.message


def test_an_all_zero_token_has_no_scale():
    params, inputs = sample(INT8 | PER_TOKEN)
    inputs["input"] = put(2, -0.0)(inputs["input"])
    check(params, inputs)  # Its beta keeps it from zero.
    inputs["beta0"] = np.zeros_like(inputs["beta0"])
    with found("preprocess.zero-token", "warning", match="token 2 is"):
        check(params, inputs)
    inputs["slotmapping"] = put(2, -1)(inputs["slotmapping"])
    testing.launch(params, inputs, npu.Device(sanitize="strict"))
    zeros = np.zeros_like(inputs["beta1"])
    with found("preprocess.zero-token", "warning", match="token 0.*3 more"):
        check(params, inputs | {"gamma1": zeros, "beta1": zeros})


@pytest.mark.parametrize("mode", [FUSED, SPLIT, INT8])
def test_an_all_zero_token_poisons_its_own_rows(mode):
    (params, inputs), device = sample(mode | PER_TOKEN), npu.Device()
    inputs["beta0"] = np.zeros_like(inputs["beta0"])
    sound = testing.launch(params, inputs)
    inputs["input"] = put(2, 0)(inputs["input"])
    outputs = npu.Operation(params, device)(*testing.to_device(params, inputs, device))
    for output, before in zip(outputs, sound, strict=True):
        got, width = output.numpy(), before.shape[-1] * before.itemsize
        changed = (got.view("u1") != before.view("u1")).reshape(-1, width).any(axis=1)
        marks = output.buffer.shadow.read(width, np.arange(len(changed)))
        assert changed.any() and ((marks & Mark.POISON != 0) == changed).all()
        assert (got.view("u1").reshape(-1, width)[changed] == POISON).all()
    assert (outputs[0].numpy()[2].view("u1") == POISON).all()


def test_an_operation_keeps_the_route_of_its_first_setup():
    params, device = npu.ops.MlaPreprocess(cache_mode=1), npu.Device()
    op = npu.Operation(params, device)

    def launch(hidden):
        op(*testing.to_device(params, testing.make_inputs(params, hidden=hidden, heads=1), device))

    launch(2048)
    for _ in range(2):  # The second hits the setup cache.
        with found("launch.changed-route"):
            launch(7168)
    launch(2048)
