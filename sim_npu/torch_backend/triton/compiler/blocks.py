"""How a kernel's values become loops.

A block is a function from an index to a scalar, so a chain of arithmetic fuses into the loop that
uses it. Its taint is another such block. Taints are stored by loops of their own, which run only
once the launch has met an undefined value, so a clean launch does not pay for them.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend.triton.compiler.code import Array, Code, Record, Term, Variable
from sim_npu.torch_backend.triton.compiler.flow import ATOMICS, BRANCHES, Flow, deciders, waits
from sim_npu.torch_backend.triton.compiler.ir import Block, Op, Type, Value
from sim_npu.torch_backend.triton.compiler.shared import STRAY, UNBOUNDED, Event, Site, State

Index = tuple[Term, ...]
_HELD = {"f16": "i16", "bf16": "i16", "f32": "float", "f64": "double"}
_HELD |= {name: name for name in ("i1", "i8", "i16", "i32", "i64")}
_SOURCES = ("tt.load", *ATOMICS, "tt.gather", "tt.extern_elementwise")
"""The operations whose results may be undefined."""
_DEAR_TO_REPEAT, _DEAR = 20, 80
"""Above these costs a block is stored: if it is used more than once, and in any case."""


def held(type: Type) -> str:
    """LLVM's type for a lane. 16-bit floats stay bits, and are widened only to compute."""
    return "i64" if type.is_pointer else _HELD[type.element]


def width(size: int) -> int:
    """Of the vectors for a loop of this length."""
    return 8 if size >= 16 else 1


def bounded(taint: Term) -> Term:
    """Of a result that is valid whatever an undefined value was, though it depends on it.

    Rows that pad a batch hold poison and lead to such results, but a stray value is a mistake.
    """
    return taint.has(STRAY).choose(taint & ~UNBOUNDED, 0)


@dataclasses.dataclass(eq=False)
class Lanes:
    type: Type
    compute: Callable[[Index], Term]
    cost: int = 0
    """About how many instructions a lane takes."""
    taint: "Lanes | None" = None
    """`None` if no lane can be undefined."""

    @classmethod
    def of(cls, type: Type, term: Term, taint: "Lanes | None" = None) -> "Lanes":
        return cls(type, lambda _: term, taint=taint)

    def tainted(self, taint: "Lanes | None") -> "Lanes":
        return dataclasses.replace(self, taint=taint)


class Store:
    """A block in memory, row by row."""

    def __init__(self, type: Type, array: Array, taints: "Store | None" = None) -> None:
        self.type, self.array, self.taints = type, array, taints

    def flat(self, index: Index) -> Term:
        total = self.array.start.code.number(0)
        for size, at in zip(self.type.shape, index, strict=True):
            total = at if total.text == "0" else total.apply("mul nsw", size).apply("add nsw", at)
        return total

    def __getitem__(self, index: Index) -> Term:
        return self.array[self.flat(index)].cast("trunc", held(self.type))

    def __setitem__(self, index: Index, lane: Term) -> None:
        self.array[self.flat(index)] = lane.cast("zext", self.array.type)

    def lanes(self) -> Lanes:
        """A block is read where it is used, but a scalar now."""
        taint = self.taints.lanes() if self.taints else None
        if self.type.shape:
            return Lanes(self.type, self.__getitem__, taint=taint)
        return Lanes.of(self.type, self[()], taint)


