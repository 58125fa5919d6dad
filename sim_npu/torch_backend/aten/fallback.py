"""Every PyTorch operator on `npu`: its CPU kernel, run as a task on the current stream."""

from typing import Any

from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.aten.launches import Deferred, Immediate
from sim_npu.torch_backend.aten.operators import Arguments, Operator, Tensors, described
from sim_npu.torch_backend.aten.rehearsals import allocated
from sim_npu.torch_backend.tensors import memory
from sim_npu.verdict.callers import caller


def _launch(operator: Operator, given: Arguments, tensors: Tensors, count: int, place: str) -> Any:
    device, support = backend.device(), operator.support
    stream, inputs = device.current_stream, tensors
    if operator.outs:
        inputs = [each for each in tensors if each[0] not in operator.outs]
    support.check(given, inputs)
    if backend.active.sync_debug and support.may_wait and support.waits(given):
        backend.announce_wait(operator.name)
    is_nested = stream.scheduler.draining and stream.scheduler.is_mine()  # As in a finalizer.
    if stream.recording or stream.open_group or stream.queue.entries or is_nested:
        for result in allocated(operator, given, tensors, count, (device, stream)):
            refusal = support.capture_refusal(given, inputs) if stream.recording else None
            Deferred(operator, given, tensors, count, place).start(stream, result, refusal)
            return result
        stream.synchronize()
        if stream.defers:
            raise UnsupportedError(f"{operator.op} cannot be recorded in a task update.")
    result = Immediate(operator, given, tensors, count, place).start(device, stream, tensors)
    if support.may_wait and support.waits(given):
        stream.synchronize()
    return result


def run(op: Any, *args: Any, **kwargs: Any) -> Any:
    operator = described(op)
    given = dict(zip(operator.names, args), **kwargs)  # noqa: B905, as `strict` is slow to pass.
    call = operator, given, (tensors := operator.tensors(given)), len(args), caller()
    if "device" in kwargs and (named := kwargs["device"]) is not None and named.type == "npu":
        with backend.using(named):
            return _launch(*call)
    index = backend.active.thread.index
    for _, tensor in tensors:
        if tensor.device.index != index:
            with memory.device_of(operator.name, [tensor for _, tensor in tensors]):
                return _launch(*call)
    return _launch(*call)
