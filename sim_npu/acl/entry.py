"""The six entry points. They differ in what they check, and in which order.

Each returns where ACL reports success, and otherwise raises a `LaunchError` with an `AclStatus`.
`attrs` are the operator's parameters by name. Without `stream`, the current one is used.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from sim_npu.acl import lists
from sim_npu.acl.arguments import DataBuffer, TensorDesc
from sim_npu.acl.compiled import Attributes, Compiled
from sim_npu.acl.lists import Buffers, Descs
from sim_npu.acl.refusals import BUFFER, FLAG, HOST_TENSOR, MISCOUNT, NULL, PATH
from sim_npu.device import Device, Stream
from sim_npu.errors import UnsupportedError

_T = TypeVar("_T")


class CompileFlag(enum.IntEnum):
    """Whether the operator is one of the system's, or is compiled from the caller's source."""

    SYSTEM = 0
    UNREGISTERED = 1


@dataclass(frozen=True)
class Handle:
    """An operator with fixed attributes and descriptors, from `create_handle`."""

    _compiled: Compiled


def execute_v2(
    device: Device,
    name: str,
    input_descs: Descs,
    inputs: Buffers,
    output_descs: Descs,
    outputs: Buffers,
    attrs: Attributes = None,
    *,
    stream: Stream | None = None,
) -> None:
    """`aclopExecuteV2`. All-empty outputs succeed before the buffers are looked at."""
    ins, outs = _basic(name, input_descs, output_descs)
    if not lists.all_descs_empty(outs):
        buffers = _usable(name, "input", ins, inputs), _usable(name, "output", outs, outputs)
        Compiled.build(device, name, ins, outs, attrs).launch(*buffers, stream)


def execute(
    device: Device,
    name: str,
    input_descs: Descs,
    inputs: Buffers,
    output_descs: Descs,
    outputs: Buffers,
    attrs: Attributes = None,
    *,
    stream: Stream | None = None,
) -> None:
    """`aclopExecute`: as `execute_v2`, but a null address is noticed only by the launch."""
    ins, outs = _basic(name, input_descs, output_descs)
    if not lists.all_descs_empty(outs):
        buffers = _paired(name, "input", ins, inputs), _paired(name, "output", outs, outputs)
        Compiled.build(device, name, ins, outs, attrs).launch(*buffers, stream)


def compile_and_execute(
    device: Device,
    name: str,
    input_descs: Descs,
    inputs: Buffers,
    output_descs: Descs,
    outputs: Buffers,
    attrs: Attributes = None,
    *,
    flag: int = CompileFlag.SYSTEM,
    path: str | None = None,
    stream: Stream | None = None,
) -> None:
    """`aclopCompileAndExecute` and its `V2`. Buffers are checked even if all outputs are empty."""
    _check_flag(flag)
    ins, outs = _basic(name, input_descs, output_descs)
    buffers = _usable(name, "input", ins, inputs), _usable(name, "output", outs, outputs)
    if not lists.all_descs_empty(outs):
        _check_path(name, flag, path)
        Compiled.build(device, name, ins, outs, attrs).launch(*buffers, stream)


def compile(
    device: Device,
    name: str,
    input_descs: Descs,
    output_descs: Descs,
    attrs: Attributes = None,
    *,
    flag: int = CompileFlag.SYSTEM,
    path: str | None = None,
) -> None:
    """`aclopCompile`: checks the operator's rules without data, unless an input is dynamic."""
    _check_flag(flag)
    ins, outs = _basic(name, input_descs, output_descs)
    _check_placement(name, ins, outs)
    _check_path(name, flag, path)
    Compiled.build(device, name, ins, outs, attrs)


def create_handle(
    device: Device, name: str, input_descs: Descs, output_descs: Descs, attrs: Attributes = None
) -> Handle:
    """`aclopCreateHandle`: looks the operator up once, for any number of launches."""
    ins, outs = _basic(name, input_descs, output_descs)
    _check_placement(name, ins, outs)
    return Handle(Compiled.build(device, name, ins, outs, attrs))


