"""Valid inputs for any operator, the way onto a device, and the float64 reference."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sim_npu.device import Device
from sim_npu.device.limits import LIFTABLE
from sim_npu.gate import Signature
from sim_npu.ops import Operator
from sim_npu.ops.define.samples import UnknownSize
from sim_npu.runtime import Operation
from sim_npu.tensor import DType, Format, Tensor, host_tensor

Inputs = Mapping[str, Any] | Sequence[Any]
"""Arrays or tensors, by slot name in either spelling, or in slot order."""


def signature_of(params: Operator) -> Signature:
    """Raises `LaunchError` if no device would create these parameters, whatever it relaxed."""
    return Operation(params, Device(relax=LIFTABLE)).signature


def make_inputs(
    params: Operator, *, dtype: Any = "bfloat16", seed: int = 0, **sizes: Any
) -> dict[str, np.ndarray]:
    """Valid, seeded NumPy inputs by slot name, in slot order.

    They are made to expose mistakes: the softmax is peaked, some heads give most of their weight to
    the first key, the last key or a page's edge, pages are shuffled, and unused cache rows hold
    NaN. `sizes` depend on the operator, and `sim-npu explain` lists them; attention takes
    `lengths=[...]` and `q_lengths=`.
    """
    half = DType.of(dtype)
    if half not in (DType.FLOAT16, DType.BF16):
        raise ValueError(f"dtype must be float16 or bfloat16, got {half}.")
    signature_of(params)
    try:
        return dict(params.sample(np.random.default_rng(seed), half.numpy, **sizes))
    except TypeError as error:
        if "unexpected keyword" not in str(error):
            raise
        size = str(error).split()[-1]
        message = f"{params.name} takes no size {size} in this mode. {params.sample_help()}"
        raise UnknownSize(message) from None


def by_slot(signature: Signature, inputs: Inputs) -> dict[str, Any]:
    """The inputs under their slots' own names, in slot order, without absent optional ones."""
    slots = signature.inputs
    names = ", ".join(slot.name for slot in slots)
    if not isinstance(inputs, Mapping):
        if len(inputs) > len(slots):
            raise ValueError(f"{signature.name} takes {names}, got {len(inputs)} inputs.")
        inputs = {slot.name: value for slot, value in zip(slots, inputs, strict=False)}
    given: dict[str, Any] = {}
    for spelling, value in inputs.items():
        name = signature.input_name(spelling)
        if name is None or name in given:
            problem = f"got {name} twice" if name else f"has no input {spelling!r} in this mode"
            raise ValueError(f"{signature.name} {problem}. Its inputs are {names}.")
        if value is not None and not (isinstance(value, Tensor) and value.is_empty):
            given[name] = value
    if missing := [slot.name for slot in slots if slot.name not in given and not slot.optional]:
        raise ValueError(f"{signature.name} lacks {', '.join(missing)}. Its inputs are {names}.")
    return {slot.name: given[slot.name] for slot in slots if slot.name in given}


def to_numpy(value: Any) -> np.ndarray:
    """A torch tensor may be on any device, in bfloat16, or part of a graph."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            return value.float().numpy().astype(DType.BF16.numpy)
    return value.numpy() if isinstance(value, Tensor) else np.asarray(value)


def to_device(params: Operator, inputs: Inputs, device: Device) -> list[Tensor]:
    """Tensors in slot order, each on the host or the device and tagged as its slot wants."""
    signature = Operation(params, device).signature
    given = by_slot(signature, inputs)
    tensors = []
    for slot in signature.inputs:
        value = given.get(slot.name, Tensor())
        if not isinstance(value, Tensor):
            format = slot.format
            if isinstance(format, str):  # Either layout will do, and NZ is the one of rank 4.
                format = Format.FRACTAL_NZ if np.ndim(value) == 4 else Format.ND
            value = host_tensor(value) if slot.host else device.tensor(value, format=format)
        tensors.append(value)
    return tensors


def launch(
    params: Operator, inputs: Inputs, device: Device | None = None
) -> tuple[np.ndarray, ...]:
    """Uploads the inputs, launches once and returns the outputs as NumPy arrays."""
    device = device or Device()
    outputs = Operation(params, device)(*to_device(params, inputs, device))
    return tuple(output.numpy() for output in outputs)


def reference(params: Operator, inputs: Inputs) -> tuple[np.ndarray, ...]:
    """What the outputs should be, from float64 NumPy that shares no code with the kernels."""
    given = by_slot(signature_of(params), inputs)
    return tuple(params.reference({name: to_numpy(value) for name, value in given.items()}))
