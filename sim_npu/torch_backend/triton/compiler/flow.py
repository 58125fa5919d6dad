"""Which values of a kernel are computed from which."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence

from sim_npu.torch_backend.triton.compiler.ir import INLINED, Op, Value

ATOMICS = ("tt.atomic_rmw", "tt.atomic_cas")
BRANCHES = ("scf.if", "scf.for", "scf.condition", "cf.cond_br")
_Edge = tuple[Sequence[Value], Sequence[Value]]


def _paired(targets: Sequence[Value], sources: Sequence[Value]) -> Iterator[_Edge]:
    return (([target], [source]) for target, source in zip(targets, sources, strict=True))


def deciders(op: Op) -> list[Value]:
    """The operands that decide what runs next, or which lanes of an access take part."""
    match op.name:
        case "scf.if" | "scf.condition" | "cf.cond_br":
            return op.operands[:1]
        case "scf.for":
            return op.operands[:3]
        case "tt.load":
            return op.operands[1:2]
        case "tt.store" | "tt.atomic_rmw":
            return op.operands[2:3]
    return []


def waits(op: Op) -> bool:
    """Whether it is a way to see what other programs have done."""
    return op.name in ATOMICS or op.attribute("isVolatile") == "true"


def _edges(op: Op) -> Iterator[_Edge]:
    """Pairs of some values and those that they are computed from."""
    blocks, ends = op.blocks, [block.ops[-1] for block in op.blocks]
    if op.name == "cf.br":
        yield from _paired(op.targets[0].arguments, op.operands)
    elif op.name == "scf.for":
        counter, *carried = blocks[0].arguments
        yield [counter, *op.results], deciders(op)
        yield from _paired(carried, op.operands[3:])
        yield from _paired(carried, ends[0].operands)
        yield from _paired(op.results, carried)
    elif op.name == "scf.while":
        yield op.results, deciders(ends[0])
        yield from _paired(blocks[0].arguments, op.operands)
        yield from _paired(blocks[0].arguments, ends[1].operands)
        yield from _paired(blocks[1].arguments, ends[0].operands[1:])
        yield from _paired(op.results, ends[0].operands[1:])
    elif op.name in ("scf.if", INLINED):
        chosen = [*op.results, *(each for block in blocks for each in block.arguments)]
        yield chosen, [each for branch in (op, *ends) for each in deciders(branch)]
        for end in ends:
            if not end.targets:
                yield from _paired(op.results, end.operands)
    else:
        yield op.results, [*op.operands, *(each for end in ends for each in end.operands)]


def _closure(values: Iterable[Value], edges: Mapping[Value, Sequence[Value]]) -> set[Value]:
    found = set(pending := list(values))
    while pending:
        new = set(edges.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found


class Flow:
    """Through some operations, with their loops and branches, but not through memory."""

    def __init__(self, ops: Iterable[Op]) -> None:
        self._back: dict[Value, list[Value]] = collections.defaultdict(list)
        self._forward: dict[Value, list[Value]] = collections.defaultdict(list)
        for op in ops:
            for targets, sources in _edges(op):
                for target in targets:
                    self._back[target] += sources
                for source in sources:
                    self._forward[source] += targets

    def sources(self, values: Iterable[Value]) -> set[Value]:
        """These and all that they are computed from."""
        return _closure(values, self._back)

    def reached(self, values: Iterable[Value]) -> set[Value]:
        """These and all that is computed from them."""
        return _closure(values, self._forward)


def _acts(op: Op) -> bool:
    """Whether it matters even if nothing uses its results."""
    if op.name == "tt.load":
        return waits(op)
    if op.regions:
        return op.name not in ("tt.reduce", "tt.scan")
    return not op.results or op.name.startswith("tt.atomic") or op.attribute("pure") == "false"


def drop_unused(op: Op, used: set[Value] | None = None) -> None:
    used = set() if used is None else used
    for block in reversed(op.blocks):
        kept = []
        for each in reversed(block.ops):
            if _acts(each) or not used.isdisjoint(each.results):
                drop_unused(each, used)
                used.update(each.operands)
                kept.append(each)
        block.ops = kept[::-1]
