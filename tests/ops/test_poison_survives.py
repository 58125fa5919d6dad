"""No operator makes valid results of uninitialised memory, and padding spoils only its own rows."""

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import ops, testing
from sim_npu.runtime import Launcher
from sim_npu.tensor.shadow import Mark
from sim_npu.verdict import reporter

BUILT_IN = [kind for kind in ops.operators() if kind.__module__.startswith("sim_npu.")]
NUMBERS = ("x", "bias", "scale", "descale", "zeropoints", "offset", "weight", "var", "updates")
"""How the names of 32-bit and 64-bit integer inputs start, if they are no index or length."""


def poisoned(tensor):
    size, count = tensor.desc.dtype.numpy.itemsize, tensor.desc.numel
    marks = tensor.buffer.shadow.read(size, np.arange(count))
    return (marks & Mark.POISON != 0).reshape(tensor.shape)


def launched(params, arrays, **rows):
    """Which elements of each output are poison, if these rows of these inputs are.

    Their values stay valid, so that nothing but the marks can give them away.
    """
    op = npu.Operation(params, device := npu.Device())
    tensors = testing.to_device(params, arrays, device)
    for slot, tensor in zip(op.signature.inputs, tensors, strict=False):
        if slot.name in rows:
            at = np.arange(tensor.shape[0])[rows[slot.name]]
            tensor.buffer.shadow.write(tensor.desc.nbytes // tensor.shape[0], at, Mark.POISON)
    return [poisoned(each) for each in op(*tensors)]


def inputs_in_use(params, arrays):
    launcher = Launcher(params, device := npu.Device())
    tensors = testing.to_device(params, arrays, device)
    plan = launcher.plan(npu.VariantPack(tensors, map(npu.Tensor, launcher.infer_shape(tensors))))
    unread = plan.operator.unread(plan.call, plan.details)
    slots = launcher.signature.inputs
    return [x.name for x in slots if x.name in arrays and not x.host and x.name not in unread]


@pytest.mark.parametrize("kind", BUILT_IN, ids=lambda kind: kind.__name__)
def test_each_uninitialised_input_is_an_error_or_reaches_an_output(kind):
    tried = {"value"} if "SparseFlash" in kind.__name__ else set()  # The keys serve as values.
    for options in kind.modes.values() or [{}]:
        arrays = testing.make_inputs(params := kind(**options))
        for name in inputs_in_use(params, arrays):
            if name in tried:
                continue
            tried.add(name)
            steers = arrays[name].dtype in (np.int32, np.int64)
            steers &= not name.lower().startswith(NUMBERS) or name == "offsetIndex"
            try:
                outputs = launched(params, arrays, **{name: slice(None)})
            except npu.SanitizerError as error:
                reporter.expected(error)
                rules = [finding.rule for finding in error.findings]
                assert not steers or "memory.poisoned-index" in rules, name
            else:
                assert not steers, f"{name} is used although it is uninitialised."
                assert any(each.any() for each in outputs), name
    assert len(tried) > ("SparseFlash" in kind.__name__)


def rows_of(output):
    return np.flatnonzero(output.reshape(len(output), -1).any(axis=1)).tolist()


def test_an_input_that_starts_with_the_outputs_axis_spoils_only_its_own_rows():
    arrays = testing.make_inputs(params := ops.MoeTokenUnpermute())
    assert rows_of(*launched(params, arrays)) == []
    assert rows_of(*launched(params, arrays, probs=[1, 5])) == [1, 5]


def test_a_weight_spoils_every_row():
    arrays = testing.make_inputs(params := ops.WeightQuantBatchMatmul())
    assert launched(params, arrays, weight=[3])[0].all()


def test_the_scales_of_padding_go_where_their_rows_do():
    params = ops.MoeInitRouting(**next(iter(ops.MoeInitRouting.modes.values())))
    arrays = testing.make_inputs(params)
    alone, *_ = launched(params, arrays, x=[-1])
    both, *_ = launched(params, arrays, x=[-1], scale=[-1])
    assert 0 < len(rows_of(alone)) < len(alone) and rows_of(both) == rows_of(alone)


@pytest.mark.parametrize("kind", [ops.SparseFlashAttention, ops.FusedInferAttentionScore])
def test_unattended_pages_of_a_cache_that_is_key_and_value_spoil_nothing(kind):
    params = kind(**next(iter(kind.modes.values())))
    op = npu.Operation(params, device := npu.Device(sanitize="strict"))
    arrays = testing.make_inputs(params)
    query, key, _, *others = testing.to_device(params, arrays, device)
    unused = ~np.isin(np.arange(key.shape[0]), arrays["blockTable"])
    key.buffer.shadow.write(key.desc.nbytes // len(unused), np.flatnonzero(unused), Mark.POISON)
    assert unused.any() and not poisoned(op(query, key, key, *others)[0]).any()


def test_an_operator_that_states_no_rule_passes_poison_on():
    class Doubled(ops.Declared):
        inputs = {"x": ops.T("rows width"), "gain": ops.T("width")}
        outputs, sizes = {"y": ops.T("rows width")}, {"rows": 4, "width": 4}

        def compute(self, call, plan, spoiled):
            return {"y": call.array("x") * call.array("gain")}

    arrays = testing.make_inputs(params := Doubled())
    assert rows_of(*launched(params, arrays)) == []
    assert rows_of(*launched(params, arrays, x=[2])) == [2]
    assert rows_of(*launched(params, arrays, x=[2], gain=[1])) == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", [ops.MoeGatingTopK, ops.MoeGatingTopKSoftmax])
def test_the_experts_of_a_padded_token_are_valid_although_its_weights_are_not(kind):
    params = kind(**next(iter(kind.modes.values())))
    weights, experts, _ = launched(params, testing.make_inputs(params), x=[2])
    assert rows_of(weights) == [2] and not experts.any()


def test_a_padded_token_may_attend_the_keys_that_the_indexer_chose_for_it():
    params = ops.SparseFlashAttention(**next(iter(ops.SparseFlashAttention.modes.values())))
    arrays = testing.make_inputs(params)
    assert rows_of(launched(params, arrays, query=[0], sparseIndices=[0])[0]) == [0]
