"""Every PyTorch operator on `npu`: its CPU kernel, run as a task on the current stream."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from sim_npu.device import Stream
from sim_npu.device.tasks.task import Access, Demand, Work
from sim_npu.errors import Finding, UnsupportedError
from sim_npu.runtime.hazards import DROPPED
from sim_npu.tensor import Buffer
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.aten import products
from sim_npu.torch_backend.aten.support import Support
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.runtime import generators
from sim_npu.torch_backend.tensors import memory, picks, poison
from sim_npu.verdict.callers import caller

_NORMS = re.compile(r"(native_)?(batch|group|layer)_norm(_legit|_with_update)?")
_SEQUENCES = (list, tuple)
_EXACT = {float: torch.float64, complex: torch.complex128}
_CPU, _META = torch.device("cpu"), torch.device("meta")


class TorchWork(Work):
    product: tuple[Any, ...] = ()
    """The shapes of a matrix product's two operands."""
    picked: tuple[picks.Pick, dict[str, Any]] | None = None
    """For an indexing operator, with its arguments."""
    moved: dict[str, Any] | None = None
    """The arguments of an operator that only moves elements."""

    def __init__(self, name: str, function: Callable[[], object], **uses: Any) -> None:
        super().__init__(f"{name} at {caller()}", function, **uses)

    def prepare(self) -> None:
        if self.picked:
            self._rows = self.picked[0].footprint(self.picked[1])

    def only_moves(self, buffer: Buffer) -> bool:
        if self.moved is None:
            return super().only_moves(buffer)
        steering = memory.tensors_in([self.moved.get(name) for name in poison.STEERING])
        return not any(getattr(each, "root", None) is buffer.root for each in steering)

    def accesses(self) -> list[Access]:
        accesses = super().accesses()
        if self.picked:
            first = len(self.reads) * self.picked[0].writes
            accesses[first] = (*accesses[first][:2], self._rows)
        return accesses

    def demand(self) -> Demand:
        sizes = sorted(buffer.nbytes for buffer in (*self.reads, *self.writes))
        if self.product:
            flops = 2 * self.product[0].numel() * self.product[1][-1]
            return Demand(flops, sum(sizes), kind="matmul", parts=self.product[0][-1])
        picks = any(word in self.title for word in ("index", "gather", "scatter"))
        return Demand(bytes=2 * sum(sizes[:-1]) if picks else sum(sizes))

    def stale(self) -> Iterator[Finding]:
        if any(buffer.root.is_dropped() for buffer in self.reads):
            yield DROPPED.finding(f"{self.name} reads a tensor that was replaced after the capture")


class _Operator:
    """What never changes about an operator."""

    def __init__(self, op: Any) -> None:
        schema = private.schema_of(op)
        self.op, self.name = op, schema.name
        plain = self.name.partition("::")[2].strip("_")
        self.names = [each.name for each in schema.arguments]
        changed = [
            x for x in schema.arguments if x.alias_info is not None and x.alias_info.is_write
        ]
        self.written = {each.name for each in changed}
        self.outs = {each.name for each in changed if each.is_out}
        if "batch_norm" in plain and "backward" not in plain:  # Their schemas do not say so.
            self.written |= {"running_mean", "running_var"}
        self.tensors = {x.name for x in schema.arguments if isinstance(x.type, torch.TensorType)}
        """The arguments that cannot be numbers."""
        if private.takes_numbers(self.name.removeprefix("aten::")):
            self.tensors.clear()
        self.takes_host_indices = plain in ("index", "index_put", "index_put_impl")
        self.pick = picks.pick_for(plain, "self" in self.written)
        self.updates = "self" in self.written and not self.pick and plain not in ("fill", "zero")
        self.is_random = "generator" in self.names or plain == "native_dropout"
        self.has_statistics = bool(_NORMS.fullmatch(plain))
        self.moves = poison.moves(plain)
        self.is_product = self.name in products.NAMES
        self.follow, self.support = poison.rule_for(plain, op.tags), Support(plain)


