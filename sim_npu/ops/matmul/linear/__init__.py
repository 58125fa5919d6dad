"""Linear: the matrix products of a layer's projections."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from sim_npu.gate import Call, Rule, Signature, Stage, parameter
from sim_npu.kernels import Bits
from sim_npu.kernels.matmul import linear
from sim_npu.ops.define.params import Bool, Choice, Int, param, reserved
from sim_npu.ops.define.poison import taint
from sim_npu.ops.define.protocol import (
    Arrays,
    Case,
    Check,
    Cost,
    Hazard,
    Operator,
    Taint,
    Tolerance,
    Write,
    reserved_rule,
)
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.rows import map_rows, row_taint, written
from sim_npu.ops.define.samples import normal
from sim_npu.ops.define.unmodelled import only
from sim_npu.ops.matmul.linear.signature import is_nz, output_shape, signature, sizes_of
from sim_npu.reference import matmul as oracle
from sim_npu.tensor import DType, Format, TensorDesc, nz_shape, to_nz

__all__ = ["Linear"]

_MAX_SAMPLE_VALUES = 1 << 28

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
@dataclass(frozen=True, kw_only=True)
class Linear(Operator):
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

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "plain": {"has_bias": False},
        "bias": {},
        "einsum": {"has_bias": False, "transpose_b": False, "matmul_type": "ein_sum"},
    }
    checks: ClassVar[tuple[Check, ...]] = (SHARED_EINSUM_WEIGHT, UNPADDED_WEIGHT)

    @property
    def per_head(self) -> bool:
        return self.matmul_type == MatmulType.EIN_SUM

    def creation_rules(self) -> Iterator[Rule]:
        yield reserved_rule("linear.reserved", self.rsv)
        known, fix = isinstance(self.matmul_type, MatmulType), 'Pass "ein_sum", or leave it out.'
        yield parameter("linear.type", "matmulType 0 or 1", known, f"{self.matmul_type}", fix)
        quantised, accum = self.out_data_type != OutDataType.DT_UNDEFINED, self.en_accum
        if self.per_head:
            options = {"enAccum": accum, "transposeA": self.transpose_a}
            options |= {"hasBias": self.has_bias, "outDataType": quantised}
            got = ", ".join(name for name, is_set in options.items() if is_set)
            text = "an einsum without enAccum, transposeA, hasBias or outDataType"
            fix = "Turn them off; hasBias is on by default."
            yield parameter("linear.einsum-options", text, not got, got, fix)
            return
        known, got = isinstance(self.out_data_type, OutDataType), f"{self.out_data_type}"
        fix = "Leave it out for floating-point inputs."
        yield parameter("linear.output-type", "outDataType -1, 1 or 27", known, got, fix)
        holds, got = quantised or self.quant_mode == QuantMode.UNDEFINED, f"{self.quant_mode}"
        yield parameter("linear.quant-mode", "quantMode 0 without outDataType", holds, got, fix)
        text, holds = "enAccum or outDataType, not both", not (accum and quantised)
        yield parameter("linear.accum-type", text, holds, "both", "Only floats accumulate.")
        fix = "Pass has_bias=False; it is on by default."
        text, holds = "enAccum or hasBias, not both", not (accum and self.has_bias)
        yield parameter("linear.accum-bias", text, holds, "both", fix)
        holds = not (self.quant_mode == QuantMode.PER_TOKEN and self.has_bias)
        yield parameter("linear.token-bias", "quantMode 2 or hasBias, not both", holds, "both", fix)
        missing = (accum and "enAccum") or (quantised and f"outDataType {self.out_data_type}")
        text = "for floating-point inputs without enAccum"
        yield only("linear.modelled", text, lambda _: missing, Stage.CREATE)

    def signature(self) -> Signature:
        return signature(self)

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        return [TensorDesc(call["x"].dtype, output_shape(self, call))]

    def sanitize(self, call: Call, plan: None) -> Iterator[Hazard]:
        size, weight, label = sizes_of(self, call.descs), call["weight"], call.label("weight")
        if self.per_head and size.matrices < size.batch:
            yield SHARED_EINSUM_WEIGHT.found(call, f"{label}: one matrix for {size.batch} heads")
        needed = replace(weight, shape=_stored_shape(weight)).nbytes
        if (held := call.buffer("weight").nbytes) < needed:
            problem = f"{list(weight.shape)} takes {needed} bytes in tiles, but has {held}"
            yield UNPADDED_WEIGHT.found(call, f"{label}: {problem}")

    def compute(self, call: Call, plan: None, spoiled: Collection[int]) -> Mapping[str, Write]:
        size = sizes_of(self, call.descs)
        weight = call.bits("weight", _stored_shape(call["weight"]))
        bias = call.bits("bias") if self.has_bias else None

        def kernel(rows: Bits) -> tuple[Bits]:
            return (linear(rows, weight, bias, columns=size.n, transposed=self.transpose_b),)

        # The kernel has the rows first. Matrices that share a weight are just more rows.
        x = call.array("x").swapaxes(-1, -2) if self.transpose_a else call.array("x")
        x = x if self.per_head else x.reshape(size.matrices, -1, size.k).swapaxes(0, 1)
        (y,) = map_rows(kernel, [x], fewest=8)
        y = y if self.per_head else np.ascontiguousarray(y.swapaxes(0, 1))
        return {"output": written(y.reshape(call["output"].shape), self._taint(call))}

    def _taint(self, call: Call) -> Taint | None:
        """A row of the output is poisoned by its row of x, its weight matrix and its bias."""
        size = sizes_of(self, call.descs)
        grid = (size.m, size.batch) if self.per_head else (size.batch, size.m)
        each = (size.matrices,) if self.per_head else (size.matrices, 1)
        if not self.transpose_a:
            return row_taint(call, grid, x=grid, weight=each, bias=each)
        found = row_taint(call, grid, weight=each, bias=each)
        if elements := taint(call, "x", rows=call["x"].numel):
            rows = elements.rows.reshape(size.batch, size.k, size.m).any(axis=1).ravel()
            return found.join(rows) if found else Taint(rows, elements.origin)
        return found

    def cost(self, call: Call, plan: None) -> Cost:
        size = sizes_of(self, call.descs)
        return Cost(2 * size.batch * size.m * size.k * size.n, super().cost(call, plan).bytes)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `m`, `k`, `n`, `batch` (0 for no such axis) and `nz` (k and n in 16s)."""
        sizes.setdefault("batch", 3 if self.per_head else 0)
        return self._sample(rng, dtype, **sizes)

    def _sample(
        self,
        rng: np.random.Generator,
        dtype: np.dtype,
        *,
        batch: int,
        m: int = 5,
        k: int = 48,
        n: int = 32,
        nz: bool = False,
    ) -> Arrays:
        values = max(batch, 1) * max(m * k, k * n, m * n)
        if min(m, k, n) < 1 or batch < self.per_head or values > _MAX_SAMPLE_VALUES:
            raise ValueError(
                f"Sizes must be positive, with at most {_MAX_SAMPLE_VALUES} values in a tensor, "
                f"got batch {batch}, m {m}, k {k} and n {n}."
            )
        if nz and (k % 16 or n % 16):
            raise ValueError(f"With nz, k and n must be multiples of 16, got {k} and {n}.")
        lead = (batch,) if batch else ()
        x = (m, batch, k) if self.per_head else lead + ((k, m) if self.transpose_a else (m, k))
        weight = normal(rng, lead + ((n, k) if self.transpose_b else (k, n)), dtype, k**-0.5)
        inputs = {"x": normal(rng, x, dtype), "weight": to_nz(weight) if nz else weight}
        return inputs | ({"bias": normal(rng, (*lead, n), dtype)} if self.has_bias else {})

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        transposes = {"transpose_a": self.transpose_a, "transpose_b": self.transpose_b}
        x, weight, bias = inputs["x"], inputs["weight"], inputs.get("bias")
        return [oracle.linear(x, weight, bias, **transposes, per_head=self.per_head)]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        dtype, k = descs["x"].dtype, sizes_of(self, descs).k
        bits = {DType.FLOAT16: 8, DType.BF16: 7, DType.FLOAT: 11 - (k >= 16384)}[dtype]
        return Tolerance(math.ldexp(1, (k >= 2048) - bits))

    def case_tolerance(self, case: Case, inputs: Arrays, output: str) -> Tolerance:
        return self.tolerance(case.descs, output)._replace(nonfinite_as_zero=True)

    def case_descs(self, case: Case) -> Mapping[str, TensorDesc]:
        return {
            slot: replace(desc, format=Format.ND)
            for slot, desc in case.declared.items()
            if case.kind(slot) == "customize"
            and (slot == "x" or (slot == "weight" and not is_nz(desc)))
        }

    def case_stored(self, case: Case, slot: str, values: np.ndarray) -> np.ndarray:
        return to_nz(values) if is_nz(case.descs[slot]) and values.ndim < 4 else values


def _stored_shape(weight: TensorDesc) -> tuple[int, ...]:
    unpadded = is_nz(weight) and weight.rank < 4
    return nz_shape(weight.shape, weight.dtype) if unpadded else weight.shape
