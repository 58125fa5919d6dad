"""Linear: the matrix products of a layer's projections."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Check, Hazard, Status
from sim_npu.gate import ATB, Call, Rule, Sizes, Stage, ranks, shaped
from sim_npu.gate.rules import INFERRED, PARAM, RANK, RT_FAIL
from sim_npu.gate.signature import Combination
from sim_npu.ops.define import Bool, Choice, Declared, Int, Require, Rules, Work, param, reserved
from sim_npu.ops.define.poison import taint
from sim_npu.ops.define.protocol import Arrays, Case, Taint, Tolerance, Writes
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.rows import row_taint, written
from sim_npu.ops.define.samples import draw
from sim_npu.ops.define.slots import FLOATS, HALVES, T, Tensors
from sim_npu.ops.define.unmodelled import only
from sim_npu.ops.define.values import Shapes
from sim_npu.ops.matmul import products
from sim_npu.reference import matmul as oracle
from sim_npu.tensor import DType, Format, TensorDesc, nz_shape, to_nz

SHARED_EINSUM_WEIGHT = Check(
    "linear.shared-einsum-weight",
    "error",
    "An einsum has one NZ weight matrix for several heads, and reads past its end.",
    "An einsum shares nothing. Repeat the matrix for every head, or use matmulType 0.",
)
UNPADDED_WEIGHT = Check(
    "linear.unpadded-weight",
    "error",
    "The buffer of an NZ weight of rank 2 or 3 is too small for whole 16 x 16 tiles.",
    "The descriptor counts no padding, but the buffer needs it. Fill it from tensor.to_nz.",
)


class OutDataType(Choice):
    DT_UNDEFINED = -1
    FLOAT16 = 1
    BF16 = 27


class MatmulType(Choice):
    UNDEFINED = 0
    EIN_SUM = 1


class QuantMode(Choice):
    UNDEFINED = 0
    PER_CHANNEL = 1
    PER_TOKEN = 2


@register
class Linear(Declared):
    """Multiplies x by a weight, in ND or NZ layout, and adds a bias unless `hasBias` is false.

    A batch of matrices takes one weight each or shares one. An einsum is the per-head form, with
    the tokens first. Sums are float32. A bias of x's type is added to the rounded product, and a
    float32 one before any rounding; this is inferred from reading, not observed.

    An NZ weight of rank 4 is described as it is stored. At rank 2 or 3 the descriptor gives the
    matrix's own sizes, over a buffer that is padded and tiled all the same.

    Accumulation and the int8 modes raise `UnsupportedError`.
    """

    transpose_a: bool = param(False, Bool(), "Whether x is stored as [k, m].")
    transpose_b: bool = param(True, Bool(), "Whether the weight is stored as [n, k].")
    has_bias: bool = param(True, Bool(), "Whether there is a bias input.")
    out_data_type: int | str = param(
        OutDataType.DT_UNDEFINED,
        Int(choices=OutDataType, prefix="ACL_"),
        "The output's type for int8 inputs, which are not modelled.",
    )
    en_accum: bool = param(False, Bool(), "Add to a float32 input in place. Not modelled.")
    matmul_type: int | str = param(
        MatmulType.UNDEFINED,
        Int(8, signed=False, choices=MatmulType, prefix="MATMUL_"),
        "With ein_sum, x and the output have the batch as their middle axis.",
    )
    quant_mode: int | str = param(
        QuantMode.UNDEFINED,
        Int(8, signed=False, choices=QuantMode, prefix="QUANT_"),
        "How int8 products are scaled. An einsum ignores it.",
    )
    rsv: tuple[int, ...] = reserved()

    modes = {
        "plain": {"has_bias": False},
        "bias": {},
        "einsum": {"has_bias": False, "transpose_b": False, "matmul_type": "ein_sum"},
    }
    checks = (SHARED_EINSUM_WEIGHT, UNPADDED_WEIGHT)
    dialect, cases_zero_nonfinite = ATB, True
    work = Work(kind="matmul", cube="2 * batch * m * k * n")
    sizes = {"m": 5, "k": 48, "n": 32, "batch": None, "nz": False}

    @property
    def per_head(self) -> bool:
        return self.matmul_type == MatmulType.EIN_SUM

    @property
    def inputs(self) -> Tensors:
        left, right = "k m" if self.transpose_a else "m k", "n k" if self.transpose_b else "k n"
        tiled = "k/16 n 16" if self.transpose_b else "n/16 k 16"
        slot = functools.partial(T, shape_rule=None)
        bias = {"bias": slot("n | matrices n", ("x", "float"))} if self.has_bias else {}
        return {
            "x": slot("m batch k" if self.per_head else f"{left} | batch {left}", FLOATS),
            "weight": slot(f"{right} | matrices {right} | matrices {tiled}", format="layout"),
            **bias,
        }

    @property
    def outputs(self) -> Tensors:
        return {"output": T("m batch n" if self.per_head else "m n | batch m n")}

    def table(self) -> tuple[Combination, ...]:
        rows: list[Combination] = []
        for half in HALVES:
            bias = {"bias": half} if self.has_bias else {}
            rows += [{"x": half, "layout": each, **bias} for each in (Format.ND, Format.FRACTAL_NZ)]
            rows += [{"x": half, "layout": Format.ND, "bias": DType.FLOAT}] * self.has_bias
        plain = not (self.has_bias or self.per_head)
        rows += [{"x": DType.FLOAT, "layout": Format.ND}] * plain
        return tuple(rows)

    @property
    def rules(self) -> Rules:
        return [*self._option_rules(), *self._shape_rules(), *self._kernel_rules()]

    def _option_rules(self) -> Iterator[Require | Rule]:
        yield Require("type", "matmul_type in (0, 1)", 'Pass "ein_sum", or leave it out.')
        off = "Turn one off; hasBias is on by default."
        if self.per_head:
            yield Require(
                "einsum-options",
                "not (en_accum or transpose_a or has_bias) and out_data_type == -1",
                off,
            )
            return
        fix = "Leave it out for floating-point inputs."
        yield Require("output-type", "out_data_type in (-1, 1, 27)", fix)
        yield Require("quant-mode", "quant_mode == 0 or out_data_type != -1", fix)
        yield Require(
            "accum-type", "not en_accum or out_data_type == -1", "Only floats accumulate."
        )
        yield Require("accum-bias", "not (en_accum and has_bias)", off)
        yield Require("token-bias", "not (quant_mode == 2 and has_bias)", off)
        quantised = self.out_data_type != -1 and f"outDataType {self.out_data_type}"
        missing, text = (self.en_accum and "enAccum") or quantised, "for floats without enAccum"
        yield only("linear.modelled", text, lambda _: missing, Stage.CREATE)

    def _shape_rules(self) -> Iterator[Require | Rule]:
        rank = functools.partial(Require, status=RANK)
        yield ranks("linear.input-rank", "Merge the leading axes.", x=(2, 3))
        nd, nz = ((3,), (4,)) if self.per_head else ((2, 3), (2, 3, 4))
        fix = "Reshape it, and label a tiled weight fractal_nz."
        yield rank(
            "weight-rank", f"weight.rank in ({nz} if weight.format == FRACTAL_NZ else {nd})", fix
        )
        fix = "Give x a batch axis, or drop the weight's."
        yield rank("batched-weight", "(x.rank, weight.rank) != (2, 3)", fix)
        fix = "Only a weight of rank 2 or 4 can be shared, and only without transposeA."
        yield Require(
            "batch",
            "matrices == batch or matrices == 1 and weight.rank != 3 and not transpose_a",
            fix,
        )
        fix = "Check transposeA and transposeB; by default the weight is [n, k]."
        yield Require("inner-size", "k == weight_k", fix)
        fix = "Lay it out with sim_npu.tensor.to_nz."
        yield Require(
            "nz-tiles", "weight.rank < 4 or (weight.shape[2] % 16, weight.shape[3]) == (0, 16)", fix
        )
        if self.has_bias:
            fix = "Give each weight matrix one row of n values; nothing is broadcast."
            yield ranks("linear.bias-rank", fix, bias=(1, 2))
            yield Require("bias-shape", "(matrices, n) in (bias.shape, (1, *bias.shape))", fix)
        yield rank("output-rank", "output.rank == x.rank", INFERRED, stage=Stage.SETUP)

        def expected(call: Call) -> Sequence[int | None]:
            flat = self.per_head and call["x"].rank == 2
            return (None, self.axes(call)["n"]) if flat else self.infer(call)[0].shape

        text = "the product's shape"
        yield shaped("linear.output-shape", "output", text, expected, INFERRED, stage=Stage.SETUP)

    def _kernel_rules(self) -> Iterator[Require | Rule]:
        if self.per_head:
            fix, status = "Reshape it to [m, 1, k].", Status.ERROR_OUT_OF_HOST_MEMORY
            yield ranks("linear.einsum-rank", fix, status=status, stage=Stage.HOST, x=3)
        elif not self.has_bias:
            late = functools.partial(
                Require, fix="Rearrange it, or use a half type.", stage=Stage.HOST
            )
            yield late("float32-rank", "x.dtype != FLOAT or x.rank == 2", status=RT_FAIL)
            yield late(
                "float32-transposes",
                "x.dtype != FLOAT or transpose_b and not transpose_a",
                status=PARAM,
            )

    def known_axes(self, shapes: Shapes) -> Sizes:
        """x is `batch` matrices [m, k], and the weight is `matrices` of [weight_k, n]."""
        x, weight = shapes["x"], shapes["weight"]
        batch, m, k = (1, 1, *x)[-3:]
        if self.per_head and len(x) == 3:
            batch, m = m, batch
        if self.transpose_a:
            m, k = k, m
        rows, columns = (1, *weight)[-2], weight[-1] * (weight[1] if len(weight) == 4 else 1)
        weight_k, n = (columns, rows) if self.transpose_b else (rows, columns)
        matrices = weight[0] if len(weight) > 2 else 1
        return {"batch": batch, "m": m, "k": k, "matrices": matrices, "weight_k": weight_k, "n": n}

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        size, x = self._size(call.descs), call["x"]
        lead = (size.m, size.batch) if self.per_head else (size.batch, size.m)[3 - x.rank :]
        flat = self.per_head and x.rank == 2
        return [TensorDesc(x.dtype, x.shape if flat else (*lead, size.n))]

    def _size(self, descs: Mapping[str, TensorDesc]) -> SimpleNamespace:
        return SimpleNamespace(**self.known_axes({name: d.shape for name, d in descs.items()}))

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        size, weight, label = self._size(call.descs), call["weight"], call.label("weight")
        if self.per_head and size.matrices < size.batch:
            yield SHARED_EINSUM_WEIGHT.found(call, f"{label}: one matrix for {size.batch} heads")
        needed = replace(weight, shape=_stored_shape(weight)).nbytes
        if (held := call.buffer("weight").nbytes) < needed:
            problem = f"{list(weight.shape)} takes {needed} bytes in tiles, but has {held}"
            yield UNPADDED_WEIGHT.found(call, f"{label}: {problem}")

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        size = self._size(call.descs)
        weight = call.bits("weight", _stored_shape(call["weight"]))
        bias = call.bits("bias") if self.has_bias else None
        # The kernel has the rows first. Matrices that share a weight are just more rows.
        x = call.data("x").swapaxes(-1, -2) if self.transpose_a else call.data("x")
        if swapped := size.matrices > 1 and not self.per_head:
            x = x.swapaxes(0, 1)
        elif not self.per_head:
            x = x.reshape(-1, 1, size.k)
        y = products.per_head(x, weight, size.n, bias, self.transpose_b)
        y = y.swapaxes(0, 1) if swapped else y
        return {"output": written(y.reshape(call["output"].shape), self._taint(call))}

    def _taint(self, call: Call) -> Taint | None:
        """A row of the output is poisoned by its row of x, its weight matrix and its bias."""
        size = self._size(call.descs)
        grid = (size.m, size.batch) if self.per_head else (size.batch, size.m)
        each = (size.matrices,) if self.per_head else (size.matrices, 1)
        if not self.transpose_a:
            return row_taint(call, grid, x=grid, weight=each, bias=each)
        found = row_taint(call, grid, weight=each, bias=each)
        if elements := taint(call, "x", rows=call["x"].numel):
            rows = elements.rows.reshape(size.batch, size.k, size.m).any(axis=1).ravel()
            return found.join(rows) if found else Taint(rows, elements.origin)
        return found

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """A `batch` of 0 means no such axis."""
        m, k, n, nz = size.m, size.k, size.n, size.nz
        batch = 3 * self.per_head if size.batch is None else size.batch
        if nz and (k % 16 or n % 16):
            raise ValueError(f"With nz, k and n must be multiples of 16, got {k} and {n}.")
        lead = (batch,) if batch else ()
        x = (m, batch, k) if self.per_head else lead + ((k, m) if self.transpose_a else (m, k))
        weight = draw(rng, lead + ((n, k) if self.transpose_b else (k, n)), dtype, k**-0.5)
        inputs = {"x": draw(rng, x, dtype), "weight": to_nz(weight) if nz else weight}
        return inputs | ({"bias": draw(rng, (*lead, n), dtype)} if self.has_bias else {})

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        transposes = {"transpose_a": self.transpose_a, "transpose_b": self.transpose_b}
        x, weight, bias = inputs["x"], inputs["weight"], inputs.get("bias")
        return [oracle.linear(x, weight, bias, **transposes, per_head=self.per_head)]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        dtype, k = descs["x"].dtype, self._size(descs).k
        bits = {DType.FLOAT16: 8, DType.BF16: 7, DType.FLOAT: 11 - (k >= 16384)}[dtype]
        return Tolerance(math.ldexp(1, (k >= 2048) - bits))

    def case_descs(self, case: Case) -> Mapping[str, TensorDesc]:
        return {
            slot: replace(desc, format=Format.ND)
            for slot, desc in case.declared.items()
            if case.kind(slot) == "customize"
            and (slot == "x" or (slot == "weight" and not _is_nz(desc)))
        }

    def case_stored(self, case: Case, slot: str, values: np.ndarray) -> np.ndarray:
        return to_nz(values) if _is_nz(case.descs[slot]) and values.ndim < 4 else values


def _is_nz(desc: TensorDesc) -> bool:
    return desc.format == Format.FRACTAL_NZ


def _stored_shape(weight: TensorDesc) -> tuple[int, ...]:
    unpadded = _is_nz(weight) and weight.rank < 4
    return nz_shape(weight.shape, weight.dtype) if unpadded else weight.shape
