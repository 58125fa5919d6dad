"""What every operator must do, checked from its modes, samples and reference alone."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from sim_npu.device import Device
from sim_npu.errors import LaunchError, SanitizerError
from sim_npu.ops import Declared, Operator, Require
from sim_npu.ops.define.protocol import EXACT
from sim_npu.runtime import Operation
from sim_npu.tensor import Tensor, TensorDesc
from sim_npu.tensor.shadow import Mark
from sim_npu.testing.comparison import compare_outputs
from sim_npu.testing.inputs import make_inputs, reference, to_device
from sim_npu.verdict import reporter

_LARGEST_EDGE = 4096


def check_operator(params: Operator | type[Operator], **sizes: Any) -> None:
    """Raises `AssertionError` unless these parameters, or each mode of a class, keep the contract.

    1. In float16 and bfloat16, a sample matches the reference, has no finding and has a cost.
    2. So does each size at a limit up to 4096 that a `Require` states, or the gate refuses it.
    3. A first input without rows is refused by the gate.
    4. A first input that was never written is reported, or leaves an output uninitialised.
    """
    __tracebackhide__ = True
    if isinstance(params, type):
        for options in params.modes.values() or [{}]:
            check_operator(params(**options), **sizes)
        return
    for dtype in ("float16", "bfloat16"):
        _check_results(params, make_inputs(params, dtype=dtype, **sizes))
    for edge in _edges(params):
        try:
            inputs = make_inputs(params, **sizes | edge)
        except ValueError:
            continue
        try:
            _check_results(params, inputs)
        except LaunchError:
            continue
    _check_first_input(params, make_inputs(params, **sizes))


def _edges(params: Operator) -> Iterator[dict[str, int]]:
    for rule in params.rules if isinstance(params, Declared) else ():
        if isinstance(rule, Require) and isinstance(params, Declared):
            limits = {int(limit) for limit in re.findall(r"<=? (\d+)\b", rule.condition)}
            for name in sorted(rule.names & params.sizes.keys()):
                yield from ({name: n + d} for n in limits if n <= _LARGEST_EDGE for d in (0, 1))


def _check_results(params: Operator, inputs: dict[str, np.ndarray]) -> None:
    op = Operation(params, device := Device(sanitize="strict"))
    tensors = to_device(params, inputs, device)
    with device.trace() as trace:
        outputs = op(*tensors)
    got = [
        np.where(_poison(each), 0, each.numpy()).astype(each.desc.dtype.numpy) for each in outputs
    ]
    for result in compare_outputs(params, inputs, got, reference(params, inputs)):
        assert result.passed, f"{params}: {result}"
    descs = {name: each.desc for name, each in zip(op.signature.slots, tensors, strict=False)}
    copies = all(params.tolerance(descs, slot.name) == EXACT for slot in op.signature.outputs)
    costs = trace.summary().operators.values()
    assert all(each.bytes for each in costs), f"{params} moves no bytes."
    assert copies or any(each.flops for each in costs), f"{params} costs no arithmetic."


def _poison(tensor: Tensor) -> np.ndarray:
    """Which elements are uninitialised."""
    assert tensor.buffer
    marks = tensor.buffer.shadow.read(
        tensor.desc.dtype.numpy.itemsize, np.arange(tensor.desc.numel)
    )
    return (marks & Mark.POISON != 0).reshape(tensor.desc.shape)


def _check_first_input(params: Operator, inputs: dict[str, np.ndarray]) -> None:
    op = Operation(params, device := Device(sanitize="strict"))
    first, *others = to_device(params, inputs, device)
    none = TensorDesc(first.desc.dtype, (0, *first.desc.shape[1:]), first.desc.format)
    if not op.signature.inputs[0].optional:
        try:
            op.infer_shape([none, *(each.desc for each in others)])
        except LaunchError:
            pass
        else:
            raise AssertionError(f"{params} takes a first input without rows.")
    before = sum(_poison(each).sum() for each in op(first, *others))
    try:
        after = sum(_poison(each).sum() for each in op(device.empty(first.desc), *others))
    except SanitizerError as error:
        return reporter.expected(error)
    assert after > before, f"{params} turns uninitialised memory into results that count as valid."
