from dataclasses import replace

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import acl, testing
from tests.helpers import Decode, refused

INVALID = "ACL_ERROR_INVALID_PARAM"
LAUNCHERS = [acl.execute, acl.execute_v2, acl.compile_and_execute]
EMPTY = [acl.TensorDesc("int32", (0, 2))]


class Join:
    """A concatenation, as ACL's lists."""

    def __init__(self):
        self.device = npu.Device(sanitize="strict")
        self.parts = [self.device.tensor([[1, 2]]), self.device.tensor([[3, 4], [5, 6]])]
        self.out = self.device.zeros(npu.TensorDesc("int32", (3, 2)))
        self.input_descs, self.inputs = acl.describe({"x": self.parts})
        self.output_descs, self.outputs = acl.describe(self.out)

    def __call__(self, entry, name="ConcatD", **changes):
        lists = ["input_descs", "output_descs"] + ["inputs", "outputs"] * (entry in LAUNCHERS)
        return entry(self.device, name, **{key: vars(self)[key] for key in lists} | changes)

    @property
    def done(self):
        return self.out.numpy().tolist() == [[1, 2], [3, 4], [5, 6]]


@pytest.fixture
def join():
    return Join()


@pytest.mark.parametrize("entry", LAUNCHERS)
def test_a_group_feeds_a_list(join, entry):
    join(entry)
    assert join.done


def test_a_count_serves_without_group_names(join):
    join(acl.execute_v2, input_descs=acl.describe(*join.parts)[0], attrs={"N": 2})
    assert join.done


def test_empty_outputs_and_bad_buffers_are_checked_in_each_entrys_order(join):
    bad = {"inputs": [acl.DataBuffer(None, 8), join.inputs[1]]}
    join(acl.execute_v2, "Unknown", output_descs=EMPTY, **bad)
    join(acl.execute, output_descs=EMPTY, inputs=None)
    join(acl.compile_and_execute, output_descs=EMPTY, flag=1)
    with refused(INVALID, "runtime", "acl.buffer"):
        join(acl.compile_and_execute, output_descs=EMPTY, **bad)
    with refused(INVALID, "runtime", "acl.buffer", "input 0"):
        join(acl.execute_v2, outputs=[None], **bad)
    with refused(INVALID, "execute", "launch.address"):
        join(acl.execute, **bad)
    assert not join.out.numpy().any()


@pytest.mark.parametrize("entry", [*LAUNCHERS, acl.compile, acl.create_handle])
def test_what_every_entry_refuses(join, entry):
    with refused(INVALID, "runtime", "acl.null"):
        join(entry, None, output_descs=EMPTY)
    with refused(INVALID, "runtime", "acl.null"):
        join(entry, input_descs=[None], output_descs=EMPTY)
    with refused("OP_NOT_FOUND", "create"):
        join(entry, "Unknown")
    with refused("OP_INPUT_NOT_MATCH", "runtime", "acl.input-count"):
        join(entry, attrs={"N": 3})
    with refused("OP_INPUT_NOT_MATCH", "runtime", "acl.group"):
        join(entry, input_descs=acl.describe({"y": join.parts})[0], attrs={"N": 2})
    with refused("ACLNN_ERR_PARAM_INVALID", "infer_shape", "concat-d.shapes"):
        join(entry, attrs={"concat_dim": 1})


@pytest.mark.parametrize("entry", [acl.compile, acl.compile_and_execute])
def test_flag_and_path(join, entry):
    with refused("API_NOT_SUPPORT", "runtime", "acl.compile-flag"):
        join(entry, None, flag=2)
    with refused(INVALID, "runtime", "acl.compile-path"):
        join(entry, flag=acl.CompileFlag.UNREGISTERED)
    with pytest.raises(npu.UnsupportedError):
        join(entry, flag=1, path="my_operator")


def test_host_tensors_launch_but_compile_only_as_constants(join):
    descs, buffers = acl.describe({"x": [npu.host_tensor([[1, 2]]), join.parts[1]]})
    for entry in acl.compile, acl.create_handle:
        with refused("API_NOT_SUPPORT", "runtime", "acl.host-tensor"):
            join(entry, input_descs=descs)
        join(entry, input_descs=[replace(desc, constant=True) for desc in descs])
    join(acl.compile_and_execute, input_descs=descs, inputs=buffers)
    assert join.done


def test_handles(join):
    handle = join(acl.create_handle)
    with refused(INVALID, "runtime", "acl.null"):
        acl.execute_with_handle(None, join.inputs, join.outputs)
    with refused(INVALID, "runtime", "acl.null"):
        acl.execute_with_handle(handle, [None], [acl.DataBuffer()])
    acl.execute_with_handle(handle, [], [acl.DataBuffer(join.out, 0)] * 2)
    with refused("OP_INPUT_NOT_MATCH", "runtime"):
        acl.execute_with_handle(handle, [], [])
    with refused("OP_OUTPUT_NOT_MATCH", "runtime"):
        acl.execute_with_handle(handle, join.inputs, [])
    with refused(INVALID, "execute", "launch.data-size"):
        acl.execute_with_handle(handle, join.inputs, [acl.DataBuffer(join.out, 8)])
    assert not join.done
    acl.execute_with_handle(handle, join.inputs, join.outputs)
    assert join.done


def test_dynamic_dims(join):
    dynamic = acl.TensorDesc("int32", (-1, 2), group="x")
    join(acl.compile, input_descs=[dynamic] * 2)
    with refused(INVALID, "infer_shape", "tensor.size"):
        join(acl.execute_v2, input_descs=[dynamic] * 2)
    join(acl.execute_v2, output_descs=[dynamic])
    assert join.done


def test_the_launch_goes_to_the_given_stream(join):
    stream = join.device.stream()
    with stream.capture() as recording:
        join(acl.execute_v2, stream=stream)
    assert not join.done
    recording.replay()
    assert join.done
    with refused(INVALID, "runtime", "acl.stream"):
        join(acl.execute_v2, stream=npu.Device().stream())


def test_two_groups_feed_the_merge():
    device, params = npu.Device(), npu.ops.AttentionUpdate(sp=3)
    arrays = testing.make_inputs(params, dtype="float16")
    tensors = testing.to_device(params, arrays, device)
    out = device.empty(tensors[-1].desc)
    outputs = acl.describe(out, npu.Tensor())
    inputs = acl.describe({"lse": tensors[:3], "go": tensors[3:]})
    acl.execute_v2(device, "AttentionUpdate", *inputs, *outputs)
    np.testing.assert_allclose(out.numpy(), testing.reference(params, arrays)[0], atol=2e-3)
    swapped = acl.describe({"go": tensors[3:], "lse": tensors[:3]})
    with refused("OP_INPUT_NOT_MATCH", "runtime", "acl.group", "at inputs 3 to 5, got 0 to 2"):
        acl.execute_v2(device, "AttentionUpdate", *swapped, *outputs)


def test_an_atb_operator_is_reachable_by_name():
    device = npu.Device()
    decode = Decode(device)
    name, attrs = "MultiLatentAttention", decode.params.to_json()
    (descs, buffers), outputs = acl.describe(*decode.inputs), acl.describe(decode.out)
    acl.execute_v2(device, name, descs, buffers, *outputs, attrs)
    np.testing.assert_allclose(decode.out.numpy(), decode.expected, atol=4e-3)
    descs[0] = replace(descs[0], dtype="int16")
    with refused("UNSUPPORTED_DATA_TYPE", "infer_shape", "tensor.dtype-format"):
        acl.execute_v2(device, name, descs, buffers, *outputs, attrs)
