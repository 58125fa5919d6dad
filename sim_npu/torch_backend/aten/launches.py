"""A call of one of PyTorch's operators as a task, which runs its CPU kernel on the same bytes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from sim_npu.device import Device, Stream
from sim_npu.device.tasks.ordering import Clock
from sim_npu.device.tasks.task import OVERWRITE, READ, WRITE, Demand, Operand, Task
from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.aten import products
from sim_npu.torch_backend.aten.operators import Arguments, Operator, Tensors, replaced
from sim_npu.torch_backend.internals import private, threads
from sim_npu.torch_backend.runtime import generators
from sim_npu.torch_backend.tensors import memory

_CPU = torch.device("cpu")


def _twin(twins: dict[int, Any], tensor: torch.Tensor) -> torch.Tensor:
    return twins[id(tensor)] if id(tensor) in twins else tensor.clone()


def moved(operator: Operator, given: Arguments, twins: dict[int, Any], device: Any) -> Arguments:
    """The arguments with `twins` for their `npu` tensors. Host values are taken as they are now."""
    changed = {**given}
    for name in operator.roles:
        if name in given:
            key = id(value := given[name])
            changed[name] = twins[key] if key in twins else replaced(value, partial(_twin, twins))
    for name in operator.devices:
        if given.get(name) is not None:
            changed[name] = device
    return changed


def in_order(arguments: Arguments, positional: int) -> tuple[list[Any], Arguments]:
    """As they were passed: so many by position, and the rest by name."""
    args = [*arguments.values()]
    if not args[positional:]:
        return args, {}
    return args[:positional], dict([*arguments.items()][positional:])


def unbacked(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


class _Launch(Task):
    """A call on aliases of its tensors, which keep their bytes alive but claim no memory."""

    operands: list[Operand]
    _picked: Operand | None = None
    _is_modest = False
    _results: tuple[Operand, ...] = ()

    def __init__(
        self, operator: Operator, given: Arguments, tensors: Tensors, count: int, place: str
    ) -> None:
        """The first `count` arguments were positional."""
        self.operator, self._count, self.title, self.place = operator, count, operator.name, place
        operands: list[Operand] = []
        aliases: dict[int, torch.Tensor] = {}
        """By the `id` of the caller's tensors."""
        self.operands, self.aliases = operands, aliases
        self.outputs: list[torch.Tensor] = []
        self._roles = roles = operator.roles_in(given)
        for name, tensor in tensors:
            role = roles[name]
            if operator.only_looks:
                alias, buffer = memory.shared_view(tensor)
            else:
                alias, buffer = memory.view(tensor, written=role & WRITE)
            if buffer:
                operands += [Operand(buffer, role, None, name)]
                if buffer.nbytes >= threads.MODEST.start:
                    self._is_modest = operator.is_exact
            else:  # An empty `out` must be free to grow.
                alias = unbacked(tensor, _CPU)
            if (key := id(tensor)) not in aliases:
                aliases[key] = alias
            if role & WRITE:
                self.outputs += [aliases[key]]
        if self._is_modest:
            self._is_modest = sum(each.buffer.nbytes for each in operands) in threads.MODEST
        if operator.pick:
            self._picked = next((x for x in operands if x.label == operator.names[0]), None)
        self.arguments = moved(operator, given, aliases, _CPU)
        if operator.is_random:
            self._draw = generators.draw(operator.name, given.get("generator"))

    def prepare(self) -> None:
        if self._picked and self.operator.pick:
            self._picked.rows = self.operator.pick.footprint(self.arguments)
        for each in self.operands if self.outputs else ():
            if each.role == READ and each.root.shadow.may_hold:
                return self.operator.follow.remember(self.arguments, self.outputs)

    def compute(self) -> Any:
        operator = self.operator
        try:
            with private.kernels_only():
                if operator.is_random:
                    return self._drawn()
                args, kwargs = in_order(self.arguments, self._count)
                if operator.is_product:
                    return products.multiply(operator.op, args, kwargs)
                if self._is_modest:
                    return threads.alone(operator.kernel, *args, **kwargs)
                return operator.kernel(*args, **kwargs)
        except RuntimeError as error:
            if refused := private.HOST_IS_FULL.search(str(error)):  # The device may be too.
                backend.device().memory.check_room(int(refused[1]))
            if private.NOT_DETERMINISTIC not in str(error):
                raise
        mode = torch.get_deterministic_debug_mode()  # That is a limit of the CPU's kernel alone.
        torch.set_deterministic_debug_mode("default")
        try:
            return self.compute()
        finally:
            torch.set_deterministic_debug_mode(mode)

    def _drawn(self) -> Any:
        """From a generator of its own, since another thread may be using the CPU's."""
        kernel = self.operator.op if "generator" in self.operator.names else generators.dropout
        return kernel(**self.arguments | {"generator": self._draw()})

    def pass_poison(self, operands: Sequence[Operand]) -> None:
        self.operator.follow(self.arguments, self.outputs)

    def demand(self) -> Demand:
        sizes = sorted(each.buffer.nbytes for each in (*self.operands, *self._results))
        if self.operator.is_product:
            inputs = [x for name, x in self.arguments.items() if name not in self.operator.outs]
            left, right = memory.tensors_in(inputs)[-2:]
            flops = 2 * left.numel() * right.shape[-1]
            int8, other = left.dtype == torch.int8, "float32" if left.element_size() > 2 else ""
            return Demand(flops, sum(sizes), int8, "matmul", left.shape[0 if int8 else -1], other)
        return Demand(bytes=2 * sum(sizes[:-1]) if self.operator.pick else sum(sizes))


