"""Adding up each token's rows from its experts."""

from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.kernels import moe as kernels
from sim_npu.ops.define import FLOATS, Declared, Require, T, Tensors, TorchCall, Work, register
from sim_npu.ops.define.indexing import take
from sim_npu.ops.define.params import Int, param
from sim_npu.ops.define.poison import POISONED_INDEX, check_indices, more, taint, uninitialised
from sim_npu.ops.define.protocol import Arrays, Taint, Writes
from sim_npu.ops.define.rows import map_rows, written
from sim_npu.ops.define.values import OUT_OF_RANGE, Shapes, Within
from sim_npu.reference import moe as reference
from sim_npu.tensor.buffer import Data

UNWRITTEN_ROW = Check(
    "moe.unwritten-row",
    "warning",
    "A token adds, with a weight other than 0, a row that no expert wrote.",
    "Give a weight of 0 to each choice that routing dropped.",
)


class _Combining(Declared):
    """The first input holds the rows, and the second says which each term reads."""

    work = Work(vector="2 * tokens * choices * width")

    def _terms(self, call: Call) -> tuple[np.ndarray, Data]:
        """`[tokens, choices]` each: the row that a term reads, or -1 for none, and its weight."""
        raise NotImplementedError

    def _weights(self, call: Call, slot: str) -> Data:
        count = call[list(self.inputs)[1]].numel
        return call.data(slot) if slot in call else np.ones((count, 1), np.float32)

    def _poison(self, call: Call, at: np.ndarray) -> Taint | None:
        slot = next(iter(self.inputs))
        found = taint(call, slot, rows=call[slot].numel // call.dim(slot, -1))
        return found and Taint((found.rows[at] & (at >= 0)).any(axis=1), found.origin)

    def _check_rows(self, call: Call) -> Iterator[Hazard]:
        at, weights = self._terms(call)
        counts = np.asarray((weights != 0) & (weights == weights))  # Padding has NaN for weights.
        found = self._poison(call, np.where(counts, at, -1))
        if found and (tokens := np.flatnonzero(found.rows)).size:
            problem = f"token {tokens[0]} adds {uninitialised(found.origin)}"
            yield UNWRITTEN_ROW.found(call, f"{problem}{more(tokens.size, 'token')}")

    def _combine(self, call: Call, biases: Data | None = None, *skips: Data) -> Writes:
        (at, weights), rows = self._terms(call), call.data(next(iter(self.inputs)))
        if isinstance(rows := rows.reshape(-1, rows.shape[-1]), np.ndarray):
            terms = rows[at]
            terms[at < 0] = 0
        else:
            terms = take(rows, np.where(at < 0, len(rows), at))
        (out,) = map_rows(kernels.combine, [terms, weights, biases, *skips], fewest=1)
        return {"out": written(out, self._poison(call, at))}


@register
class MoeTokenUnpermute(_Combining):
    """Gives each token the sum of its rows, weighted by `probs`.

    A term whose weight is 0, or whose index is past the last row, is skipped and not read.
    """

    prefix, oracle = "moe-unpermute", reference.unpermute
    checks = (POISONED_INDEX, OUT_OF_RANGE, UNWRITTEN_ROW)
    inputs = {
        "permutedTokens": T("rows width", FLOATS),
        "sortedIndices": T(
            "tokens*choices",
            "int32",
            fill=(0, 13),
            fix="Flatten the indices, and give probs only the weights of the chosen experts.",
        ),
        "probs": T("tokens choices", FLOATS, optional=True),
    }
    outputs = {"out": T("tokens width")}
    sizes = {"rows": 12, "tokens": 6, "choices": 2, "width": 64}
    torch = TorchCall(
        "npu::npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, "
        "Tensor? probs=None, bool padded_mode=False, SymInt[]? restore_shape=None) -> Tensor",
        adapt=lambda *_: {"restore_shape": None},  # The device ignores it.
        gradient=("permuted_tokens", "probs"),
    )

    def known_axes(self, shapes: Shapes) -> Sizes:
        return _choices(shapes.get("probs"))

    def _terms(self, call: Call) -> tuple[np.ndarray, Data]:
        weights = self._weights(call, "probs")
        at = call.array("sortedIndices").reshape(weights.shape)
        used = np.asarray(weights != 0) & (at >= 0) & (at < call.dim("permutedTokens", 0))
        kept = weights.__array_namespace__().where(used, weights, weights.dtype.type(0))
        return np.where(used, at, -1), kept

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        at, weights = call.array("sortedIndices"), self._weights(call, "probs")
        used = np.asarray(weights != 0).ravel()
        yield from check_indices(call, "sortedIndices", used)
        if (negative := np.flatnonzero(used & (at < 0))).size:
            problem = f"position {negative[0]} is {at[negative[0]]}, and its weight is not 0"
            problem += more(negative.size, "position")
            yield OUT_OF_RANGE.found(call, f"{call.label('sortedIndices')}: {problem}")
        yield from self._check_rows(call)

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        return self._combine(call)

    def gradients(self, call: Call, arrays: Arrays, grads: Sequence[np.ndarray]) -> Arrays:
        """A weight of 0 has a gradient too, for which its row is read after all."""
        rows, (grad,) = arrays["permutedTokens"], grads
        weights = arrays.get("probs", np.ones((len(grad), 1), np.float32))
        total, dots = np.zeros(rows.shape, np.float32), np.zeros_like(weights)
        for choice, at in enumerate(arrays["sortedIndices"].reshape(weights.shape).T):
            held = (at >= 0) & (at < len(rows))
            dots[held, choice] = (grad[held] * rows[at[held]]).sum(axis=1)
            used = held & (weights[:, choice] != 0)
            parts = grad[used] * weights[used, choice, None]
            if np.bincount(at[used]).max(initial=0) > 1:
                np.add.at(total, at[used], parts)
            else:  # Many times as fast.
                total[at[used]] += parts
        return {"permutedTokens": total, "probs": dots}


@register
class MoeFinalizeRouting(_Combining):
    """Gives each token `skip1 + skip2` and the sum of its rows and their biases, by `scales`.

    In modes 0 and 1 the index lists every token's first choice, and then the second; in modes 2
    and 3 it goes token by token. In modes 1 and 3 an index of -1 reads zeros.
    """

    drop_pad_mode: int = param(0, Int(), "0 to 3.")

    prefix, oracle = "moe-finalize", reference.finalize
    modes = {"by-choice": {}, "by-token-padded": {"drop_pad_mode": 3}}
    outputs = {"out": T("tokens width")}
    rules = [
        Require("mode", "0 <= drop_pad_mode <= 3", "Pass 2 for the index of MoeInitRouting."),
        Require("skips", "skip1 or not skip2", "Pass a single one as skip1."),
        Require("bias", "expertIdx or not bias", "Pass each choice's expert too."),
        Require("rows", "drop_pad_mode % 2 or held == (tokens * choices,)", "Pass every row."),
    ]
    sizes = {"tokens": 6, "choices": 2, "width": 64, "experts": 4}
    torch = TorchCall(
        "npu::npu_moe_finalize_routing(Tensor expanded_permuted_rows, Tensor? skip1, "
        "Tensor? skip2, Tensor? bias, Tensor? scales, Tensor expanded_src_to_dst_row, "
        "Tensor? export_for_source_row, int? drop_pad_mode=0, int? k=1) -> Tensor",
        names={
            "expanded_permuted_rows": "expandedX",
            "expanded_src_to_dst_row": "expandedRowIdx",
            "export_for_source_row": "expertIdx",
        },
        adapt=lambda *_: {"k": None},  # The device ignores it.
    )

    @property
    def inputs(self) -> Tensors:
        rows = Within(-(self.drop_pad_mode % 2), "prod(held) - 1")
        skip = T("tokens width", optional=True)
        return {
            "expandedX": T("*held width", FLOATS),
            "expandedRowIdx": T("tokens*choices", "int32", values=rows),
            "scales": T("tokens choices", optional=True),
            "skip1": skip,
            "skip2": skip,
            "bias": T("experts width", optional=True),
            "expertIdx": T("tokens choices", "int32", optional=True),
        }

    @property
    def checks(self) -> tuple[Check, ...]:  # type: ignore[override]
        return *super().checks, UNWRITTEN_ROW

    def known_axes(self, shapes: Shapes) -> Sizes:
        return _choices(shapes.get("scales"))

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        size.held = size.tokens * size.choices
        experts = rng.integers(size.experts, size=(size.tokens, size.choices), dtype=np.int32)
        return {**super().draw(rng, dtype, size), "expertIdx": experts}

    def _terms(self, call: Call) -> tuple[np.ndarray, Data]:
        weights, at = self._weights(call, "scales"), call.array("expandedRowIdx")
        return at.reshape(weights.shape, order="F" if self.drop_pad_mode < 2 else "C"), weights

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        yield from super().sanitize(call, plan)
        if "bias" in call:
            yield from Within(0, "experts - 1").sanitize(call, "expertIdx", plan)
        yield from self._check_rows(call)

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        biases = call.data("bias")[call.array("expertIdx")] if "bias" in call else None
        skips = (call.data(slot) for slot in ("skip1", "skip2") if slot in call)
        return self._combine(call, biases, *skips)


def _choices(weights: tuple[int, ...] | None) -> Sizes:
    if weights is None or len(weights) != 2:
        return {"choices": 1}
    return {"tokens": weights[0], "choices": weights[1]}
