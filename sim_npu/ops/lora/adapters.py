"""What vLLM-Ascend's LoRA kernels share: how rows choose adapters, and what goes unchecked.

The kernels take bare addresses. So their wrappers refuse little, and the rest are findings.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import ClassVar

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Signature, Sizes
from sim_npu.gate.axes import pattern
from sim_npu.kernels import Bits
from sim_npu.ops.define import Arrays, Declared, Require, T, Tensors
from sim_npu.ops.define.poison import POISONED_INDEX, check_indices, joined, more, taint
from sim_npu.ops.define.protocol import Cost, Taint
from sim_npu.ops.define.rows import map_rows
from sim_npu.ops.define.slots import Choice
from sim_npu.ops.define.values import OUT_OF_RANGE
from sim_npu.ops.matmul import card
from sim_npu.ops.matmul.products import matrices
from sim_npu.tensor.buffer import Data

WEIGHT_SHAPE = Check(
    "lora.weight-shape",
    "error",
    "The adapters' matrices have another shape than the rows and the result call for.",
    "The kernel never looks at that shape. Stack one [out, in] matrix for each adapter.",
)
UNALIGNED = Check(
    "lora.alignment",
    "error",
    "The width that is shrunk, or the slice that is expanded into, is no multiple of 16.",
    "The kernel moves 16 values at a time. Pad the layer.",
)
BAD_RUNS = Check(
    "lora.runs",
    "error",
    "Runs of rows lack an index or a count, have a negative count, or reach past the result.",
    "Give each run one index and one count of rows, and give y as many rows as x.",
)
WEIGHT_RANK = Require("weight-rank", "weight.rank in (3, 4)", "Stack the adapters' matrices.")


def stack(rows: str, columns: str, dtype: Choice | tuple[Choice, ...]) -> T:
    """The adapters' matrices, of which the device checks only the rank."""
    axes = f"adapters {rows} {columns} | adapters 1 {rows} {columns}"
    return T(axes, dtype, fill=f"{columns}**-0.5", dtype_rule=None, shape_rule=None)


class Adapters(Declared):
    """Multiplies each row of `x` by its adapter's matrix, and changes that row of `y` in place."""

    by_runs: ClassVar[bool] = False
    """Whether an index serves a run of `seqLen` consecutive rows, and not one row."""
    wide: ClassVar[str]
    """The axis of a matrix that is not the rank."""

    prefix = "lora"

    @property
    def checks(self) -> tuple[Check, ...]:  # type: ignore[override]
        return WEIGHT_SHAPE, UNALIGNED, POISONED_INDEX, OUT_OF_RANGE, *[BAD_RUNS] * self.by_runs

    @property
    def y_rows(self) -> str:
        """The first axis of `y`. Where rows come in runs, nothing compares it with that of `x`."""
        return "y_rows" if self.by_runs else "rows"

    @property
    def choices(self) -> Tensors:
        """The inputs that give rows their adapters."""
        if self.by_runs:
            runs = T("runs", "int64", optional=True, dtype_rule=None, shape_rule=None)
            return {"indices": runs, "seqLen": runs}
        fix = "Give each row an index, which is -1 for no adapter."
        return {"indices": T("rows", "int64", dtype_rule=None, shape_rule="indices", fix=fix)}

    @property
    def outputs(self) -> Tensors:
        return {"yOut": T(self.inputs["y"].axes, in_place="y")}

    def signature(self) -> Signature:
        return dataclasses.replace(super().signature(), checked=False)

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        wanted, got = pattern(self.inputs["weight"].axes), call["weight"].shape
        if not wanted.bind(got, dict(plan)):
            problem = f"expected {wanted.spell(plan)}, got {list(got)}"
            yield WEIGHT_SHAPE.found(call, f"{call.label('weight')}: {problem}")
        if plan[self.wide] % 16:
            problem = f"expected {self.wide} to be a multiple of 16, got {plan[self.wide]}"
            yield UNALIGNED.found(call, f"{call.label('weight')}: {problem}")
        indices, label = _listed(call, "indices"), call.label("indices")
        if self.by_runs:
            yield from _check_runs(call)
        used = self._counts(call) > 0
        yield from check_indices(call, "indices", used)
        if (stray := np.flatnonzero(used & (indices >= got[0]))).size:
            problem = f"position {stray[0]} is {indices[stray[0]]}, but the last adapter is"
            problem += f" {got[0] - 1}{more(stray.size, 'position')}"
            yield OUT_OF_RANGE.found(call, f"{label}: {problem}")

    def _counts(self, call: Call) -> np.ndarray:
        """How many rows each index serves."""
        return np.diff(_edges(call)) if self.by_runs else np.ones(call.dim("x", 0), int)

    def adapted(self, call: Call) -> tuple[np.ndarray, np.ndarray]:
        """The rows that have an adapter, sorted by it, and the adapter of each."""
        indices = _listed(call, "indices").repeat(self._counts(call))
        rows = np.argsort(indices, kind="stable")[np.count_nonzero(indices < 0) :]
        return rows, indices[rows]

    def chosen(self, inputs: Arrays) -> tuple[np.ndarray, np.ndarray | None]:
        """The indices and any counts, for the reference."""
        none = np.zeros(0, np.int64)
        return inputs.get("indices", none), inputs.get("seqLen", none if self.by_runs else None)

    def cost(self, call: Call, plan: Sizes) -> Cost:
        """As if every row had an adapter, and no two the same while there are others."""
        adapters = call.dim("weight", 0)
        idle = call["weight"].nbytes // adapters * max(adapters - plan["rows"], 0)
        total = super().cost(call, plan)
        return Cost(total.flops, total.bytes - idle - self.untouched(call))

    def untouched(self, call: Call) -> int:
        """How many bytes of `y` are not read, plus how many are not written."""
        raise NotImplementedError

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """Some rows have no adapter, but the first has."""
        size.y_rows, size.runs = size.rows, min(size.rows, 2 * size.adapters)
        arrays = dict(super().draw(rng, dtype, size))
        arrays["indices"] = rng.integers(-1, size.adapters, arrays["indices"].shape)
        arrays["indices"][0] = size.adapters - 1
        if self.by_runs:
            shares = np.full(size.runs, 1 / size.runs)
            arrays["seqLen"] = 1 + rng.multinomial(size.rows - size.runs, shares)
        return arrays


