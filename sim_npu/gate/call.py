"""One use of an operator, as its rules and its kernel see it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import chex
import numpy as np

from sim_npu.device import Chip
from sim_npu.errors import Finding
from sim_npu.gate.axes import dim
from sim_npu.gate.signature import Signature
from sim_npu.kernels import Bits
from sim_npu.tensor import Buffer, Tensor, TensorDesc, VariantPack, host_values
from sim_npu.tensor.buffer import Data
from sim_npu.tensor.card import CardBuffer
from sim_npu.tensor.footprint import Footprint

_F = TypeVar("_F", bound=Callable[..., Any])


class Call:
    """Descriptors by slot name (`call["query"]`) and, from setup on, the tensors behind them."""

    def __init__(
        self,
        signature: Signature,
        chip: Chip,
        descs: Sequence[TensorDesc] = (),
        owner: object = None,
    ) -> None:
        self.signature = signature
        self.chip = chip
        self.descs = dict(zip(signature.slots, descs, strict=False))
        self.owner = owner
        """The operator whose launches of these descriptors share `known`, if any."""
        self.known: dict[object, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        self.dims = chex.Dimensions()
        """The named axes that shape rules have bound so far."""
        self.findings: list[Finding] = []
        """What reading host data turned up; reported when the launch runs."""
        self.host_data: dict[str, np.ndarray] = {}
        self.planned: tuple[Any, ...] = ()
        """The plan of the last call with the same host data, if there was one."""
        self.rows_read: list[tuple[Buffer, Footprint]] = []
        """For the race detector: of these inputs, the launch that is running reads only part."""
        self.may_hold_poison = True
        """False while a launch runs none of whose inputs can be uninitialised."""
        self.followed: set[str] = set()
        """The inputs whose poison the operator has itself looked for, in the running launch."""
        self.dummy = ""
        """If that has attended a woken block 0, the origin of the NaN in its results."""

    def __getitem__(self, slot: str) -> TensorDesc:
        return self.descs[slot]

    def __contains__(self, slot: str) -> bool:
        """Whether this mode has the slot, and the caller filled it."""
        return slot in self.descs and not self.descs[slot].is_empty

    def dim(self, slot: str, axis: int) -> int:
        return dim(self.descs[slot], axis)

    def label(self, slot: str) -> str:
        return self.signature.labels[slot]

    def on(self, pack: VariantPack) -> "Call":
        """The same call, with the same host data, on the memory of `pack`."""
        tensors = dict(zip(self.signature.slots, pack.inputs + pack.outputs, strict=True))
        return self._but(tensors=tensors)

    def anew(self, pack: VariantPack) -> "Call":
        """A call of the same descriptors on `pack`, whose host data is yet to be read."""
        tensors = dict(zip(self.signature.slots, pack.inputs + pack.outputs, strict=True))
        return self._but(tensors=tensors, findings=[], host_data={}, planned=(), rows_read=[])

    def replacing(self, tensors: Mapping[str, Tensor]) -> "Call":
        """The same call, with these tensors and their descriptors in some of its slots."""
        descs = self.descs | {name: tensor.desc for name, tensor in tensors.items()}
        return self._but(tensors={**self.tensors, **tensors}, descs=descs, owner=None, known={})

    def _but(self, **changes: Any) -> "Call":
        call = object.__new__(Call)
        call.__dict__ = self.__dict__ | changes
        return call

    def host(self, slot: str) -> np.ndarray:
        """The slot's host values as flat int32, copied the first time they are asked for."""
        if slot not in self.host_data:
            name = f"{self.signature.name} {self.label(slot)}"
            self.host_data[slot] = host_values(self.tensors[slot], name, self.findings)
        return self.host_data[slot]

    def array(
        self, slot: str, shape: tuple[int, ...] | None = None, dtype: Any = None
    ) -> np.ndarray:
        """Device contents as a read-only view, under the slot's or another shape and dtype."""
        return self.buffer(slot).peek(*self._view(slot, shape, dtype))

    def data(self, slot: str, shape: tuple[int, ...] | None = None, dtype: Any = None) -> Data:
        """As `array`, but contents that are on a card stay there, as a JAX array."""
        return self.buffer(slot).data(*self._view(slot, shape, dtype))

    def nearest(self, slot: str, shape: tuple[int, ...] | None = None, dtype: Any = None) -> Data:
        """For a check: as `data`, but the host's own copy if it has one."""
        return self.buffer(slot).nearest(*self._view(slot, shape, dtype))

    def bits(self, slot: str, shape: tuple[int, ...] | None = None, dtype: Any = None) -> Bits:
        """Device contents as a kernel argument."""
        return self.buffer(slot).bits(*self._view(slot, shape, dtype))

    @property
    def on_card(self) -> bool:
        """Whether the operands are on an accelerator, so that the results should stay there."""
        return any(type(each.buffer) is CardBuffer for each in self.tensors.values())

    def buffer(self, slot: str) -> Buffer:
        buffer = self.tensors[slot].buffer
        assert buffer is not None, "The launch path checks this before any kernel runs."
        return buffer

    def _view(
        self, slot: str, shape: tuple[int, ...] | None, dtype: Any
    ) -> tuple[np.dtype, tuple[int, ...]]:
        desc = self.descs[slot]
        return (
            desc.dtype.numpy if dtype is None else np.dtype(dtype),
            desc.shape if shape is None else shape,
        )


def by_shapes(function: _F) -> _F:
    """Remembers `function(operator, call)`, which may use parameters, descriptors and chip alone.

    With a third argument, such as the plan, the result lasts as long as that is the same object.
    It is shared between launches and threads, so it must hold no tensor and must not change.
    """

    @functools.wraps(function)
    def remembering(operator: Any, call: Call, *plan: Any) -> Any:
        if call.owner is not operator:
            return function(operator, call, *plan)
        known, basis = call.known, plan[0] if plan else None
        if function not in known or (kept := known[function])[0] is not basis:
            kept = known[function] = basis, function(operator, call, *plan)
        return kept[1]

    return cast(_F, remembering)
