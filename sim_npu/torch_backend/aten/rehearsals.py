"""The results of an operator that is to run later, from a rehearsal on `meta`."""

from typing import Any, NamedTuple

import torch

from sim_npu import _shortcuts
from sim_npu.device import Device, Stream
from sim_npu.device.tasks.task import WRITE
from sim_npu.runtime.memo import remembered
from sim_npu.torch_backend.aten.launches import in_order, moved, unbacked
from sim_npu.torch_backend.aten.operators import SEQUENCES, Arguments, Operator, Tensors, replaced
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.tensors import memory

_META = torch.device("meta")


class _Rehearsal(NamedTuple):
    result: Any
    written: list[tuple[int, torch.Tensor]]
    """Each twin that was written, after its place among the call's tensors."""


def allocated(
    operator: Operator, given: Arguments, tensors: Tensors, count: int, on: tuple[Device, Stream]
) -> list[Any]:
    """A list of the call's result, or an empty one if its size depends on the data."""
    call = operator, given, tensors, count
    if operator.writes or operator.is_random or not _shortcuts.remembered:
        rehearsal = _rehearse(*call)
    else:
        key = operator, torch.get_default_dtype(), *given, *map(_outline, given.values())
        rehearsal = remembered(key, _rehearse, *call)
    if rehearsal is None:
        return []
    own: dict[int, torch.Tensor] = {}
    for at, twin in rehearsal.written:
        tensor = own[id(twin)] = tensors[at][1]
        if tensor.shape != twin.shape:
            memory.lay_out(tensor, twin.shape, twin.stride())

    def real(x: torch.Tensor) -> torch.Tensor:
        if id(x) in own:
            return own[id(x)]
        return memory.empty(x.shape, x.dtype, strides=x.stride(), on=on)

    return [replaced(rehearsal.result, real)]


def _outline(value: Any) -> object:
    """All that a rehearsal can see of an argument."""
    if isinstance(value, torch.Tensor):
        on_host = (repr(value.tolist()),) if value.is_cpu else ()
        return value.shape, value.stride(), value.dtype, *on_host
    if isinstance(value, SEQUENCES):
        return (*map(_outline, value),)
    return repr(value)


def _rehearse(
    operator: Operator, given: Arguments, tensors: Tensors, count: int
) -> _Rehearsal | None:
    if operator.name == "aten::_embedding_bag":  # Its CPU kernel gives other shapes.
        return None
    twins = {id(tensor): unbacked(tensor, _META) for _, tensor in tensors}
    arguments = moved(operator, given, twins, _META)
    args, kwargs = in_order(arguments, count)
    try:
        with private.kernels_only():
            result = operator.kernel(*args, **kwargs)
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or "meta" in str(error).lower():
            return None
        raise
    if any(isinstance(x, bool | int | float) for x in private.tree_leaves(result)):
        return None
    if operator.has_statistics and not operator.outs:  # The CPU's have its parameters' dtype.
        dtype = memory.tensors_in([*arguments.values()])[-1].dtype
        result = result[0], *(each.to(dtype) for each in result[1:3]), *result[3:]
    roles = operator.roles_in(given)
    written = [(at, twins[id(x)]) for at, (name, x) in enumerate(tensors) if roles[name] & WRITE]
    return _Rehearsal(result, written)
