"""Loads, stores and atomic operations. Each hands its pointers to a routine of the ledger."""

from collections.abc import Callable

from sim_npu.torch_backend.triton.compiler.blocks import Builder, Lanes, Rule, Store
from sim_npu.torch_backend.triton.compiler.code import Term
from sim_npu.torch_backend.triton.compiler.flow import deciders, waits
from sim_npu.torch_backend.triton.compiler.ir import Op, Type
from sim_npu.torch_backend.triton.compiler.numbers import combine
from sim_npu.torch_backend.triton.compiler.shared import ADDRESS, DEAD, STRAY, UNBOUNDED, Event

_ON_INTEGERS = {1: "andi", 2: "ori", 3: "xori", 4: "addi", 6: "maxsi", 7: "minsi"}
_ON_INTEGERS |= {8: "maxui", 9: "minui"}
_ON_FLOATS = {5: "addf", 6: "maximumf", 7: "minimumf"}
"""Atomic operations by Triton's number. The one that is left is the exchange."""


def _pointers(
    b: Builder, site: int, pointers: Lanes, mask: Lanes | None, *, loads: bool = False
) -> Store:
    """A lane whose pointer is undefined is left out, and is a finding if it may be live.

    An access that `loads` may have a bounded pointer, and takes each lane that may be live.
    """
    live = pointers
    if mask:
        live = b.map(pointers.type, lambda on, at: on.choose(at, DEAD), mask, pointers)
    store = b.fill(b.passing("pointers", pointers.type), live)
    if pointers.taint or (loads and mask and mask.taint):
        with b.if_tainted(), b.each(pointers.type.shape, plain=True) as index:
            taint, at = b.get(b.taint_of(pointers), index).wide(), store[index]
            wrong = taint.ne(0) & (taint & (STRAY | UNBOUNDED)).ne(STRAY) if loads else taint.ne(0)
            if mask:
                possible = b.get(mask, index) | b.get(b.taint_of(mask), index).ne(0)
                wrong &= possible
                at = possible.choose(b.get(pointers, index), DEAD) if loads else at
            store[index] = wrong.choose(taint.like(DEAD), at)
            b.report(wrong, Event.TAINTED_ADDRESS, site, taint)
    return store


def _access(b: Builder, op: Op, routine: str, site: int, pointers: Term, data: Store) -> None:
    """A lane that strays is loaded as NaN, or as an integer's 0.

    Under a mask that comes from a look at other programs, it is taken to come after them.
    """
    assert data.taints is not None
    sizes = data.type.lanes, data.type.itemsize.bit_length() - 1, -data.type.is_float
    ordered = b.state.ordered
    if after := not b.awaited.isdisjoint(deciders(op)):
        b.state.ordered = 1
    b.call("void", routine, site, *sizes, pointers, data.array.start, data.taints.array.start)
    if after:
        b.state.ordered = ordered


def _note_wait(b: Builder, op: Op) -> None:
    """A program that branches on an atomic operation or a volatile load has taken a lock, or has
    waited for others. What it does from then on is taken to come after what they did."""
    if waits(op) and op.results[0] in b.steering:
        b.state.ordered = 1


def _load(
    b: Builder, op: Op, pointers: Lanes, mask: Lanes | None = None, other: Lanes | None = None
) -> Lanes:
    type = op.results[0].type
    site, data = b.site(op, "loads", type), b.store(type, tainted=True)
    _note_wait(b, op)
    if other:
        b.fill(Store(type, data.array), other)
    elif mask or pointers.taint:
        data.array.fill(0, type.lanes * type.itemsize)
    _access(b, op, "load", site, _pointers(b, site, pointers, mask, loads=True).array.start, data)
    result, taint = data.lanes(), b.bounded(pointers.taint)
    if mask and (taint or (other and other.taint)):
        clean = b.taint_of(result.tainted(None))
        taint = b.map(
            clean.type, Term.choose, mask, taint or clean, (other and other.taint) or clean
        )
    return result.tainted(b.worst(result.taint, taint, mask and mask.taint))


def _store(b: Builder, op: Op, pointers: Lanes, value: Lanes, mask: Lanes | None = None) -> None:
    if value.type.is_pointer:
        value = b.map(value.type, lambda at: at & ADDRESS, value).tainted(value.taint)
    site, data = b.site(op, "stores", value.type), b.passing("data", value.type)
    data.taints = b.passing("taints", Type(value.type.shape, "i8"))
    b.report_taint(mask and mask.taint, Event.TAINTED_CHOICE, site)
    places = _pointers(b, site, pointers, mask).array.start
    _access(b, op, "store", site, places, b.fill(data, value))


def _update(
    b: Builder,
    op: Op,
    pointers: Lanes,
    mask: Lanes | None,
    function: Callable[..., Lanes],
    *inputs: Lanes,
) -> Lanes:
    """A lane at a time, since lanes may share an address. Returns what each found there."""
    type, scalar = op.results[0].type, op.results[0].type._replace(shape=())
    site, result = b.site(op, "updates", type), b.store(type, tainted=True)
    _note_wait(b, op)
    b.report_taint(mask and mask.taint, Event.TAINTED_CHOICE, site)
    places, cell = _pointers(b, site, pointers, mask), b.store(scalar, tainted=True)
    assert result.taints and cell.taints
    with b.each(type.shape) as index:
        pointer = places.array.at(places.flat(index))
        cell.array.fill(0, scalar.itemsize)
        _access(b, op, "fetch", site, pointer, cell)
        old = cell.lanes()
        result[index], result.taints[index] = cell[()], cell.taints[()]
        b.fill(cell, function(old, *(b.view(each, (), lambda _: index) for each in inputs)))
        _access(b, op, "update", site, pointer, cell)
    return result.lanes()


def _modify(b: Builder, op: Op, pointers: Lanes, value: Lanes, mask: Lanes | None = None) -> Lanes:
    def modify(old: Lanes, new: Lanes) -> Lanes:
        names = _ON_FLOATS if old.type.is_float else _ON_INTEGERS
        if (name := names.get(int(op.attribute("atomic_rmw_op")))) is None:
            return new
        result = b.map(
            old.type, lambda *xs: combine(f"arith.{name}", old.type.element, *xs), old, new
        )
        return result.tainted(b.worst(old.taint, new.taint))

    return _update(b, op, pointers, mask, modify, value)


def _swap(b: Builder, op: Op, pointers: Lanes, expected: Lanes, value: Lanes) -> Lanes:
    """It compares bits."""

    def choose(old: Term, wanted: Term, new: Term) -> Term:
        bits = f"i{8 * value.type.itemsize}"
        return old.cast("bitcast", bits).eq(wanted.cast("bitcast", bits)).choose(new, old)

    def swap(*lanes: Lanes) -> Lanes:
        return b.map(lanes[0].type, choose, *lanes).tainted(b.worst(*(x.taint for x in lanes)))

    return _update(b, op, pointers, None, swap, expected, value)


RULES: dict[str, Rule] = {
    "tt.load": _load,
    "tt.store": _store,
    "tt.atomic_rmw": _modify,
    "tt.atomic_cas": _swap,
}