_described = functools.cache(_Operator)


def _replaced(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, _SEQUENCES):
        return type(value)([_replaced(each, change) for each in value])
    return value


def buffers(tensors: list[torch.Tensor]) -> list[Buffer]:
    return [part for tensor in tensors if (part := memory.buffer(tensor))]


class _Call:
    """A call with its tensors moved to `device`: as aliases on the CPU, or to `meta`."""

    def __init__(self, launch: "_Launch", device: torch.device) -> None:
        self.operator, self.device, self.positional = launch.operator, device, launch.positional
        self.moved = {} if device is _META else launch.aliases.copy()
        self.given = given = launch.given.copy()
        if self.operator.is_random and device is _CPU:
            self.draw = generators.draw(self.operator.name, given.get("generator"))
        for name in launch.movable:
            value = given[name]
            if (moved := self.moved.get(id(value))) is None:
                moved = device if isinstance(value, torch.device) else _replaced(value, self._move)
            given[name] = moved

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        if (moved := self.moved.get(id(tensor))) is None:
            if tensor.is_cpu:  # A launch takes host values as they are now.
                moved = tensor.clone()
            elif self.device is _CPU and tensor.numel():
                moved = memory.alias(tensor)
            else:  # Which leaves an empty `out` free to grow.
                layout = tensor.shape, tensor.stride()
                moved = torch.empty_strided(*layout, dtype=tensor.dtype, device=self.device)
            self.moved[id(tensor)] = moved
        return moved

    def __call__(self) -> Any:
        operator, values = self.operator, [*self.given.values()]
        args, kwargs = values, {}
        if (count := self.positional) < len(values):
            args, kwargs = values[:count], dict([*self.given.items()][count:])
        try:
            with private.kernels_only():
                if self.device is _META:
                    return operator.op(*args, **kwargs)
                if operator.is_product:
                    return products.multiply(operator.op, args, kwargs)
                if operator.is_random:
                    return self._drawn()
                return operator.op(*args, **kwargs)
        except RuntimeError as error:
            if refused := private.HOST_IS_FULL.search(str(error)):  # The device may be too.
                backend.device().memory.check_room(int(refused[1]))
            raise

    def _drawn(self) -> Any:
        """From a generator of its own, since another thread may be using the CPU's."""
        given = self.given | {"generator": self.draw()}
        if "generator" not in self.operator.names:
            return generators.dropout(**given)
        return self.operator.op(**given)


