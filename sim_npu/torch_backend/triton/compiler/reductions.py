"""Operations whose every result depends on many lanes: reductions, scans, products and sorts."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Sequence

from sim_npu.torch_backend.triton.compiler import control
from sim_npu.torch_backend.triton.compiler.blocks import Builder, Index, Lanes, Rule, Store, width
from sim_npu.torch_backend.triton.compiler.code import Term
from sim_npu.torch_backend.triton.compiler.flow import Flow
from sim_npu.torch_backend.triton.compiler.ir import Op, Type, Value
from sim_npu.torch_backend.triton.compiler.numbers import rounded, widened

Combine = Callable[[list[Term], list[Term]], list[Term]]
_GROUP = 32
"""A long reduction keeps so many totals side by side, if their order cannot matter."""
_ORDERLESS = re.compile(r"((add|mul|and|or|xor)i|(max|min)(si|ui|numf|imumf))\((a,b|b,a)\)")
_FIRST_EXTREME = re.compile(
    r"select\((ori\(cmp(f[24]|i[2468])\(a,c\),andi\(cmp(f1|i0)\(a,c\),cmpi2\(b,d\)\)\)),a,c\),"
    r"select\(\1,b,d\)"
)
"""As in `tl.argmax` and `tl.argmin`: the more extreme value, or else the lower position."""
_LONGEST_FORMULA = 8
"""In operations. A text could double in length with each."""


def _fold(
    b: Builder,
    inputs: Sequence[Lanes],
    results: Sequence[Store],
    axis: int,
    combine: Combine,
    *,
    backwards: bool = False,
    plain: bool = False,
    sums: bool = False,
) -> None:
    """Along an axis. Results that have the inputs' shape get each step's totals, as in a scan.

    Only if it `sums` may the steps be taken in another order.
    """
    shape = inputs[0].type.shape
    scans, size, rest = results[0].type.shape == shape, shape[axis], shape[axis + 1 :]
    rest = rest if math.prod(rest) > 1 else ()
    ones = (b.code.number(0),) * (len(shape) - axis - 1 - len(rest))
    totals = [b.store(each.type._replace(shape=rest)) for each in inputs]

    def step(outer: Index, number: Term, first: bool) -> None:
        with b.each(rest, plain=plain) as inner:
            index = (*outer, number.like(size - 1) - number if backwards else number, *inner, *ones)
            lanes = [b.get(each, index) for each in inputs]
            if not first:
                lanes = combine([each[inner] for each in totals], lanes)
            for total, result, lane in zip(totals, results, lanes, strict=True):
                total[inner] = lane
                if scans:
                    result[index] = lane

    with b.each(shape[:axis], plain=True) as outer:
        step(outer, b.code.number(0), first=True)
        with b.code.loop(1, size, width=width(size) if sums and not rest else 1) as number:
            step(outer, number, first=False)
        if not scans:
            with b.each(rest, plain=plain) as inner:
                for total, result in zip(totals, results, strict=True):
                    result[(*outer, *inner, *ones)] = total[inner]


def _spread(
    b: Builder, taint: Lanes | None, shape: tuple[int, ...], axis: int, *, backwards: bool = False
) -> Lanes | None:
    """The worst taint along an axis, or in a scan the worst so far."""
    if taint is None:
        return None
    result = b.taint_store(shape)

    def worse(totals: list[Term], lanes: list[Term]) -> list[Term]:
        return [totals[0].intrinsic("umax", lanes[0])]

    with b.if_tainted():
        _fold(b, [taint], [result], axis, worse, backwards=backwards, plain=True)
    return result.lanes()


def _wide(b: Builder, x: Lanes) -> Lanes:
    if x.type.element not in ("f16", "bf16"):
        return x
    return b.map(x.type._replace(element="f32"), lambda lane: widened(lane, x.type.element), x)


def _narrow(b: Builder, x: Lanes, type: Type) -> Lanes:
    return x if x.type == type else b.map(type, lambda lane: rounded(lane, type.element), x)


def _apply(b: Builder, op: Op, lanes: Sequence[Term]) -> list[Term]:
    """The operation's region, as a function of scalars."""
    (region,) = op.regions
    arguments = [Lanes.of(x.type, lane) for x, lane in zip(region[0].arguments, lanes, strict=True)]
    return [b.get(each) for each in control.run(b, region, arguments, [])]