def _listed(call: Call, slot: str) -> np.ndarray:
    """There may be no runs, and an empty tensor has no buffer."""
    return call.array(slot).ravel() if slot in call else np.zeros(0, np.int64)


def _edges(call: Call) -> np.ndarray:
    """The row at which each run starts, and that at which the last stops.

    Runs end with the rows of `x`. A replayed graph relies on that, since its lists keep the
    length that they had in the capture, and so end in entries of earlier steps.
    """
    rows = call.dim("x", 0)
    return np.append(0, _listed(call, "seqLen").clip(0, rows).cumsum().clip(max=rows))


def _check_runs(call: Call) -> Iterator[Hazard]:
    indices, counts = _listed(call, "indices"), _listed(call, "seqLen")
    if len(indices) != len(counts):
        problem = f"expected one for each of {len(counts)} counts, got {len(indices)}"
        yield BAD_RUNS.found(call, f"{call.label('indices')}: {problem}")
    edges = _edges(call)
    reached = edges[:-1] < call.dim("x", 0)
    yield from check_indices(call, "seqLen", reached)
    if (negative := np.flatnonzero(reached & (counts < 0))).size:
        problem = f"position {negative[0]} is {counts[negative[0]]}"
        yield BAD_RUNS.found(call, f"{call.label('seqLen')}: {problem}")
    needed = edges[1:].max(where=(indices >= 0) & (np.diff(edges) > 0), initial=0)
    if needed > call.dim("y", 0):
        problem = f"expected at least {needed} rows, got {call.dim('y', 0)}"
        yield BAD_RUNS.found(call, f"{call.label('y')}: {problem}")


def by_adapter(
    call: Call,
    adapters: np.ndarray,
    kernel: Callable[..., Sequence[Bits]],
    dtype: np.dtype,
    rows: Sequence[Data],
    *shared: float,
) -> Data:
    """`kernel(*rows, matrix, *shared)` for each run of equal `adapters`, with its own matrix."""
    shape = call["weight"].shape
    matrix = matrices(call, "weight", shape[0], *shape[-2:])
    if not isinstance(rows[0], np.ndarray):
        result = shape[-2], dtype
        return card.by_owner(kernel, rows, adapters, lambda at: (matrix(at), *shared), *result)
    chosen, starts = np.unique(adapters, return_index=True)
    parts = zip(chosen.tolist(), *(np.split(each, starts[1:]) for each in rows), strict=True)
    products = (map_rows(kernel, own, card.sliced(matrix(at)), *shared) for at, *own in parts)
    return np.concatenate([y for (y,) in products])


def product_taint(call: Call, rows: np.ndarray, adapters: np.ndarray) -> Taint | None:
    """Which of these rows are uninitialised in `x`, or have a matrix that is."""
    return joined(picked(taint(call, "x"), rows), picked(taint(call, "weight"), adapters))


def picked(poison: Taint | None, at: np.ndarray) -> Taint | None:
    return Taint(poison.rows[at], poison.origin) if poison and poison.rows[at].any() else None
