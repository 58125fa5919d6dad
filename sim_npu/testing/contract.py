"""What every operator must do, checked from its modes, samples and reference alone."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from sim_npu.device import Device
from sim_npu.errors import LaunchError, SanitizerError
from sim_npu.ops import Declared, Operator
from sim_npu.ops.define.protocol import EXACT
from sim_npu.runtime import Operation
from sim_npu.tensor import Tensor, TensorDesc
from sim_npu.tensor.shadow import Mark
from sim_npu.testing.comparison import compare_outputs
from sim_npu.testing.inputs import make_inputs, reference, signature_of, to_device
from sim_npu.verdict import reporter


def check_operator(params: Operator | type[Operator], **sizes: Any) -> None:
    """Raises `AssertionError` unless these parameters, or each mode of a class, keep the contract.

    1. In float16 and bfloat16, a sample matches the reference, has no finding and has a cost.
    2. So does a sample of tiny values, and one with each `eps` or `epsilon` parameter at 0.5.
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
    inputs = make_inputs(params, **sizes)
    _check_results(params, _tiny(params, inputs))
    for changed in _larger_epsilons(params):
        _check_results(changed, inputs)
    _check_first_input(params, inputs)


def _tiny(params: Operator, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Shrinks the first input, and those of its shape, to magnitudes of at most 0.002."""
    slots = params.inputs if isinstance(params, Declared) else {}
    shape, tiny = next(iter(inputs.values())).shape, {}
    for name, x in inputs.items():
        free = x.dtype.kind not in "iub" and not (name in slots and slots[name].values)
        if free and x.shape == shape:
            largest = np.abs(x.astype(float)).max(where=np.isfinite(x), initial=1e-3)
            tiny[name] = (x * (2e-3 / largest)).astype(x.dtype)
    return inputs | tiny


def _larger_epsilons(params: Operator) -> Iterator[Operator]:
    """An epsilon deep inside an operator meets no small value, however small the inputs are."""
    for field in dataclasses.fields(params):
        if {"eps", "epsilon"} & set(field.name.split("_")):
            with contextlib.suppress(LaunchError):
                signature_of(changed := dataclasses.replace(params, **{field.name: 0.5}))
                yield changed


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
