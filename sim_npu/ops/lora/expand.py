"""An adapter's second product, from the adapter's rank up into a slice of a layer's output."""

import math
from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.kernels import lora as kernels
from sim_npu.ops.define import (
    HALVES,
    Arrays,
    Require,
    T,
    Tensors,
    TorchCall,
    Work,
    Writes,
    register,
)
from sim_npu.ops.define.params import Int, param
from sim_npu.ops.define.poison import joined, taint
from sim_npu.ops.define.protocol import Rows
from sim_npu.ops.lora.adapters import (
    WEIGHT_RANK,
    Adapters,
    by_adapter,
    picked,
    product_taint,
    stack,
)
from sim_npu.reference import lora as reference

RANKS = (8, 16, 32, 64)
ODD_RANK = Check(
    "lora.rank",
    "error",
    "An adapter is expanded from a rank other than 8, 16, 32 or 64, which gives garbage.",
    "Pad the adapters with zeros to one of those ranks, as vLLM does to max_lora_rank.",
)


@register
class BgmvExpand(Adapters):
    """LoRA's second product: adds its adapter's matrix times x to a slice of each row of `y`.

    Row t uses adapter `indices[t]`, and is left as it is if that is negative. Sums are float32,
    and are rounded once.
    """

    slice_offset: int = param(0, Int(), "The first column of y that is added to.")
    slice_size: int = param(64, Int(), "How many columns are added to.")

    wide, modes = "slice_size", {"whole": {}, "slice": {"slice_offset": 48}}
    rules = [
        Require("offset", "slice_offset >= 0", "Count from the first column."),
        Require("dtype", "y.dtype in (FLOAT16, BF16)", "Expand into zeros, and add those."),
        WEIGHT_RANK,
        Require("widening", "rank <= slice_size", "Use torch.bmm for a narrower result."),
        Require("slice", "slice_offset + slice_size <= width", "Pass the whole of y."),
    ]
    sizes = {"rows": 9, "rank": 16, "adapters": 3}
    work = Work(kind="grouped_matmul", cube="2 * rows * rank * slice_size")
    torch = TorchCall(
        "_C_ascend::bgmv_expand(Tensor x, Tensor weight, Tensor indices, Tensor(a!) y, "
        "int slice_offset, int slice_size) -> ()"
    )

    @property
    def inputs(self) -> Tensors:
        fix = "View x and y as one row for each token."
        return {
            "x": T("rows rank", "float32", dtype_rule=None, fix=fix),
            "weight": stack("slice_size", "rank", HALVES),
            **self.choices,
            "y": T(f"{self.y_rows} width", "weight", dtype_rule=None),
        }

    @property
    def checks(self) -> tuple[Check, ...]:  # type: ignore[override]
        return ODD_RANK, *super().checks

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        if plan["rank"] not in RANKS:
            problem = f"expected a rank of 8, 16, 32 or 64, got {plan['rank']}"
            yield ODD_RANK.found(call, f"{call.label('x')}: {problem}")
        yield from super().sanitize(call, plan)

    def untouched(self, call: Call) -> int:
        width = call.dim("y", 1)
        return 2 * call["y"].nbytes // width * (width - self.slice_size)

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        rows, adapters = self.adapted(call)
        if not len(rows):
            return {}
        start, size, width = self.slice_offset, self.slice_size, plan["width"]
        operands = [call.data("x")[rows], call.data("y")[rows, start : start + size]]
        y = by_adapter(call, adapters, kernels.expand, operands[1].dtype, operands)
        # Only the slice is written, in the widest pieces that line up with it in every row.
        piece = math.gcd(start, size, width)
        pieces = ((rows[:, None] * width + np.arange(start, start + size, piece)) // piece).ravel()
        poison = joined(
            product_taint(call, rows.repeat(size // piece), adapters.repeat(size // piece)),
            picked(taint(call, "y", rows=call["y"].numel // piece), pieces),
        )
        return {"yOut": Rows(pieces, y.reshape(-1, piece), poison)}

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """As many columns follow the slice as precede it."""
        size.width = 2 * self.slice_offset + self.slice_size
        return super().draw(rng, dtype, size)

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        x, weight, y = (inputs[name] for name in ("x", "weight", "y"))
        return [reference.expand(x, weight, *self.chosen(inputs), y, self.slice_offset)]


@register
class SgmvExpand(BgmvExpand):
    """BgmvExpand for runs of rows: run i has `seqLen[i]` rows, and uses adapter `indices[i]`.

    Rows after the last run are left as they are, and runs after the last row are ignored. The two
    lists may be empty, or left out, for no runs.
    """

    by_runs = True
    torch = TorchCall(
        "_C_ascend::sgmv_expand(Tensor x, Tensor weight, Tensor lora_indices, Tensor seq_len, "
        "Tensor(a!) y, int slice_offset, int slice_size) -> ()",
        names={"lora_indices": "indices"},
    )