class _Launch:
    """One call on the device: `read` and `written` are the caller's tensors."""

    def __init__(self, operator: _Operator, args: Any, kwargs: dict[str, Any]) -> None:
        self.operator, self.positional = operator, len(args)
        self.given = given = dict(zip(operator.names, args, strict=False), **kwargs)
        self.read: list[torch.Tensor] = []
        self.written: list[torch.Tensor] = []
        self.inputs: list[torch.Tensor] = []
        self.movable: list[str] = []
        """The arguments that hold tensors or name a device."""
        self.devices: set[int] = set()
        self.aliases: dict[int, torch.Tensor] = {}
        """Of the tensors that are only read, by their `id`."""
        self.reads: list[Buffer] = []
        for name, value in given.items():
            if isinstance(value, torch.Tensor):
                self._take(name, value)
            elif isinstance(value, _SEQUENCES):
                for tensor in memory.tensors_in(value):
                    self._take(name, tensor)
            elif name in operator.tensors and isinstance(value, int | float | complex):
                given[name] = self._wrapped(value)
            elif not isinstance(value, torch.device):
                continue
            self.movable.append(name)
        for tensor in self.written:
            self.aliases.pop(id(tensor), None)

    def _take(self, name: str, tensor: torch.Tensor) -> None:
        operator = self.operator
        if tensor.is_cpu or tensor.is_meta:
            is_index = operator.takes_host_indices and name == "indices"
            if name in operator.written or (tensor.dim() and not is_index):
                raise memory.mixed_devices(operator.name, f", argument {name}")
            return
        self.devices.add(tensor.get_device())
        if name not in operator.outs:
            self.inputs.append(tensor)
        if name in operator.written and self.given.get("training", True):
            return self.written.append(tensor)
        self.read.append(tensor)
        if (view := memory.shared_view(tensor)).buffer:
            self.aliases[id(tensor)] = view.alias
            self.reads.append(view.buffer)

    def _wrapped(self, number: complex) -> torch.Tensor:
        """The dispatcher gives `x % 3` a number for a tensor, which few operators take back."""
        peer = next((x for x in self.given.values() if isinstance(x, torch.Tensor)), 0)
        exact = torch.tensor(number, dtype=_EXACT.get(type(number)), device=_CPU)
        dtype = torch.result_type(peer, number)
        return exact if torch.result_type(peer, exact) == dtype else exact.to(dtype)

    def start(self) -> Any:
        stream, support = backend.stream(), self.operator.support
        found = support.check(self.given, self.inputs)
        if stream.defers or stream.queue.entries:
            if rehearsed := self._rehearse():
                if stream.recording:
                    support.check_capture(self.given, self.inputs)
                stream.scheduler.sanitizer.report(found)
                return self._defer(stream, *rehearsed)
            stream.synchronize()
            if stream.defers:
                raise UnsupportedError(f"{self.operator.op} cannot be recorded in a task update.")
        if found:
            stream.scheduler.sanitizer.report(found)
        result = self._run_now(stream)
        if support.waits(self.given):
            stream.synchronize()
        return result

    def _rehearse(self) -> tuple[_Call, Any] | None:
        """The call on `meta` and its result, unless that depends on the data."""
        if self.operator.name == "aten::_embedding_bag":  # Its CPU kernel gives other shapes.
            return None
        call = _Call(self, _META)
        try:
            result = call()
        except (NotImplementedError, RuntimeError):
            return None
        if self.operator.has_statistics and not self.operator.outs:
            result = _with_cpus_statistics(call.given, *result)
        is_value = any(isinstance(x, bool | int | float) for x in private.tree_leaves(result))
        return None if is_value else (call, result)

    def _task(self, call: _Call, work: Callable[[], None], writes: list[Buffer]) -> TorchWork:
        task = TorchWork(self.operator.name, work, reads=self.reads, writes=writes)
        if self.operator.updates:
            task.updates = writes
        elif self.operator.pick and next(iter(self.given.values())).numel():
            task.picked = self.operator.pick, call.given
        if self.operator.moves:
            task.moved = call.given
        if self.operator.is_product:
            task.product = tuple(tensor.shape for tensor in self.read[-2:])
        return task

    def _run_now(self, stream: Stream) -> Any:
        call, writes = _Call(self, _CPU), buffers(self.written) if self.written else []
        results: list[Any] = []
        stream.submit(self._task(call, lambda: results.append(self._work(call, writes)), writes))
        return results.pop()

    def _work(self, call: _Call, writes: list[Buffer]) -> Any:
        """Runs the call, and adds the memory of its results to `writes`."""
        result, outputs, own = self._compute(call), [], {}
        for tensor in self.written:
            own[id(moved := call.moved[id(tensor)])] = tensor
            if moved.shape != tensor.shape:
                _receive(tensor, moved)
                writes.extend(buffers([tensor]))
                moved = memory.alias(tensor)
            outputs.append(moved)

        def back(value: torch.Tensor) -> torch.Tensor:
            if id(value) in own:
                return own[id(value)]
            outputs.append(value := _unshared(value, call))
            if part := memory.shared_view(tensor := memory.adopt(value), value).buffer:
                writes.append(part)
            return tensor

        result = _replaced(result, back)
        for output in outputs:
            self.operator.follow(call.given, output)
        return result

    def _compute(self, call: _Call) -> Any:
        try:
            return call()
        except RuntimeError as error:
            if private.CANNOT_GROW not in str(error) or not self.operator.outs:
                raise
        for name in self.operator.outs:  # An `out` that has elements, but too few.
            out = self.given[name]
            call.given[name] = call.moved[id(out)] = torch.empty(0, dtype=out.dtype, device=_CPU)
        return call()

    def _defer(self, stream: Stream, shapes: _Call, result: Any) -> Any:
        """Allocates the results now, for a task that fills them later and perhaps many times."""
        own = {id(shapes.moved[id(tensor)]): tensor for tensor in self.written}
        for tensor in self.written:
            if (moved := shapes.moved[id(tensor)]).shape != tensor.shape:
                memory.lay_out(tensor, moved.shape, moved.stride())
        result = _replaced(result, lambda x: own[id(x)] if id(x) in own else memory.allocate(x))
        self.aliases, self.reads = {}, buffers(self.read)  # Its own, and perhaps of new memory.
        call, dtype = _Call(self, _CPU), torch.get_default_dtype()
        fresh = [tensor for tensor in memory.tensors_in(result) if id(tensor) not in call.moved]
        targets = [
            None if x is None or id(x) in call.moved else memory.alias(x)
            for x in private.tree_leaves(result)
        ]
        outputs = [call.moved[id(tensor)] for tensor in self.written]
        outputs += [target for target in targets if target is not None]

        def work() -> None:
            # It may write to any tensor, whatever mode that was made in.
            with torch.inference_mode(), _default_dtype(dtype):
                for target, value in zip(targets, private.tree_leaves(call()), strict=True):
                    # Only statistics that nothing reads have another shape than on `meta`.
                    if target is not None and value is not None and target.numel() == value.numel():
                        target.copy_(value.reshape(target.shape))
                for output in outputs:
                    call.operator.follow(call.given, output)

        stream.submit(self._task(call, work, buffers(self.written + fresh)))
        return result


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    if dtype != before:
        torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        if dtype != before:
            torch.set_default_dtype(before)