def execute_with_handle(
    handle: Handle | None, inputs: Buffers, outputs: Buffers, *, stream: Stream | None = None
) -> None:
    """`aclopExecWithHandle`. Outputs all of length 0 succeed before anything is counted."""
    if handle is None:
        raise NULL.error("Expected a handle, got None", "Get one from create_handle.")
    compiled = handle._compiled
    name = compiled.params.name
    ins = _entries(name, "input", inputs, DataBuffer, needed=bool(compiled.inputs))
    outs = _entries(name, "output", outputs, DataBuffer, needed=bool(compiled.outputs))
    if lists.all_buffers_empty(outs):
        return
    for side, descs, got in ("input", compiled.inputs, ins), ("output", compiled.outputs, outs):
        if len(got) != len(descs):
            problem = f"expected the handle's {len(descs)} {side}s, got {len(got)}"
            raise MISCOUNT[side].error(f"{name}: {problem}", "Pass one buffer for each descriptor.")
    compiled.launch(ins, outs, stream)


def _basic(name: str, inputs: Descs, outputs: Descs) -> tuple[list[TensorDesc], list[TensorDesc]]:
    if not isinstance(name, str):
        raise NULL.error(f"Expected an operator name, got {name!r}", "Pass a string.")
    ins = _entries(name, "input", inputs, TensorDesc)
    return ins, _entries(name, "output", outputs, TensorDesc)


def _entries(
    name: str, side: str, values: Sequence[_T | None] | None, kind: type[_T], needed: bool = False
) -> list[_T]:
    """The list without nulls. A null list is an empty one, unless entries are `needed`."""
    expected = f"expected an acl.{kind.__name__}"
    if values is None and needed:
        raise NULL.error(f"{name}: {expected} for each {side}, got None")
    entries = []
    for index, value in enumerate(values or ()):
        if value is None:
            raise NULL.error(f"{name} {side} {index}: {expected}, got None")
        if not isinstance(value, kind):
            got = f"{type(value).__module__}.{type(value).__name__}"
            raise TypeError(f"{name} {side} {index}: {expected}, got {got}. {NULL.fix}")
        entries.append(value)
    return entries


def _paired(name: str, side: str, descs: list[TensorDesc], buffers: Buffers) -> list[DataBuffer]:
    entries = _entries(name, side, buffers, DataBuffer, needed=bool(descs))
    if len(entries) != len(descs):
        problem = f"expected {len(descs)} {side} buffers, got {len(entries)}"
        raise BUFFER.error(f"{name}: {problem}")
    return entries


def _usable(name: str, side: str, descs: list[TensorDesc], buffers: Buffers) -> list[DataBuffer]:
    entries = _paired(name, side, descs, buffers)
    for index, buffer in enumerate(entries):
        if lists.check_buffers([buffer]):
            problem = f"expected an address for {buffer.length} bytes, got null"
            raise BUFFER.error(f"{name} {side} {index}: {problem}", "Allocate it.")
    return entries


def _check_placement(name: str, inputs: list[TensorDesc], outputs: list[TensorDesc]) -> None:
    for side, descs in ("input", inputs), ("output", outputs):
        for index, desc in enumerate(descs):
            if lists.check_host_tensors([desc]):
                problem = "expected a device tensor or a constant, got a host tensor"
                raise HOST_TENSOR.error(f"{name} {side} {index}: {problem}")


def _check_flag(flag: int) -> None:
    if flag not in list(CompileFlag):
        raise FLAG.error(f"Expected {FLAG.text}, got {flag!r}")


def _check_path(name: str, flag: int, path: str | None) -> None:
    if flag != CompileFlag.UNREGISTERED:
        return
    if path is None:
        raise PATH.error(f"{name}: expected {PATH.text}, got None")
    raise UnsupportedError(f"{name}: compiling an operator from its source is not modelled.")