class Scratch:
    """Memory for blocks, which may be too large for any stack."""

    def __init__(self, start: Term) -> None:
        self._start, self.size = start, 0

    def take(self, type: str, nbytes: int) -> Array:
        code = self._start.code
        code.declare("carve", "declare noalias ptr @carve(ptr, i64) nounwind willreturn")
        with code.at_entry():
            start = code.call("ptr", "carve", self._start, self.size)
        self.size += -(-nbytes // 64) * 64
        return Array(start, type)


Rule = Callable[..., Any]
"""Lowers an operation. It is given the builder, the operation and its operands' `Lanes`."""


class Builder:
    def __init__(self, kernel: Op, rules: Mapping[str, Rule], parameters: Sequence[Term]) -> None:
        state, values, taints = parameters
        self.code: Code = state.code
        self.state = Record(state, State)
        self.values, self.taints = Scratch(values), Scratch(taints)
        self.sites: list[Site] = []
        self.watched: dict[Value, list[Variable]] = collections.defaultdict(list)
        """Values that decide whether a loop ends, with the digest of each such loop."""
        self._rules = rules
        self._scope: dict[Value, Lanes] = {}
        self._shared: dict[tuple[str, int], Array] = {}
        flow = Flow(ops := list(kernel.walk()))
        self._uses = collections.Counter(each for op in ops for each in op.operands)
        self.undefined = flow.reached(x for op in ops if op.name in _SOURCES for x in op.results)
        self.steering = flow.sources(x for op in ops if op.name in BRANCHES for x in deciders(op))
        """What branches and loops depend on."""
        self.awaited = flow.reached(op.results[0] for op in ops if waits(op))
        """What depends on a look at the progress of other programs."""

    # Operations.

    def block(self, block: Block, arguments: Sequence[Lanes]) -> list[Lanes]:
        """Lowers all but its last operation, and returns that one's operands."""
        self._bind(block.arguments, arguments)
        for op in block.ops[:-1]:
            for value in op.results:
                self.require(op, value.type)
            if op.name not in self._rules:
                raise unsupported(op, f"the operation {op.name}")
            results = self._rules[op.name](self, op, *map(self._scope.__getitem__, op.operands))
            self._bind(op.results, [results] if isinstance(results, Lanes) else results or ())
        return [self._scope[each] for each in block.ops[-1].operands]

    def require(self, op: Op, type: Type) -> None:
        if not type.is_pointer and type.element not in _HELD:
            raise unsupported(op, f"a value of type {type.element}")

    def _bind(self, values: Sequence[Value], blocks: Sequence[Lanes]) -> None:
        for value, lanes in zip(values, blocks, strict=True):
            if lanes.cost > (_DEAR_TO_REPEAT if self._uses[value] > 1 else _DEAR):
                lanes = self.kept(lanes)
            elif lanes.taint and lanes.taint.cost > _DEAR:
                self.fill_taints(taints := self.taint_store(lanes.type.shape), lanes.taint)
                lanes = lanes.tainted(taints.lanes())
            self._scope[value] = lanes
            for digest in self.watched.get(value, ()):
                with self.each(lanes.type.shape, plain=True) as index:
                    bits = self.get(lanes, index)
                    if not bits.type.startswith("i"):
                        bits = bits.cast("bitcast", f"i{8 * lanes.type.itemsize}")
                    digest.value = (digest.value + bits.wide()) * 0x9E3779B97F4A7C15

    # Lanes.

    def get(self, lanes: Lanes, index: Index = ()) -> Term:
        if not lanes.type.shape:
            return lanes.compute(())
        key = lanes.compute, *(each.text for each in index)
        if key not in self.code.known:
            self.code.known[key] = lanes.compute(index)
        return self.code.known[key]

    def lazy(self, type: Type, compute: Callable[[Index], Term], cost: int) -> Lanes:
        """A scalar is computed at once."""
        return Lanes(type, compute, cost) if type.shape else Lanes.of(type, compute(()))

    def map(
        self, type: Type, function: Callable[..., Term], *inputs: Lanes, cost: int = 1
    ) -> Lanes:
        """Lane by lane, with no taint."""
        cost += sum(each.cost for each in inputs)
        return self.lazy(type, lambda at: function(*[self.get(x, at) for x in inputs]), cost)

    def view(self, lanes: Lanes, shape: tuple[int, ...], where: Callable[[Index], Index]) -> Lanes:
        """The same lanes in other places. `where` gives the old index for a new one."""
        type = lanes.type._replace(shape=shape)
        moved = self.lazy(type, lambda at: self.get(lanes, where(at)), lanes.cost + 1)
        return moved.tainted(lanes.taint and self.view(lanes.taint, shape, where))

    def taint_of(self, lanes: Lanes) -> Lanes:
        return lanes.taint or Lanes.of(Type(lanes.type.shape, "i8"), self.code.number(0, "i8"))

    def bounded(self, taint: Lanes | None) -> Lanes | None:
        return taint and self.map(taint.type, bounded, taint)

    def worst(self, *taints: Lanes | None) -> Lanes | None:
        first, *rest = dict.fromkeys(filter(None, taints)) or [None]
        for other in filter(None, rest):
            assert first is not None
            type = max(first.type, other.type)
            first = self.map(type, lambda a, b: a.intrinsic("umax", b), first, other)
        return first

    @contextlib.contextmanager
    def each(self, shape: Sequence[int], *, plain: bool = False) -> Iterator[Index]:
        """Unless it is `plain`, no round may depend on another, but for a sum."""
        with contextlib.ExitStack() as loops:
            yield tuple(
                loops.enter_context(self.code.loop(0, size, width=1 if plain else width(size)))
                if size > 1
                else self.code.number(0)
                for size in shape
            )

    def if_tainted(self) -> contextlib.AbstractContextManager[None]:
        return self.code.when(self.state.tainted.ne(0))

    # Stores.

    def store(self, type: Type, *, tainted: bool = False) -> Store:
        stored = "i8" if type.element == "i1" else held(type)
        nbytes = type.lanes * type.itemsize
        array = self.values.take(stored, nbytes) if type.shape else self.code.room(stored)
        return Store(type, array, self.taint_store(type.shape) if tainted else None)

    def taint_store(self, shape: tuple[int, ...]) -> Store:
        """It reads as clean until it is written."""
        return Store(type := Type(shape, "i8"), self.taints.take("i8", type.lanes))

    def passing(self, purpose: str, type: Type) -> Store:
        """For lanes that are done with before the next operation. Sharing it spares the cache."""
        stored = "i8" if type.element == "i1" else held(type)
        key = purpose, type.lanes * type.itemsize
        if key not in self._shared:
            scratch = self.taints if purpose == "taints" else self.values
            self._shared[key] = scratch.take("i8", key[1])
        return Store(type, Array(self._shared[key].start, stored))

    def fill(self, store: Store, lanes: Lanes) -> Store:
        if store.taints:
            self.fill_taints(store.taints, self.taint_of(lanes))
        with self.each(store.type.shape) as index:
            store[index] = self.get(lanes, index)
        return store

    def fill_taints(self, store: Store, taint: Lanes) -> None:
        with self.if_tainted(), self.each(store.type.shape, plain=True) as index:
            store[index] = self.get(taint, index)

    def kept(self, lanes: Lanes) -> Lanes:
        """A copy, which is cheap to read and does not change with what it was computed from."""
        if not lanes.type.shape:
            return lanes
        return self.fill(self.store(lanes.type, tainted=bool(lanes.taint)), lanes).lanes()

    # Events.

    def site(self, op: Op, verb: str, type: Type, text: str = "", style: str = "") -> int:
        self.sites.append(Site(verb, op.place, type, text, style))
        return len(self.sites) - 1

    def call(self, result: str, routine: str, *arguments: Term | int) -> Term:
        return self.code.call(result, routine, self.state.address, *arguments)

    def report(self, when: Term, event: Event, site: int, number: Term | int = 0) -> None:
        with self.code.when(when):
            self.call("void", "report", event, site, number, 0)

    def report_taint(self, taint: Lanes | None, event: Event, site: int) -> None:
        if taint:
            with self.if_tainted(), self.each(taint.type.shape, plain=True) as index:
                lane = self.get(taint, index).wide()
                self.report(lane.ne(0), event, site, lane)


def unsupported(op: Op, what: str) -> UnsupportedError:
    return UnsupportedError(f"A Triton kernel has {what} at {op.place}, which is not modelled.")
