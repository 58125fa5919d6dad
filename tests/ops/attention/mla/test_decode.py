import numpy as np
import pytest
from helpers import check, found, mla

import sim_npu as npu
from sim_npu import testing
from tests.cards import on_the_host


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_decode_reproduces_deepseek_attention(device, dtype):
    import deepseek

    layer, rng, half = (
        deepseek.Layer(heads=16, yarn=True),
        np.random.default_rng(0),
        np.dtype(dtype),
    )
    runs = [layer.forward(rng.standard_normal((n, layer.hidden_size))) for n in (300, 128, 1, 129)]
    caches = [np.full((12, 128, 1, width), np.nan, half) for width in (512, 64)]
    table = rng.permutation(12).astype(np.int32).reshape(4, 3)
    for pages, run in zip(table, runs, strict=True):
        t = np.arange(len(run.latent))
        caches[0][pages[t // 128], t % 128, 0] = run.latent
        caches[1][pages[t // 128], t % 128, 0] = run.key_rope
    query = np.stack([run.query[-1] for run in runs]).astype(half)
    query_rope = np.stack([run.query_rope[-1] for run in runs]).astype(half)
    (out,) = npu.Operation(mla(qk_scale=layer.scale), device)(
        *map(device.tensor, (query, query_rope, *caches, table)),
        npu.host_tensor([len(run.latent) for run in runs]),
    )
    expected = np.stack([run.output[-1] for run in runs])
    error = layer.project(out.numpy().astype(np.float64)) - expected
    # Inputs are rounded to half too, so the error is a few units of that type's precision.
    assert np.linalg.norm(error) / np.linalg.norm(expected) < (
        2**-9 if dtype == "float16" else 2**-6
    )


@on_the_host
def test_new_lengths_compile_nothing(compilations):
    check(mla(), testing.make_inputs(mla(), lengths=[1, 2, 3], blocks=30, table_width=9))
    with compilations() as seen:
        for lengths in ([700, 1, 129], [1100, 0, 5], [128, 128]):
            check(mla(), testing.make_inputs(mla(), lengths=lengths, blocks=30, table_width=9))
    assert seen == []


def test_a_batch_beyond_one_kernel_call():
    lengths = np.random.default_rng(0).integers(0, 40, 260)
    check(mla(8), testing.make_inputs(mla(8), lengths=lengths))


@pytest.mark.parametrize("block", [-1, 7, 2**31 - 1])
def test_a_stray_block_id_is_never_clamped(block):
    inputs = testing.make_inputs(mla(), lengths=[300, 129, 17])
    (expected,) = testing.reference(mla(), inputs)
    inputs["blockTables"][1, 1] = block
    with found("paged.block-id", match=f"sequence 1 has block id {block} at position 1"):
        testing.launch(mla(), inputs)
    for mode in ("warn", "off"):
        (out,) = testing.launch(mla(), inputs, npu.Device(sanitize=mode))
        assert np.isnan(out[1]).all()
        testing.assert_close(out[::2], expected[::2])


@pytest.mark.parametrize("length", [385, 2**31 - 1])
def test_a_length_beyond_the_table_changes_no_output(device, length):
    inputs = testing.make_inputs(mla(), lengths=[300, 129, 17])
    inputs["contextLens"][0] = length
    out = device.tensor(np.ones_like(inputs["query"]))
    with found("paged.table-width", match=f"sequence 0 has length {length}.*384 tokens"):
        npu.Operation(mla(), device)(*testing.to_device(mla(), inputs, device), out=out)
    assert (out.numpy() == 1).all()


def test_a_zero_length_leaves_its_rows_unwritten(device):
    params = mla(calc_type="ring")
    inputs = testing.make_inputs(params, lengths=[300, 0, 129])
    out, lse = check(params, inputs)
    assert not out[1].any() and not lse[1].any()
    given = [device.tensor(np.full_like(each, 7)) for each in (out, lse)]
    npu.Operation(params, device)(*testing.to_device(params, inputs, device), out=given)
    for tensor, written in zip(given, (out, lse), strict=True):
        assert (tensor.numpy()[1] == 7).all()
        np.testing.assert_array_equal(tensor.numpy()[::2], written[::2])
