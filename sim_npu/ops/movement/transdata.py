"""Transdata: matrices from the ND layout to FRACTAL_NZ, and back."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from sim_npu.gate import HALF, Call, Rule, Signature, Slot, Stage, ranks, require
from sim_npu.gate.rules import DIM
from sim_npu.ops.define.params import Choice, Int, Ints, param, reserved
from sim_npu.ops.define.poison import taint
from sim_npu.ops.define.protocol import (
    Arrays,
    Check,
    Hazard,
    Operator,
    Rows,
    Taint,
    Write,
    reserved_rule,
)
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.samples import normal
from sim_npu.reference import movement as oracle
from sim_npu.tensor import DType, Format, TensorDesc, align_up, from_nz, nz_shape, to_nz

__all__ = ["Transdata"]

_TILE = 16
_MAX_SAMPLE_VALUES = 1 << 28

PARTIAL_TILES = Check(
    "transdata.partial-tiles",
    "error",
    "An NZ input is not made of whole 16 x 16 tiles.",
    "Describe it as [batch, strips, rows rounded up to 16, 16].",
)
OUTPUT_EXTENTS = Check(
    "transdata.output-extents",
    "warning",
    "The output has the right size but other extents, so its elements are not where they seem.",
    "Allocate it from the descriptor that infer_shape returns.",
)


class TransdataType(Choice):
    UNDEFINED = 0
    FRACTAL_NZ_TO_ND = 1
    ND_TO_FRACTAL_NZ = 2


@register
@dataclass(frozen=True, kw_only=True)
class Transdata(Operator):
    """Converts a batch of matrices between the ND and FRACTAL_NZ layouts, bit for bit.

    Going to NZ pads the rows to a multiple of 16 and the columns to whole strips, with zeros.
    Coming back keeps the top-left `outCrops` corner, always gives rank 3, and refuses int8.
    """

    transdata_type: int | str = param(
        TransdataType.UNDEFINED,
        Int(choices=TransdataType),
        "The direction. The default is always refused.",
    )
    out_crops: Sequence[int] = param(
        (0, 0), Ints(Int(64)), "The ND result's rows and columns; ignored on the way to NZ."
    )
    rsv: tuple[int, ...] = reserved()

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "to-nz": {"transdata_type": "nd_to_fractal_nz"},
        "to-nd": {"transdata_type": "fractal_nz_to_nd", "out_crops": (19, 45)},
    }
    checks: ClassVar[tuple[Check, ...]] = (PARTIAL_TILES, OUTPUT_EXTENTS)

    @property
    def _to_nz(self) -> bool:
        return self.transdata_type == TransdataType.ND_TO_FRACTAL_NZ

    def creation_rules(self) -> Iterator[Rule]:
        yield reserved_rule("transdata.reserved", self.rsv)

    def signature(self) -> Signature:
        rules = tuple(self._rules())
        if self._to_nz:
            x = Slot("x", "[batch, rows, columns] or [rows, columns]")
            y = Slot("y", "[batch, strips, padded rows, 16; int8: 32]", format=Format.FRACTAL_NZ)
            return Signature(self.name, (x,), (y,), rules, (*HALF, {"half": DType.INT8}))
        x = Slot("x", "[batch, strips, padded rows, 16]", format=Format.FRACTAL_NZ)
        return Signature(self.name, (x,), (Slot("y", "[batch, *outCrops]"),), rules)

    def _rules(self) -> Iterator[Rule]:
        known = self.transdata_type in (
            TransdataType.FRACTAL_NZ_TO_ND,
            TransdataType.ND_TO_FRACTAL_NZ,
        )
        direction = require(
            "transdata.type",
            "transdataType 1 or 2",
            lambda _: not known and f"{self.transdata_type}",
            'Pass "fractal_nz_to_nd" or "nd_to_fractal_nz".',
            stage=Stage.INFER,
        )
        yield direction
        fix = "Merge the leading axes into one batch axis."
        yield ranks("transdata.input-rank", fix, status=DIM, x=(2, 3) if self._to_nz else 4)
        fix, rank = "Allocate it from the descriptor that infer_shape returns.", 3 + self._to_nz
        yield ranks("transdata.output-rank", fix, status=DIM, stage=Stage.SETUP, y=rank)
        if not self._to_nz:
            yield from self._crop_rules()
        if not known:  # Setup notices only after everything else.
            yield replace(direction, stage=Stage.SETUP)

    def _crop_rules(self) -> Iterator[Rule]:
        crops, fix = list(self.out_crops), "Pass the rows and columns of the ND matrix."
        text = "two outCrops"
        yield require("transdata.crop-count", text, lambda _: len(crops) != 2 and f"{crops}", fix)

        def misfit(call: Call) -> str | None:
            _, strips, rows, strip = call["x"].shape
            held = [rows, strips * strip]
            same = [-(-n // _TILE) for n in crops] == [-(-n // _TILE) for n in held]
            return None if same else f"{crops} for a matrix of {held}"

        text = "outCrops that round up to the same multiples of 16 as the input's rows and columns"
        yield require("transdata.crops", text, misfit, fix)

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        x = call["x"]
        if self._to_nz:
            return [TensorDesc(x.dtype, nz_shape(x.shape, x.dtype), Format.FRACTAL_NZ)]
        return [TensorDesc(x.dtype, (x.shape[0], *self.out_crops))]

    def sanitize(self, call: Call, plan: None) -> Iterator[Hazard]:
        x, y, (inferred,) = call["x"], call["y"], self.infer(call)
        if not self._to_nz and x.shape[2:] != (align_up(x.shape[2], _TILE), _TILE):
            problem = f"{list(x.shape)} has strips of {x.shape[2]} x {x.shape[3]}"
            yield PARTIAL_TILES.found(call, f"{call.label('x')}: {problem}")
        if y.shape != inferred.shape and y.numel == inferred.numel:
            problem = f"the kernel writes {list(inferred.shape)} into {list(y.shape)}"
            yield OUTPUT_EXTENTS.found(call, f"{call.label('y')}: {problem}")

    def compute(self, call: Call, plan: None, spoiled: Collection[int]) -> Mapping[str, Write]:
        x = call.array("x")
        y = self._move(x)
        if (found := taint(call, "x", rows=x.size)) is None:
            return {"y": y}
        poisoned = self._move(found.rows.reshape(x.shape).astype(x.dtype)).ravel() != 0
        return {"y": Rows(np.arange(y.size), y.reshape(-1, 1), Taint(poisoned, found.origin))}

    def _move(self, x: np.ndarray) -> np.ndarray:
        return to_nz(x) if self._to_nz else from_nz(x, *self.out_crops)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `batch` and, on the way to NZ, `rows` and `columns`."""
        if self._to_nz:
            return {"x": _matrices(rng, dtype, **sizes)}
        if len(self.out_crops) != 2:
            raise ValueError(f"out_crops must be rows and columns, got {list(self.out_crops)}.")
        rows, columns = (align_up(max(n, 0), _TILE) for n in self.out_crops)
        if extra := sizes.keys() & {"rows", "columns"}:
            raise ValueError(
                f"On the way to ND, out_crops gives the {' and '.join(sorted(extra))}."
            )
        return {"x": to_nz(_matrices(rng, dtype, rows=rows, columns=columns, **sizes))}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return [oracle.transdata(inputs["x"], out_crops=None if self._to_nz else self.out_crops)]


def _matrices(
    rng: np.random.Generator, dtype: np.dtype, *, batch: int = 2, rows: int = 19, columns: int = 45
) -> np.ndarray:
    shape = (batch, rows, columns)
    if min(shape) < 1 or math.prod(shape) > _MAX_SAMPLE_VALUES:
        raise ValueError(
            f"batch, rows and columns must be positive, with at most {_MAX_SAMPLE_VALUES} values, "
            f"got {list(shape)}."
        )
    return normal(rng, shape, dtype)
