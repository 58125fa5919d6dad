"""Operations that only move lanes about."""

import functools
import operator
from collections.abc import Callable, Sequence

from sim_npu.torch_backend.triton.compiler.blocks import Builder, Index, Lanes, Rule, Store
from sim_npu.torch_backend.triton.compiler.code import Term
from sim_npu.torch_backend.triton.compiler.ir import Op, Type
from sim_npu.torch_backend.triton.compiler.shared import Event, stray_taint

_DEAR_TO_BROADCAST = 8


def _shape(op: Op) -> tuple[int, ...]:
    return op.results[0].type.shape


def _range(b: Builder, op: Op) -> Lanes:
    start = int(op.attribute("start"))
    return b.lazy(op.results[0].type, lambda at: at[0].cast("trunc", "i32") + start, 1)


def _splat(b: Builder, op: Op, x: Lanes) -> Lanes:
    return b.view(x, _shape(op), lambda _: (b.code.number(0),) * len(x.type.shape))


def _broadcast(b: Builder, op: Op, x: Lanes) -> Lanes:
    def where(at: Index) -> Index:
        return tuple(i if n > 1 else i.like(0) for i, n in zip(at, x.type.shape, strict=True))

    return b.view(b.kept(x) if x.cost > _DEAR_TO_BROADCAST else x, _shape(op), where)


def _expand(b: Builder, op: Op, x: Lanes) -> Lanes:
    axis = int(op.attribute("axis"))
    return b.view(x, _shape(op), lambda at: at[:axis] + at[axis + 1 :])


def _transpose(b: Builder, op: Op, x: Lanes) -> Lanes:
    order = op.numbers("order")
    return b.view(x, _shape(op), lambda at: tuple(at[order.index(n)] for n in range(len(at))))


def _reshape(b: Builder, op: Op, x: Lanes) -> Lanes:
    def reshaped(store: Store) -> Store:
        taints = store.taints and reshaped(store.taints)
        return Store(store.type._replace(shape=_shape(op)), store.array, taints)

    return reshaped(b.fill(b.store(x.type, tainted=bool(x.taint)), x)).lanes()


def _split(b: Builder, op: Op, x: Lanes) -> list[Lanes]:
    def half(number: int) -> Lanes:
        return b.view(x, _shape(op), lambda at: (*at, b.code.number(number)))

    return [half(0), half(1)]


def _place(b: Builder, whole: Store, part: Lanes, where: Callable[[Index], Index]) -> None:
    with b.each(part.type.shape) as index:
        whole[where(index)] = b.get(part, index)
    if whole.taints:
        with b.if_tainted(), b.each(part.type.shape, plain=True) as index:
            whole.taints[where(index)] = b.get(b.taint_of(part), index)


def _join(b: Builder, op: Op, first: Lanes, second: Lanes) -> Lanes:
    whole = b.store(op.results[0].type, tainted=bool(first.taint or second.taint))
    _place(b, whole, first, lambda at: (*at, b.code.number(0)))
    _place(b, whole, second, lambda at: (*at, b.code.number(1)))
    return whole.lanes()


def _outside(b: Builder, op: Op, outside: Lanes) -> Lanes:
    """The taint of lanes that are taken from outside their block. A kernel may discard them."""
    site, found = b.site(op, "indexes", op.results[0].type), b.code.variable(0, "i1")
    with b.each(outside.type.shape) as index:
        found.value |= b.get(outside, index)
    b.state.tainted |= found.value.wide()
    b.report(found.value, Event.OUTSIDE_BLOCK, site)
    taint = b.code.number(stray_taint(site), "i8")
    return b.map(Type(_shape(op), "i8"), lambda lane: lane.choose(taint, 0), outside)


def _gather(b: Builder, op: Op, x: Lanes, indices: Lanes) -> Lanes:
    axis = int(op.attribute("axis"))
    last = x.type.shape[axis] - 1

    def where(at: Index) -> Index:
        inside = b.get(indices, at).wide(signed=True).intrinsic("umin", last)
        return (*at[:axis], inside, *at[axis + 1 :])

    beyond = b.map(
        Type(_shape(op), "i1"), lambda i: i.wide(signed=True).compare("ugt", last), indices
    )
    if indices.taint:  # Poison stays poison, whatever it happens to be here.
        beyond = b.map(beyond.type, lambda lane, taint: lane & taint.eq(0), beyond, indices.taint)
    result = b.view(x, _shape(op), where)
    return b.kept(result.tainted(b.worst(result.taint, indices.taint, _outside(b, op, beyond))))


def _window(
    b: Builder, op: Op, whole: Type, steps: Sequence[int], offsets: Sequence[Lanes]
) -> Callable[[Index], Index]:
    """Where each lane of a slice lies, which may be outside the block."""
    taint = b.worst(*(each.taint for each in offsets))
    b.report_taint(taint, Event.TAINTED_ADDRESS, b.site(op, "slices", whole))
    firsts = tuple(b.get(each).wide(signed=True) for each in offsets)

    def where(at: Index) -> Index:
        return tuple(x + i * n for x, i, n in zip(firsts, at, steps, strict=True)) if at else firsts

    return where


def _beyond(whole: Type, at: Index) -> Term:
    tests = (i.compare("uge", size) for i, size in zip(at, whole.shape, strict=True))
    return functools.reduce(operator.or_, tests)


def extract(b: Builder, op: Op, steps: Sequence[int], x: Lanes, *offsets: Lanes) -> Lanes:
    """Only the lanes that lie outside the block are undefined."""
    where = _window(b, op, x.type, steps, offsets)

    def inside(at: Index) -> Index:
        places = zip(where(at), x.type.shape, strict=True)
        return tuple(i.intrinsic("umin", size - 1) for i, size in places)

    result = b.view(x, _shape(op), inside)
    beyond = b.lazy(Type(_shape(op), "i1"), lambda at: _beyond(x.type, where(at)), 1)
    return result.tainted(b.worst(result.taint, _outside(b, op, beyond)))


def insert(
    b: Builder, op: Op, steps: Sequence[int], x: Lanes, part: Lanes, *offsets: Lanes
) -> Lanes:
    where = _window(b, op, x.type, steps, offsets)
    last = tuple(b.code.number(size - 1) for size in part.type.shape)
    outside = _beyond(x.type, where(())) | _beyond(x.type, where(last))
    b.report(outside, Event.OUTSIDE_BLOCK, b.site(op, "inserts", x.type))
    whole = b.fill(b.store(x.type, tainted=bool(x.taint or part.taint)), x)
    with b.code.when(~outside):
        _place(b, whole, part, where)
    return whole.lanes()


RULES: dict[str, Rule] = {
    "tt.make_range": _range,
    "tt.splat": _splat,
    "tt.unsplat": _splat,
    "tt.broadcast": _broadcast,
    "tt.expand_dims": _expand,
    "tt.trans": _transpose,
    "tt.reshape": _reshape,
    "tt.split": _split,
    "tt.join": _join,
    "tt.gather": _gather,
}
