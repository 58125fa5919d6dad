"""What Linear takes: how its sizes are read from descriptors, its slots and its rules."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from sim_npu.errors import Status
from sim_npu.gate import HALF, Call, Rule, Signature, Slot, Stage, ranks, require
from sim_npu.gate.rules import DIM, RANK, RT_FAIL, shaped
from sim_npu.gate.signature import Combination, Problem
from sim_npu.tensor import DType, Format, TensorDesc

if TYPE_CHECKING:
    from sim_npu.ops.matmul.linear import Linear

_TILE = 16
_INFERRED = "Allocate it from the descriptor that infer_shape returns."


class Sizes(NamedTuple):
    """x is `batch` matrices [m, k], and the weight is `matrices` of [weight_k, n]."""

    batch: int
    m: int
    k: int
    matrices: int
    weight_k: int
    n: int


def sizes_of(p: "Linear", descs: Mapping[str, TensorDesc]) -> Sizes:
    """Needs the ranks to have passed."""
    x, weight = descs["x"].shape, descs["weight"].shape
    batch, m, k = x if len(x) == 3 else (1, *x)
    if p.per_head and len(x) == 3:
        batch, m = m, batch
    if p.transpose_a:
        m, k = k, m
    matrices = weight[0] if len(weight) > 2 else 1
    rows, columns = weight[-2], weight[-1] * (weight[1] if len(weight) == 4 else 1)
    weight_k, n = (columns, rows) if p.transpose_b else (rows, columns)
    return Sizes(batch, m, k, matrices, weight_k, n)


def output_shape(p: "Linear", call: Call) -> tuple[int, ...]:
    size = sizes_of(p, call.descs)
    if call["x"].rank == 2:
        return call["x"].shape if p.per_head else (size.m, size.n)
    return (size.m, size.batch, size.n) if p.per_head else (size.batch, size.m, size.n)


def is_nz(desc: TensorDesc) -> bool:
    return desc.format == Format.FRACTAL_NZ


def signature(p: "Linear") -> Signature:
    left, right = "k, m" if p.transpose_a else "m, k", "n, k" if p.transpose_b else "k, n"
    tiled = "NZ [batch, k / 16, n, 16]" if p.transpose_b else "NZ [batch, n / 16, k, 16]"
    if p.per_head:
        x, weight, output = "[m, batch, k]", f"[batch, {right}]", "[m, batch, n]"
    else:
        x, weight, output = (f"[{axes}], [batch, {axes}]" for axes in (left, right, "m, n"))
    inputs = [Slot("x", x), Slot("weight", f"{weight} or {tiled}", format="layout")]
    if p.has_bias:
        inputs.append(Slot("bias", "[n], or [the weight's batch, n]", "bias"))
    rules = (*_input_rules(p), *_output_rules(p), *_kernel_rules(p))
    return Signature(p.name, tuple(inputs), (Slot("output", output),), rules, tuple(_table(p)))


def _table(p: "Linear") -> Iterator[Combination]:
    for row in HALF:
        for layout in (Format.ND, Format.FRACTAL_NZ):
            yield {**row, "layout": layout, **({"bias": row["half"]} if p.has_bias else {})}
        if p.has_bias:
            yield {**row, "layout": Format.ND, "bias": DType.FLOAT}
    if not (p.has_bias or p.per_head):
        yield {"half": DType.FLOAT, "layout": Format.ND}


def _operands(call: Call) -> str:
    return f"x {list(call['x'].shape)} and weight {list(call['weight'].shape)}"


def _input_rules(p: "Linear") -> Iterator[Rule]:
    yield ranks("linear.input-rank", "Merge the leading axes.", x=(2, 3))
    nd, nz = ((3,), (4,)) if p.per_head else ((2, 3), (2, 3, 4))

    def weight_rank(call: Call) -> Problem:
        weight = call["weight"]
        allowed = nz if is_nz(weight) else nd
        return weight.rank not in allowed and f"{weight.format} {list(weight.shape)}"

    def batches(call: Call) -> Problem:
        size = sizes_of(p, call.descs)
        shared = size.matrices == 1 and call["weight"].rank != 3 and not p.transpose_a
        return not (shared or size.batch == size.matrices) and _operands(call)

    def inner(call: Call) -> Problem:
        size = sizes_of(p, call.descs)
        return size.k != size.weight_k and f"{size.k} and {size.weight_k} from {_operands(call)}"

    def tiles(call: Call) -> Problem:
        shape = call["weight"].shape
        return len(shape) == 4 and (shape[2] % _TILE != 0 or shape[3] != _TILE) and f"{list(shape)}"

    def bias(call: Call) -> Problem:
        size, shape = sizes_of(p, call.descs), call["bias"].shape
        wanted = (size.matrices, size.n)
        return wanted not in (shape, (1, *shape)) and f"{list(shape)} for {list(wanted)}"

    text = "rank 3 in ND or 4 in NZ" if p.per_head else "rank 2 or 3, or in NZ also 4"
    fix = "Reshape it, and label a tiled weight fractal_nz."
    yield require("linear.weight-rank", text, weight_rank, fix, status=RANK, slot="weight")
    yield require(
        "linear.batched-weight",
        "x of rank 3 beside a weight of rank 3",
        lambda call: (call["x"].rank, call["weight"].rank) == (2, 3) and _operands(call),
        "Give x a batch axis, or drop the weight's.",
        status=RANK,
    )
    fix = "Only a weight of rank 2 or 4 can be shared, and only without transposeA."
    text = "one weight matrix for each of x, or one that is shared"
    yield require("linear.batch", text, batches, fix, status=DIM)
    fix = "Check transposeA and transposeB; by default the weight is [n, k]."
    yield require("linear.inner-size", "the same k in x and weight", inner, fix, status=DIM)
    fix, text = "Lay it out with sim_npu.tensor.to_nz.", "whole 16 x 16 tiles at rank 4"
    yield require("linear.nz-tiles", text, tiles, fix, status=DIM, slot="weight")
    if p.has_bias:
        fix = "Give each weight matrix one row of n values; nothing is broadcast."
        yield ranks("linear.bias-rank", fix, bias=(1, 2))
        text = "[weight matrices, n], or [n] for one matrix"
        yield require("linear.bias-shape", text, bias, fix, status=DIM, slot="bias")


def _output_rules(p: "Linear") -> Iterator[Rule]:
    def expected(call: Call) -> tuple[int | None, ...]:
        if p.per_head and call["x"].rank == 2:
            return None, sizes_of(p, call.descs).n
        return output_shape(p, call)

    yield require(
        "linear.output-rank",
        "the rank of x",
        lambda call: call["output"].rank != call["x"].rank and f"{list(call['output'].shape)}",
        _INFERRED,
        status=RANK,
        stage=Stage.SETUP,
        slot="output",
    )
    text = "the product's shape"
    yield shaped("linear.output-shape", "output", text, expected, _INFERRED, stage=Stage.SETUP)


def _kernel_rules(p: "Linear") -> Iterator[Rule]:
    if p.per_head:
        fix, status = "Reshape it to [m, 1, k].", Status.ERROR_OUT_OF_HOST_MEMORY
        yield ranks("linear.einsum-rank", fix, status=status, stage=Stage.HOST, x=3)
    elif not p.has_bias:
        yield require(
            "linear.float32-rank",
            "float32 operands to have rank 2",
            lambda call: call["x"].dtype is DType.FLOAT and call["x"].rank > 2 and _operands(call),
            "Launch one matrix at a time, or use a half type.",
            status=RT_FAIL,
            stage=Stage.HOST,
        )
        unusual = p.transpose_a or not p.transpose_b
        got = f"transposeA {p.transpose_a} and transposeB {p.transpose_b}"
        yield require(
            "linear.float32-transposes",
            "float32 operands to be [m, k] and [n, k]",
            lambda call: call["x"].dtype is DType.FLOAT and unusual and got,
            "Transpose them beforehand, or use a half type.",
            stage=Stage.HOST,
        )