class Immediate(_Launch):
    """Its results are the CPU kernel's own, whose memory the device takes over."""

    _result: Any
    _own: dict[int, torch.Tensor] | None = None

    def start(self, device: Device, stream: Stream, tensors: Tensors) -> Any:
        self._device, self._stream, self._tensors = device, stream, tensors
        stream.submit(self)
        result, self._result = self._result, None
        return result

    def run(self, clock: Clock) -> Sequence[Operand]:
        try:
            result = self.compute()
        except RuntimeError as error:
            if private.CANNOT_GROW not in str(error) or not self.operator.outs:
                raise
            result = self._compute_anew()
        if self.outputs:
            self._hand_back()
        is_one = type(result) is torch.Tensor
        self._result = self._adopt(result) if is_one else replaced(result, self._adopt)
        return self._results

    def _compute_anew(self) -> Any:
        """For an `out` that has elements, but too few."""
        for name, out in self._tensors:
            if name in self.operator.outs:
                empty = torch.empty(0, dtype=out.dtype, device=_CPU)
                self.arguments[name] = self.aliases[id(out)] = empty
        return self.compute()

    def _hand_back(self) -> None:
        """Notes which aliases stand for the caller's written tensors, and resizes those."""
        roles, self.outputs, self._own = self._roles, [], {}
        for name, tensor in self._tensors:
            if roles[name] & WRITE:
                self._own[id(alias := self.aliases[id(tensor)])] = tensor
                if alias.shape != tensor.shape or (alias.numel() and not hasattr(alias, "root")):
                    _receive(tensor, alias)
                    alias, buffer = memory.view(tensor)
                    self._results += (Operand(buffer, WRITE),) if buffer else ()
                self.outputs += [alias]

    def _adopt(self, value: torch.Tensor) -> torch.Tensor:
        if self._own and id(value) in self._own:
            return self._own[id(value)]
        if value.layout != torch.strided or value.is_quantized:
            raise UnsupportedError(
                f"{self.operator.op}: the npu has only dense, unquantised tensors."
            )
        tensor, alias, buffer = memory.adopt(value, self._device, self._stream)
        self.outputs += [alias]
        if buffer:
            self._results += (Operand(buffer, WRITE),)
        return tensor


def _receive(out: torch.Tensor, result: torch.Tensor) -> None:
    """Gives an `out=` of another size the result, in the storage that it has."""
    if hasattr(result, "root"):  # It had room, and so has been written.
        memory.lay_out(out, result.shape, result.stride())
    elif out.untyped_storage().nbytes() or out.storage_offset() or result.storage_offset():
        before = memory.allocation(out)
        memory.lay_out(out, result.shape, result.stride(), keep=False)
        if (new := memory.allocation(out).buffer) and (old := before.buffer) and new is not old:
            new.write(old.memory)
            new.shadow.copy_from(old.shadow, old.nbytes)
        memory.alias(out).copy_(result)
    else:
        memory.exchange(out.untyped_storage(), memory.adopt_storage(result.untyped_storage()))
        memory.lay_out(out, result.shape, result.stride())


class Deferred(_Launch):
    """Its results are allocated at once, and it fills them later and perhaps many times."""

    def start(self, stream: Stream, result: Any, refusal: Exception | None) -> None:
        self._refusal, self._dtype = refusal, torch.get_default_dtype()
        self._targets: list[torch.Tensor | None] = []
        for each in _leaves(result):
            fresh = each is not None and id(each) not in self.aliases
            alias, buffer = memory.shared_view(each) if fresh else (None, None)
            self._targets.append(alias)
            self.outputs += [alias] * fresh
            self.operands += [Operand(buffer, OVERWRITE)] if buffer else []
        del self.aliases
        stream.submit(self)

    def refuse_capture(self) -> None:
        if self._refusal:
            raise self._refusal

    def run(self, clock: Clock) -> None:
        if (default := torch.get_default_dtype()) != self._dtype:
            torch.set_default_dtype(self._dtype)
        try:
            with private.inference():  # It may write to any tensor, whatever mode that was made in.
                for target, value in zip(self._targets, _leaves(self.compute()), strict=True):
                    if target is not None and value is not None:
                        _fill(target, value)
        finally:
            if default != self._dtype:
                torch.set_default_dtype(default)


def _leaves(result: Any) -> list[Any]:
    return [result] if type(result) is torch.Tensor else private.tree_leaves(result)


def _fill(target: torch.Tensor, value: torch.Tensor) -> None:
    """Only statistics that nothing reads have another size than on `meta`."""
    if value.shape == target.shape:
        target.copy_(value)
    elif value.numel() == target.numel():
        target.copy_(value.reshape(target.shape))