def _taints(b: Builder, op: Op, inputs: Sequence[Lanes]) -> list[Lanes | None]:
    """For each result, those of the inputs that it is computed from.

    One that only chooses between others counts as bounded, as for the position of an extreme.
    """
    block, count, whole = op.blocks[0], len(inputs), Flow(op.walk())
    unchosen = Flow(
        Op(x.name, x.operands[1:], x.results, x.place) if x.name == "arith.select" else x
        for x in op.walk()
    )

    def used(flow: Flow, result: Value) -> list[Lanes | None]:
        sources = flow.sources([result])
        return [inputs[n % count].taint for n, x in enumerate(block.arguments) if x in sources]

    return [
        b.worst(*used(unchosen, result), b.bounded(b.worst(*used(whole, result))))
        for result in block.ops[-1].operands
    ]


def _formula(op: Op) -> str:
    """What its region gives, such as `addf(a,b)`. A comparison ends with its predicate's number."""
    *steps, last = op.blocks[0].ops
    texts = dict(zip(op.blocks[0].arguments, "abcd", strict=False))
    for step in steps[:_LONGEST_FORMULA]:
        name = step.name.removeprefix("arith.") + step.attribute("predicate")
        operands = ",".join(texts.get(each, "?") for each in step.operands)
        texts |= dict.fromkeys(step.results, f"{name}({operands})")
    return ",".join(texts.get(each, "?") for each in last.operands)


