"""Every PyTorch operator on `npu`: its CPU kernel, run as a task on the current stream."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from sim_npu.device.memory import caller
from sim_npu.device.tasks import Demand, Work
from sim_npu.errors import Finding, UnsupportedError
from sim_npu.runtime.hazards import DROPPED
from sim_npu.tensor import Buffer
from sim_npu.torch_backend import generators, memory, private, state
from sim_npu.torch_backend.private import tree_leaves, tree_map

_TAKE_CPU_INDICES = ("aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_")
_PRODUCTS = ("aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm", "aten::_int_mm")
_HALVES = (torch.float16, torch.bfloat16)
_HOST_IS_FULL = re.compile(r"DefaultCPUAllocator: .* allocate (\d+) bytes")


class TorchWork(Work):
    product: tuple[Any, ...] = ()
    """The shapes of a matrix product's two operands."""

    def __init__(self, name: str, function: Callable[[], object], **uses: Any) -> None:
        super().__init__(f"{name} at {caller()}", function, **uses)

    def demand(self) -> Demand:
        if not self.product:
            return super().demand()
        moved = sum(buffer.nbytes for buffer in (*self.reads, *self.writes))
        return Demand(2 * self.product[0].numel() * self.product[1][-1], moved)

    def stale(self) -> Iterator[Finding]:
        if any(buffer.root.is_dropped() for buffer in self.reads):
            yield DROPPED.finding(f"{self.name} reads a tensor that was replaced after the capture")


def buffers(tensors: list[torch.Tensor]) -> list[Any]:
    return [part for tensor in tensors if (part := memory.buffer(tensor))]


def run(op: Any, *args: Any, **kwargs: Any) -> Any:
    with memory.device_of(op, *args, *kwargs.values()):
        if (device := kwargs.get("device")) is None or device.type != "npu":
            return _run(op, args, kwargs)
        with state.using(device):
            return _run(op, args, kwargs)


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    schema = private.schema_of(op)
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    read, written = _operands(schema, given)
    args = _wrap_numbers(schema, args)
    stream = state.stream()
    if stream.defers or stream.queue.entries:
        try:
            shapes = _call(op, args, kwargs, _to_meta)
        except (NotImplementedError, RuntimeError):  # The result's shape depends on the data.
            stream.synchronize()
            if stream.defers:
                raise UnsupportedError(f"{op} cannot be recorded in a task update.") from None
        else:
            return _defer(op, args, kwargs, read, written, shapes)
    return _run_now(op, args, kwargs, read, written)


