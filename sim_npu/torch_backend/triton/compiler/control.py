"""Branches and loops. A value that crosses the edge of one is kept in a store."""

from collections.abc import Sequence

from sim_npu.torch_backend.triton.compiler.blocks import Builder, Lanes, Rule, Store
from sim_npu.torch_backend.triton.compiler.code import Term
from sim_npu.torch_backend.triton.compiler.flow import ATOMICS, Flow, deciders
from sim_npu.torch_backend.triton.compiler.ir import INLINED, Op, Region, Value
from sim_npu.torch_backend.triton.compiler.shared import Event

_PATIENCE = 1 << 20
"""After this many rounds, a loop is stuck if all that could end it is as it has been before."""


def _stores(b: Builder, values: Sequence[Value]) -> list[Store]:
    return [b.store(each.type, tainted=each in b.undefined) for each in values]


def _read(stores: Sequence[Store]) -> list[Lanes]:
    return [each.lanes() for each in stores]


def _assign(b: Builder, stores: Sequence[Store], values: Sequence[Lanes]) -> None:
    for store, lanes in zip(stores, values, strict=True):
        b.fill(store, lanes)


def _carry(b: Builder, stores: Sequence[Store], values: Sequence[Lanes]) -> None:
    """Into the next round. The values may be computed from the stores, so all are copied first."""
    _assign(b, stores, [b.kept(each) for each in values])


def _decision(b: Builder, op: Op, verb: str, x: Lanes) -> Term:
    if x.taint:
        b.report_taint(x.taint, Event.TAINTED_CHOICE, b.site(op, verb, x.type))
    return b.get(x, (b.code.number(0),) * len(x.type.shape))


def run(
    b: Builder, region: Region, arguments: Sequence[Lanes], results: Sequence[Store]
) -> list[Lanes]:
    """What a region gives. Only one that has several blocks needs stores for its `results`."""
    if len(region) == 1:
        return b.block(region[0], arguments)
    labels, end = {block: b.code.label() for block in region}, b.code.label()
    given = {block: _stores(b, block.arguments) for block in region[1:]}
    for block, then in zip(region, [*map(labels.__getitem__, region[1:]), end], strict=True):
        values = b.block(block, _read(given[block]) if block in given else arguments)
        last = block.ops[-1]
        if last.name == "cf.cond_br":
            yes, no = (labels[each] for each in last.targets)
            b.code.branch(_decision(b, last, "branches", values[0]), yes, no, then)
        else:
            _assign(b, given[last.targets[0]] if last.targets else results, values)
            b.code.jump(labels[last.targets[0]] if last.targets else end, then)
    return _read(results)


def _inlined(b: Builder, op: Op) -> list[Lanes]:
    return run(b, op.regions[0], [], _stores(b, op.results))


def _if(b: Builder, op: Op, condition: Lanes) -> list[Lanes]:
    results, (yes, no, end) = _stores(b, op.results), (b.code.label() for _ in range(3))
    b.code.branch(_decision(b, op, "branches", condition), yes, no)
    for region, then in zip(op.regions, (no, end), strict=True):
        if region:
            _assign(b, results, b.block(region[0], []))
        b.code.jump(end, then)
    return _read(results)


def _for(b: Builder, op: Op, *operands: Lanes) -> list[Lanes]:
    """It counts in 64 bits, so that a step past the end of a narrow type ends it."""
    (block,), kind = op.blocks, operands[0].type
    start, stop, step = (
        _decision(b, op, "bounds a loop", x).wide(signed=True) for x in operands[:3]
    )
    b.report((start < stop) & (step <= 0), Event.STUCK, b.site(op, "has a step below 1", kind))
    _assign(b, carried := _stores(b, block.arguments[1:]), operands[3:])
    counter = b.code.variable(start)
    with b.code.repeat(lambda: (counter.value < stop) & b.call("i1", "going")):
        index = Lanes.of(kind, counter.value.cast("trunc", kind.element))
        _carry(b, carried, b.block(block, [index, *_read(carried)]))
        counter.value = counter.value.intrinsic("sadd.sat", step)
    return _read(carried)


def _while(b: Builder, op: Op, *initial: Lanes) -> list[Lanes]:
    """It keeps a digest of all that its condition depends on, to see whether it gets anywhere."""
    test, body = op.blocks
    digest, saved, rounds = (b.code.variable(0) for _ in range(3))
    loaded = [x for each in op.walk() if each.name in ("tt.load", *ATOMICS) for x in each.results]
    steering = Flow(op.walk()).sources(deciders(test.ops[-1]))
    for value in steering.intersection([*test.arguments, *loaded]):
        b.watched[value].append(digest)
    waits = "waits for memory that does not change" if steering & {*loaded} else "makes no progress"
    _assign(b, carried := _stores(b, test.arguments), initial)
    results: list[Lanes] = []

    def goes_on() -> Term:
        condition, *results[:] = b.block(test, _read(carried))
        count, again = rounds.value, digest.value.eq(saved.value)
        b.report(again & (count > _PATIENCE), Event.STUCK, b.site(op, waits, condition.type))
        # Saved at each power of two, so that a cycle of any length comes back to it.
        saved.value = count.has(count - 1).choose(saved.value, digest.value)
        rounds.value, digest.value = count + 1, 0
        return _decision(b, op, "bounds a loop", condition) & b.call("i1", "going")

    with b.code.repeat(goes_on):
        _carry(b, carried, b.block(body, results))
    return results


RULES: dict[str, Rule] = {INLINED: _inlined, "scf.if": _if, "scf.for": _for, "scf.while": _while}
