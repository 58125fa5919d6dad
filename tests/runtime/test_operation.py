import dataclasses
import pickle

import numpy as np
import pytest
from helpers import Decode, found, mla, refused

import sim_npu as npu
from sim_npu import testing


def test_one_setup_serves_many_executes_on_new_buffers(it, device):
    unallocated = [npu.Tensor(t.desc, host=t.host) for t in it.inputs]
    size = it.op.setup(npu.VariantPack(unallocated, [npu.Tensor(it.out.desc)]))
    assert size > 0 and size % 512 == 0
    workspace = device.empty(npu.TensorDesc("uint8", (size + 1,)))
    for out in (it.out, device.empty(it.out.desc)):
        it.op.execute(npu.VariantPack(it.inputs, [out]), workspace=workspace)
        device.synchronize()
        testing.assert_close(out, it.expected)


def test_call_takes_slots_by_name_in_either_spelling_and_an_output(it):
    q, q_rope, kv, kv_rope, table, lengths = it.inputs
    result = it.op(
        q, q_rope, context_lens=lengths, blockTables=table, kv_cache=kv, kv_cache_rope=kv_rope,
        out=it.out,
    )  # fmt: skip
    assert result == (it.out,)
    testing.assert_close(it.out, it.expected)


def test_call_explains_missing_unknown_and_surplus_inputs(it):
    for args, named, message in [
        (it.inputs[:5], {}, "lacks contextLens"),
        (it.inputs, {"mask": it.out}, "no input 'mask'"),
        (it.inputs, {"query": it.out}, "query twice"),
        ([*it.inputs, it.out], {}, "expected 6 inputs"),
    ]:
        with refused("IN_TENSOR_NUM", "infer_shape", match=message):
            it.op(*args, **named)
    with pytest.raises(TypeError, match=r"device\.tensor"):
        it.op(*it.arrays.values())


def test_execute_needs_a_setup_that_succeeded(it):
    with refused("INVALID_PARAM", "execute", "launch.setup-first"):
        it.op.execute(it.pack)
    it.op.setup(it.pack)
    with refused("IN_TENSOR_NUM", "setup", match="1 outputs"):
        it.op.setup(npu.VariantPack(it.inputs, []))
    with refused("INVALID_PARAM", "execute", "launch.setup-first"):
        it.op.execute(it.pack)


def test_lengths_must_be_on_the_host(it, device):
    it.pack.inputs[5] = device.tensor(it.arrays["contextLens"])
    with refused("INVALID_PARAM", "setup", "mla.host-lengths", "host_tensor"):
        it.op.setup(it.pack)


def test_lengths_are_read_at_every_setup(it):
    it.op(*it.inputs)
    it.arrays["contextLens"][0] = 3
    testing.assert_close(it.op(*it.inputs), testing.reference(it.params, it.arrays))


def test_context_rules(it, device):
    context = npu.Context(device)
    assert device.memory.in_use > 96 << 20
    it.op.setup(it.pack, context=context)
    with refused("INVALID_PARAM", "execute", "launch.stream"):
        it.op.execute(it.pack, context=context)
    context.streams = [device.default_stream]
    with refused("INVALID_PARAM", "execute", "launch.context"):
        it.op.execute(it.pack, context=npu.Context(device))
    it.op.execute(it.pack, context=context)
    it.op.stream_id = 1
    with refused("OUT_OF_HOST_MEMORY", "setup", "launch.stream-id"):
        it.op.setup(it.pack, context=context)
    with refused("INVALID_PARAM", "runtime"):
        context.streams = []


def test_a_refused_execute_changes_nothing(it, device):
    size = it.op.setup(it.pack)
    q, *rest = it.inputs

    def first(tensor):
        return npu.VariantPack([tensor, *rest], [it.out])

    for rule, pack, workspace in [
        ("launch.workspace", it.pack, device.empty(npu.TensorDesc("uint8", (size - 1,)))),
        ("launch.workspace", it.pack, npu.Tensor(data_size=size)),
        ("launch.count", npu.VariantPack(rest, [it.out]), None),
        ("launch.count", npu.VariantPack(it.inputs, []), None),
        ("launch.data-size", first(dataclasses.replace(q, data_size=q.data_size + 2)), None),
        ("launch.address", first(npu.Tensor(q.desc, data_size=q.data_size)), None),
    ]:
        with refused("INVALID_PARAM", "execute", rule):
            it.op.execute(pack, workspace=workspace)
    assert np.isnan(it.out.numpy()).all()


def test_execute_keeps_the_descriptors_of_setup():
    it = Decode(npu.Device(sanitize="off"))
    it.op.setup(it.pack)
    it.inputs[0].desc = npu.TensorDesc("int16", (2 * 16 * 512,))
    it.op.execute(it.pack)
    testing.assert_close(it.out, it.expected)


def test_an_empty_pack_reuses_the_memory_last_given(it, device):
    it.op.setup(it.pack)
    other = device.empty(it.out.desc)
    it.op.prelaunch(npu.VariantPack(it.inputs, [other]))
    assert np.isnan(other.numpy()).all()
    it.op.execute(npu.VariantPack())
    testing.assert_close(other, it.expected)
    assert np.isnan(it.out.numpy()).all()


def test_memory_that_the_kernel_cannot_use_is_a_finding(it, device):
    q, *rest = it.inputs
    with found("tensor.host-only", match=r"input 0 \(query\)"):
        it.op(npu.host_tensor(it.arrays["query"]), *rest)
    with found("tensor.overrun", match="buffer holds 4"):
        it.op(npu.Tensor(q.desc, device.tensor([0]).buffer), *rest)
    with found("tensor.overrun", match=r"writes \[2, 16, 512\] into \[8\]"):
        it.op(*it.inputs, out=device.empty(npu.TensorDesc("float16", (8,))))


def test_a_larger_output_is_filled_from_its_start():
    device = npu.Device()
    it = Decode(device)
    (out,) = it.op(*it.inputs, out=device.tensor(np.full((3, 16, 512), 7, np.float16)))
    testing.assert_close(out.numpy()[:2], it.expected)
    assert (out.numpy()[2] == 7).all()
    assert [finding.rule for finding in device.findings] == ["tensor.output-shape"]


def test_errors_survive_pickling(device):
    with refused("INVALID_PARAM", "create", "mla.heads") as caught:
        npu.Operation(mla(20), device)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_call_that_never_reaches_setup_leaves_an_earlier_setup_its_memory(it):
    it.op.setup(it.pack)
    with pytest.raises(TypeError, match="expected a Tensor, got TensorDesc"):
        it.op(*it.inputs, out=it.out.desc)
    it.op.execute(npu.VariantPack([], []))
    testing.assert_close(it.out, it.expected)


def test_a_stream_is_not_taken_for_a_context(it, device):
    with pytest.raises(TypeError, match="expected a Context, got Stream"):
        it.op(*it.inputs, context=device.default_stream)


def test_an_array_of_rank_0_is_an_integer_but_not_a_list():
    assert mla(np.array(16)) == mla(16)
    for wrong in ({"heads": np.array(16.0)}, {"heads": np.True_}, {"rsv": np.array(0)}):
        with refused("INVALID_PARAM", "create", "param.type"):
            mla(**wrong)
