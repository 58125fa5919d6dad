"""Transdata: matrices from the ND layout to FRACTAL_NZ, and back."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import ATB, Call, Sizes, Stage
from sim_npu.gate.rules import INFERRED, PARAM
from sim_npu.ops.define import Choice, Int, Ints, Require, Rules, param, register, reserved
from sim_npu.ops.define.protocol import EXACT, Arrays
from sim_npu.ops.define.samples import draw
from sim_npu.ops.define.slots import HALVES, T, Tensors
from sim_npu.ops.movement.moves import Move
from sim_npu.reference import movement as oracle
from sim_npu.tensor import Format, TensorDesc, align_up, nz_shape, to_nz
from sim_npu.tensor.buffer import Data
from sim_npu.tensor.nz import into_strips, out_of_strips

_TILE = 16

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
    INFERRED,
)


class TransdataType(Choice):
    UNDEFINED = 0
    FRACTAL_NZ_TO_ND = 1
    ND_TO_FRACTAL_NZ = 2


@register
class Transdata(Move):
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

    modes = {
        "to-nz": {"transdata_type": "nd_to_fractal_nz"},
        "to-nd": {"transdata_type": "fractal_nz_to_nd", "out_crops": (19, 45)},
    }
    checks = (PARTIAL_TILES, OUTPUT_EXTENTS)
    dialect = ATB

    @property
    def _to_nz(self) -> bool:
        return self.transdata_type == TransdataType.ND_TO_FRACTAL_NZ

    @property
    def sizes(self) -> Mapping[str, int]:  # type: ignore[override]
        return {"batch": 2, "rows": 19, "columns": 45} if self._to_nz else {"batch": 2}

    @property
    def inputs(self) -> Tensors:
        fix = "Merge the leading axes into one batch axis."
        x = functools.partial(T, shape_rule="input-rank", fix=fix)
        if self._to_nz:
            return {"x": x("batch rows columns | rows columns", (*HALVES, "int8"))}
        return {"x": x("batch strips padded_rows strip", format=Format.FRACTAL_NZ)}

    @property
    def outputs(self) -> Tensors:
        if self._to_nz:
            tiles = T("batch strips padded_rows strip", format=Format.FRACTAL_NZ, tolerance=EXACT)
            return {"y": tiles}
        return {"y": T("batch *out_crops", tolerance=EXACT)}

    @property
    def rules(self) -> Rules:
        fix = 'Pass "fractal_nz_to_nd" or "nd_to_fractal_nz".'
        direction = Require("type", "transdata_type in (1, 2)", fix, stage=Stage.INFER)
        rank = Require("output-rank", f"y.rank == {3 + self._to_nz}", INFERRED, stage=Stage.SETUP)
        if self._to_nz:
            return [direction, "input-rank", rank]
        fix = (
            "Pass the ND matrix's rows and columns, which round up to the input's multiples of 16."
        )
        crop = functools.partial(Require, fix=fix, status=PARAM, stage=Stage.DESCRIPTORS)
        tiles = "[(out_crops[0]+15)/16, (out_crops[1]+15)/16]"
        tiles += " == [(padded_rows+15)/16, (strips*strip+15)/16]"
        # Setup notices a wrong type only after everything else.
        late = [] if self.transdata_type == 1 else [replace(direction, stage=Stage.SETUP)]
        crops = crop("crop-count", "len(out_crops) == 2"), crop("crops", tiles)
        return [direction, "input-rank", rank, *crops, *late]

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        x = call["x"]
        if self._to_nz:
            return [TensorDesc(x.dtype, nz_shape(x.shape, x.dtype), Format.FRACTAL_NZ)]
        return [TensorDesc(x.dtype, (x.shape[0], *self.out_crops))]

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        x, y, (inferred,) = call["x"], call["y"], self.infer(call)
        if not self._to_nz and x.shape[2:] != (align_up(x.shape[2], _TILE), _TILE):
            problem = f"{list(x.shape)} has strips of {x.shape[2]} x {x.shape[3]}"
            yield PARTIAL_TILES.found(call, f"{call.label('x')}: {problem}")
        if y.shape != inferred.shape and y.numel == inferred.numel:
            problem = f"the kernel writes {list(inferred.shape)} into {list(y.shape)}"
            yield OUTPUT_EXTENTS.found(call, f"{call.label('y')}: {problem}")

    def move(self, *inputs: Data) -> Sequence[Data]:
        (x,) = inputs
        if not self._to_nz:
            return [out_of_strips(x, *self.out_crops)]
        as_wide = "int8" if x.dtype.itemsize == 1 else "float16"
        return [into_strips(x, nz_shape(x.shape, as_wide))]

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        if self._to_nz:
            return super().draw(rng, dtype, size)
        if len(self.out_crops) != 2:
            raise ValueError(f"out_crops must be rows and columns, got {list(self.out_crops)}.")
        padded = (align_up(max(n, 0), _TILE) for n in self.out_crops)
        return {"x": to_nz(draw(rng, (size.batch, *padded), dtype))}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return [oracle.transdata(inputs["x"], out_crops=None if self._to_nz else self.out_crops)]
