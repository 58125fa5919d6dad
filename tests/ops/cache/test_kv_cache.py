import numpy as np
import pytest

import sim_npu as npu
from sim_npu import testing
from sim_npu.ops.cache.cache_modes import CacheMode
from sim_npu.tensor.shadow import Mark
from tests.helpers import check, found, refused


def write(mode="PA", **sizes):
    params = npu.ops.KvRmsNormRopeCache(cache_mode=mode, is_output_kv=True, epsilon=0.25)
    return params, testing.make_inputs(params, **sizes)


@pytest.mark.parametrize("mode", CacheMode, ids=lambda mode: mode.name)
@pytest.mark.parametrize("sizes", [{}, {"int8": True}, {"v": True, "dtype": "float16"}], ids=str)
def test_every_mode_matches_the_reference(mode, sizes):
    params, inputs = write(mode, tokens=37, seed=int(mode), **sizes)
    inputs["index"].flat[1] = -1
    check(params, inputs)


def test_one_int8_cache_with_one_scale_and_one_angle_a_request():
    params, inputs = write("PA_NZ")
    inputs |= {
        "ckvCache": inputs["ckvCache"].astype(np.int8),
        "cKvScale": np.float32([100]),
        "cos": inputs["cos"][:, :, :1],
    }
    inputs["sin"] = inputs["sin"][:, :, :1]
    _, latents, *_ = check(params, inputs)
    assert (latents.min(), latents.max()) == (-128, 127)


def test_int8_rounds_once_and_ties_to_even():
    params, inputs = write(v=True, int8=True)
    inputs["v"][0, 0, 0, :4], inputs["index"][0] = 1, 0
    inputs["cKvScale"][:4] = 0.5, 1.5, 2.5, 100.51
    assert check(params, inputs)[1][0, 0, 0, :4].tolist() == [0, 2, 2, 101]


def test_a_repeated_padding_slot_only_warns():
    params, inputs = write()
    inputs["index"][-3:] = 0
    check(params, inputs, device := npu.Device())
    assert [finding.rule for finding in device.findings] == ["cache.repeated-slot"]


@pytest.mark.parametrize(("mode", "mark"), [("PA", Mark.ND), ("PA_NZ", Mark.NZ)])
def test_pages_remember_their_layout_and_only_poisoned_tokens_are_poison(mode, mark):
    (params, inputs), device = write(mode), npu.Device(sanitize="strict")
    inputs["index"] = np.array([0, 1, 2, 3, 64, -1])
    tensors = testing.to_device(params, inputs, device)
    tensors[0].buffer.shadow.write(2 * 576, np.array([4, 5]), Mark.POISON)
    _, latents, key, _ = npu.Operation(params, device)(*tensors)
    pages = latents.buffer.shadow.read(32 * 512 * 2, np.arange(3))
    assert pages.tolist() == [mark, Mark.WRITTEN, mark | Mark.POISON]
    assert key.buffer.shadow.read(128, np.arange(6)).nonzero()[0].tolist() == [4, 5]


@pytest.mark.parametrize(
    ("mode", "value", "rule"),
    [
        ("PA", 96, "cache.slot-range"),
        ("PA", -2, "cache.slot-range"),
        ("PA_NZ", 2**32, "cache.slot-range"),
        ("PA_BLK_BNSD", 96, "cache.slot-range"),
        ("Norm", 32, "kv-cache.row-range"),
    ],
)
def test_a_stray_index_is_found_and_never_written(mode, value, rule):
    params, inputs = write(mode)
    inputs["index"].flat[0] = -1
    skipped = check(params, inputs)
    inputs["index"].flat[0] = value
    with found(rule, match=f"position 0 .*{value}"):
        testing.launch(params, inputs)
    got = testing.launch(params, inputs, npu.Device(sanitize="off"))
    testing.assert_close(got, skipped, tolerance=0)


@pytest.mark.parametrize(
    ("rule", "change"),
    [
        ("dtype", lambda x: {"gamma": x["gamma"].astype("f4")}),
        ("index-dtype", lambda x: {"index": x["index"].astype("i4")}),
        ("cache-dtype", lambda x: {"kCache": x["kCache"].astype("f2")}),
        ("offset", lambda x: {"cKvOffset": np.float32([0])}),
        ("shapes", lambda x: {"cos": x["cos"][:, :, :2]}),
        ("cache-shapes", lambda x: {"kCache": x["kCache"].swapaxes(1, 2)}),
        ("k-width", lambda x: {"kCache": x["ckvCache"], "ckvCache": x["kCache"]}),
        ("kv-width", lambda x: {"v": x["kv"][..., :128]}),
        ("k-scale", lambda x: {"kRopeScale": np.float32([1])}),
        ("ckv-scale", lambda x: {"ckvCache": x["ckvCache"].astype("i1")}),
        ("page-size", lambda x: {name: x[name][:, :24] for name in ("kCache", "ckvCache")}),
        ("index-shape", lambda x: {"index": x["index"][:5]}),
    ],
)
def test_refusals(rule, change):
    params, inputs = write()
    with refused("", "infer_shape", f"kv-cache.{rule}"):
        testing.launch(params, inputs | change(inputs))