def _shortened(b: Builder, inputs: Sequence[Lanes], axis: int, combine: Combine) -> list[Lanes]:
    """The totals of every `_GROUP`th lane along an axis, which vectors can compute."""
    before, (size, *after) = inputs[0].type.shape[:axis], inputs[0].type.shape[axis:]

    def where(at: Index) -> Index:
        return (*at[:axis], at[axis] * _GROUP + at[axis + 1], *at[axis + 2 :])

    groups = [b.view(each, (*before, size // _GROUP, _GROUP, *after), where) for each in inputs]
    totals = [b.store(each.type._replace(shape=(*before, _GROUP, *after))) for each in inputs]
    _fold(b, groups, totals, axis, combine)
    return [each.lanes() for each in totals]


def _has_nan(b: Builder, x: Lanes) -> Term:
    found = b.code.variable(0, "i1")
    with b.each(x.type.shape) as index:
        lane = widened(b.get(x, index), x.type.element)
        found.value |= lane.compare("uno", lane)
    return found.value


def _reduce(b: Builder, op: Op, *inputs: Lanes) -> list[Lanes]:
    """Also scans. A sum of 16-bit floats is kept in float32 until the end."""
    axis, backwards = int(op.attribute("axis")), op.attribute("reverse") == "true"
    shape, formula = op.results[0].type.shape, _formula(op)
    adds, reduces = formula in ("addf(a,b)", "addf(b,a)"), op.name == "tt.reduce"

    def combine(totals: list[Term], lanes: list[Term]) -> list[Term]:
        if adds:
            return [totals[0].apply("fadd", lanes[0])]
        return _apply(b, op, [*totals, *lanes])

    values = [_wide(b, each) if adds else each for each in inputs]
    results = [b.store(each.type._replace(shape=shape)) for each in values]
    size, *after = inputs[0].type.shape[axis:]
    long = reduces and size >= 4 * _GROUP and size % _GROUP == 0 and math.prod(after) == 1
    picks = _FIRST_EXTREME.fullmatch(formula)
    if long and (picks or _ORDERLESS.fullmatch(formula)):
        _fold(b, _shortened(b, values, axis, combine), results, axis, combine)
        if picks and values[0].type.is_float:
            with b.code.when(_has_nan(b, values[0])):  # Which lane is picked depends on the order.
                _fold(b, values, results, axis, combine)
    else:
        _fold(b, values, results, axis, combine, backwards=backwards, sums=adds and reduces)
    taints = _taints(b, op, inputs)
    return [
        _narrow(b, result.lanes(), value.type).tainted(
            _spread(b, taint, shape, axis, backwards=backwards)
        )
        for result, value, taint in zip(results, op.results, taints, strict=True)
    ]


def _map(b: Builder, op: Op, *inputs: Lanes) -> list[Lanes]:
    """`tl.map_elementwise`, whose function may branch, and takes `pack` lanes at a time."""
    pack, type = int(op.attribute("pack")), inputs[0].type
    sources = [b.fill(b.store(each.type), each) for each in inputs]
    results = [b.store(each.type) for each in op.results]
    with b.code.loop(0, type.lanes // pack) as group:
        places = [(group * pack + n,) for n in range(pack)]
        flat = [Store(x.type._replace(shape=(type.lanes,)), x.array) for x in (*sources, *results)]
        given = [x[at] for x in flat[: len(inputs)] for at in places]
        arguments = [
            Lanes.of(x.type, y) for x, y in zip(op.blocks[0].arguments, given, strict=True)
        ]
        kinds = [each.type._replace(shape=()) for each in op.results for _ in places]
        lanes = iter(control.run(b, op.regions[0], arguments, [b.store(each) for each in kinds]))
        for result in flat[len(inputs) :]:
            for at in places:
                result[at] = b.get(next(lanes))
    taint = b.worst(*(each.taint for each in inputs))
    return [each.lanes().tainted(taint) for each in results]


def _dot(b: Builder, op: Op, left: Lanes, right: Lanes, start: Lanes) -> Lanes:
    """Products of floats are added up in float32."""
    *batch, rows, columns = shape = start.type.shape
    first = _wide(b, start)
    total = b.fill(b.store(first.type), first)

    def factor(x: Lanes) -> Store:
        x, kind = _wide(b, x), total.array.type
        how = "fpext" if x.type.is_float else "sext"
        wide = b.map(first.type._replace(shape=x.type.shape), lambda lane: lane.cast(how, kind), x)
        return b.fill(b.store(wide.type), wide)

    x, y = factor(left), factor(right)
    multiply, add = ("fmul contract", "fadd contract") if first.type.is_float else ("mul", "add")
    with b.each((*batch, rows, left.type.shape[-1])) as (*n, i, k):
        scale = x[(*n, i, k)]
        with b.each([columns]) as (j,):
            total[(*n, i, j)] = total[(*n, i, j)].apply(add, scale.apply(multiply, y[(*n, k, j)]))
    by_row = _spread(b, left.taint, (*batch, rows), len(batch) + 1)
    by_column = _spread(b, right.taint, (*batch, columns), len(batch))
    taint = b.worst(
        start.taint,
        by_row and b.view(by_row, shape, lambda at: at[:-1]),
        by_column and b.view(by_column, shape, lambda at: (*at[:-2], at[-1])),
    )
    return _narrow(b, total.lanes(), start.type).tainted(taint)


def _histogram(b: Builder, op: Op, x: Lanes, mask: Lanes | None = None) -> Lanes:
    """A value that has no bin is left out."""
    type, taint = op.results[0].type, x.taint
    counts = b.fill(b.store(type), Lanes.of(type, b.code.number(0, type.element)))
    with b.each(x.type.shape) as index:
        at = b.get(x, index).wide(signed=True)
        counted = at.compare("ult", type.lanes)
        with b.code.when(counted & b.get(mask, index) if mask else counted):
            counts[at,] += 1
    if taint and mask:
        taint = b.map(taint.type, lambda live, lane: live.choose(lane, 0), mask, taint)
    worst = _spread(b, taint, (), 0)
    return counts.lanes().tainted(worst and b.view(worst, type.shape, lambda _: ()))


@contextlib.contextmanager
def _gaps(b: Builder, size: int) -> Iterator[Term]:
    """Those of Shell's sort, down to 1."""
    gap = b.code.variable(size)
    with b.code.repeat(lambda: gap.value > 1):
        gap.value = (gap.value * 5 // 11).intrinsic("smax", 1)
        yield gap.value


def sort(b: Builder, op: Op, axis: int, descending: bool, signed: bool, x: Lanes) -> Lanes:
    """NaN is the largest value."""
    shape, element, code = x.type.shape, x.type.element, b.code
    result = b.fill(b.store(x.type), x)

    def follows(first: Term, second: Term) -> Term:
        first, second = (
            widened(each, element) for each in ((second, first) if descending else (first, second))
        )
        if x.type.is_float:
            return first.compare("ugt", second) & second.compare("ord", second)
        return first.compare("sgt" if signed else "ugt", second)

    others = shape[:axis] + shape[axis + 1 :]
    with b.each(others) as outer, _gaps(b, shape[axis]) as gap, code.loop(gap, shape[axis]) as n:

        def index(at: Term) -> Index:
            return (*outer[:axis], at, *outer[axis:])

        def before() -> Term:
            return result[index((hole.value - gap).intrinsic("smax", 0))]

        lane, hole = result[index(n)], code.variable(n)
        with code.repeat(lambda: (hole.value >= gap) & follows(before(), lane)):
            result[index(hole.value)] = before()
            hole.value -= gap
        result[index(hole.value)] = lane
    worst = _spread(b, x.taint, others, axis)
    return result.lanes().tainted(
        worst and b.view(worst, shape, lambda at: at[:axis] + at[axis + 1 :])
    )


RULES: dict[str, Rule] = {
    "tt.reduce": _reduce,
    "tt.scan": _reduce,
    "tt.map_elementwise": _map,
    "tt.dot": _dot,
    "tt.histogram": _histogram,
}