def _operands(schema: Any, given: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """The device tensors that the call reads, and those that it writes."""
    read: list[Any] = []
    written: list[Any] = []
    for argument in schema.arguments:
        value = given.get(argument.name)
        writes = argument.alias_info is not None and argument.alias_info.is_write
        for tensor in value if isinstance(value, list | tuple) else (value,):
            if memory.on_npu(tensor):
                (written if writes else read).append(tensor)
            elif isinstance(tensor, torch.Tensor):
                index = schema.name in _TAKE_CPU_INDICES and argument.name == "indices"
                if writes or not (tensor.dim() == 0 or index):
                    raise memory.mixed_devices(schema.name, f", argument {argument.name}")
    return read, written


def _wrap_numbers(schema: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The dispatcher hands us `x % 3` with a number for a tensor, which few operators take back."""
    if private.takes_numbers(schema.name.removeprefix("aten::")):
        return args
    peer = next((value for value in args if isinstance(value, torch.Tensor)), 0)
    return tuple(
        torch.scalar_tensor(value, dtype=torch.result_type(peer, value), device="cpu")
        if isinstance(value, int | float | complex) and isinstance(argument.type, torch.TensorType)
        else value
        for argument, value in zip(schema.arguments, args, strict=False)
    )


def _to_meta(tensor: torch.Tensor) -> torch.Tensor:
    if not memory.on_npu(tensor):
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    if not memory.on_npu(tensor):
        return tensor.clone()  # A launch takes host values as they are now.
    if tensor.numel():
        return memory.alias(tensor)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")  # It may be resized.


class _Call:
    """A call with its tensors and its device argument translated."""

    def __init__(self, op: Any, args: Any, kwargs: Any, move: Callable[[Any], Any]) -> None:
        self.op, self._move = op, move
        self.moved: dict[int, Any] = {}
        self.args = self._translate(args)
        self.kwargs = {name: self._translate(value) for name, value in kwargs.items()}
        self.result: Any = None

    def _translate(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in self.moved:
                self.moved[id(value)] = self._move(value)
            return self.moved[id(value)]
        if isinstance(value, list | tuple):
            return [self._translate(each) for each in value]
        if isinstance(value, torch.device):
            return torch.device("meta" if self._move is _to_meta else "cpu")
        return value

    def _drawing(self) -> contextlib.AbstractContextManager[None]:
        if torch.Tag.nondeterministic_seeded not in self.op.tags or self._move is _to_meta:
            return contextlib.nullcontext()
        given = (x for x in (*self.args, *self.kwargs.values()) if isinstance(x, torch.Generator))
        return generators.drawing(next(given, None))

    def __call__(self) -> Any:
        try:
            with private.below_views(), self._drawing():
                if private.schema_of(self.op).name in _PRODUCTS and self._move is _to_cpu:
                    return _product(self.op, self.args, self.kwargs)
                return self.op(*self.args, **self.kwargs)
        except RuntimeError as error:
            if refused := _HOST_IS_FULL.search(str(error)):  # Perhaps the device would be too.
                state.device().memory.check_room(int(refused[1]))
            raise


def _product(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Half precision goes by way of float32, which on most CPUs is tens of times faster."""
    options, dtype = dict(kwargs), args[0].dtype
    out = options.pop("out", None)
    alike = all(getattr(x, "dtype", None) == dtype for x in (*args, *[out] * (out is not None)))
    if not alike or dtype not in _HALVES or args[-2].shape[-2:-1] <= (1,):
        return op(*args, **kwargs)
    result = op.overloadpacket(*(x.float() for x in args), **options)
    return result.to(dtype) if out is None else out.resize_(result.shape).copy_(result)


def _call(op: Any, args: Any, kwargs: Any, move: Callable[[Any], Any]) -> _Call:
    call = _Call(op, args, kwargs, move)
    call.result = call()
    return call


def _on_device(call: _Call, written: list[torch.Tensor], fresh: Callable[[Any], Any]) -> Any:
    """The call's result, with the caller's own tensors for those that it wrote to."""
    own = {id(call.moved[id(tensor)]): tensor for tensor in written}
    for tensor in written:
        moved = call.moved[id(tensor)]
        if moved.shape != tensor.shape:  # An `out=` of another size.
            new = fresh(moved)
            memory.point(
                tensor, new.untyped_storage(), new.storage_offset(), new.shape, new.stride()
            )

    def back(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return own[id(value)] if id(value) in own else fresh(value)

    return tree_map(back, call.result)


def _run_now(op: Any, args: Any, kwargs: Any, read: list[Any], written: list[Any]) -> Any:
    call, writes = _Call(op, args, kwargs, _to_cpu), buffers(written)
    results: list[Any] = []
    shared = {memory.allocation(tensor).host.data_ptr() for tensor in read + written}

    def fresh(result: torch.Tensor) -> torch.Tensor:
        tensor = memory.adopt(
            result.clone() if result.untyped_storage().data_ptr() in shared else result
        )
        writes.extend(buffers([tensor]))
        return tensor

    def work() -> None:
        call.result = call()
        for part in writes:
            memory.mark_written(part)
        results.append(_on_device(call, written, fresh))

    state.stream().submit(_task(op, work, read, writes))
    return results.pop()


def _defer(
    op: Any, args: Any, kwargs: Any, read: list[Any], written: list[Any], shapes: _Call
) -> Any:
    """Allocates the results now, for a task that fills them later and perhaps many times."""
    if any(isinstance(leaf, bool | int | float) for leaf in tree_leaves(shapes.result)):
        state.stream().synchronize()
        return _run_now(op, args, kwargs, read, written)
    result = _on_device(shapes, written, memory.allocate)
    outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    call = _Call(op, args, kwargs, _to_cpu)
    fresh = [tensor for tensor in outputs if id(tensor) not in call.moved]
    targets = [None if id(tensor) in call.moved else memory.alias(tensor) for tensor in outputs]
    writes = buffers(written + fresh)

    def work() -> None:
        with torch.inference_mode():  # It may write to any tensor, whatever mode that was made in.
            values = [leaf for leaf in tree_leaves(call()) if isinstance(leaf, torch.Tensor)]
            for target, value in zip(targets, values, strict=True):
                if target is not None:
                    target.copy_(value)
        for part in writes:
            memory.mark_written(part)

    state.stream().submit(_task(op, work, read, writes))
    return result


def _task(op: Any, work: Callable[[], None], read: list[Any], writes: list[Buffer]) -> TorchWork:
    name = private.schema_of(op).name
    task = TorchWork(name, work, reads=buffers(read), writes=writes)
    if "index" in name or "scatter" in name:
        task.partial_writes = list(writes)
    if name in _PRODUCTS:
        task.product = tuple(tensor.shape for tensor in read[-2:])
    return task