def _with_cpus_statistics(given: dict[str, Any], y: torch.Tensor, *rest: Any) -> tuple[Any, ...]:
    """A norm's results on `meta`. The CPU keeps its mean and deviation in its parameters' dtype."""
    dtype = memory.tensors_in([*given.values()])[-1].dtype
    return y, *(each.to(dtype) for each in rest[:2]), *rest[2:]


def _unshared(result: torch.Tensor, call: _Call) -> torch.Tensor:
    """A result that the device can take over."""
    if result.layout != torch.strided or result.is_quantized:
        raise UnsupportedError(f"{call.operator.op}: the npu has only dense, unquantised tensors.")
    address = result.untyped_storage().data_ptr()
    taken = address in [each.untyped_storage().data_ptr() for each in call.moved.values()]
    return result.clone() if taken or result.is_conj() or result.is_neg() else result


def _receive(out: torch.Tensor, result: torch.Tensor) -> None:
    """Gives an `out=` of another size the result, in the storage that it has."""
    if hasattr(result, "root"):  # It had room, and so has been written.
        memory.lay_out(out, result.shape, result.stride())
    elif out.untyped_storage().nbytes() or out.storage_offset() or result.storage_offset():
        before = memory.allocation(out).host
        memory.lay_out(out, result.shape, result.stride(), keep=False)
        if (after := memory.allocation(out).host) is not before:
            after[: before.nbytes()].copy_(before)
        memory.alias(out).copy_(result)
    else:
        memory.exchange(out.untyped_storage(), memory.adopt(result).untyped_storage())
        memory.lay_out(out, result.shape, result.stride())


def run(op: Any, *args: Any, **kwargs: Any) -> Any:
    launch = _Launch(_described(op), args, kwargs)
    if (device := kwargs.get("device")) is not None and device.type == "npu":
        with backend.using(device):
            return launch.start()
    if launch.devices == {backend.current()}:
        return launch.start()
    with memory.device_of(op, launch.read, launch.written):
        return launch.start()
