"""A whole layer of experts in one launch, which sends rows to the other ranks and gets them back.

Ranks may have different batches, even in replayed graphs, so what arrives has no shape that a
descriptor could state. The launch therefore does the sending itself, through `swap`.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sim_npu.device.tasks.task import Demand
from sim_npu.errors import Check, Hazard, UnsupportedError
from sim_npu.gate import Call, Sizes
from sim_npu.kernels import experts as kernels
from sim_npu.kernels import moe
from sim_npu.ops.define import Declared, Require, Rules, Shapes, T, Tensors, Work, register
from sim_npu.ops.define.indexing import scattered
from sim_npu.ops.define.params import Bool, Float, Int, param
from sim_npu.ops.define.poison import POISONED_INDEX, check_indices, joined, taint
from sim_npu.ops.define.protocol import EXACT, Arrays, Cost, Rows, Taint, Tolerance, Writes
from sim_npu.ops.define.rows import as_operand, map_rows, written
from sim_npu.ops.define.samples import GAINS
from sim_npu.ops.matmul import card, products
from sim_npu.ops.moe.expert_weights import MAX_EXPERTS
from sim_npu.ops.quant.int4 import ANY_WORD
from sim_npu.ops.quant.packed import UNPACKED, Scales, packed_scale
from sim_npu.reference import fused_experts as reference
from sim_npu.reference.int4 import unpack as unpack_int4
from sim_npu.tensor.buffer import Data

UNKNOWN_EXPERT = Check(
    "dispatch-ffn-combine.unknown-expert",
    "error",
    "A token that is sent has the id of an expert that no rank has.",
    "Keep ids below the number of experts on all ranks. Only quantised weights heed the mask.",
)
UNKNOWN_MEGA_EXPERT = Check(
    "mega-moe.unknown-expert",
    "error",
    "A token that is not masked has the id of an expert that no rank has.",
    "Keep ids below the number of experts on all ranks, or mask the token.",
)
_LAYERS = (1, 2)


class Parcels(NamedTuple):
    """Rows for other ranks, or from them."""

    records: Any
    """In order of rank. Each has a `row`, its `scale`, a local `expert`, and `is_poison`.

    Rows on a card go to no other rank. They stay there, and this is a dict of those columns.
    """
    counts: np.ndarray
    """How many each rank has."""
    origin: str
    """That of the poison, if there is any."""


def _records(rows: Data) -> Any:
    """Those of these rows, with zeros in the other columns."""
    others = [("scale", "f4"), ("expert", "i4"), ("is_poison", "?")]
    if not isinstance(rows, np.ndarray):
        return {"row": rows} | {name: np.zeros(len(rows), dtype) for name, dtype in others}
    fields = [("row", rows.dtype, rows.shape[1:]), *others]
    records = np.zeros(len(rows), np.dtype(fields, align=True))
    records["row"] = rows
    return records


class FusedExperts(Declared):
    """What the operators below share. They differ in their activations and their masks."""

    weight_bits: int = param(16, Int(), "16 for weights like x, 8 for int8, 4 for int4 in int32.")
    weight_count: int = param(0, Int(), "If not 0, each expert's matrices are inputs of their own.")
    max_output_size: int = param(65536, Int(), "The most rows that a rank computes.")
    swiglu_limit: float = param(0.0, Float(), "If positive, it clamps both halves.")
    world_size: int = param(1, Int(), "The size of the group. Only PyTorch's call has other ranks.")

    mask_dtype: ClassVar[str]
    unknown_expert: ClassVar[Check]
    sizes = {"tokens": 7, "choices": 2, "experts": 3, "width": 64, "inner": 32}
    work = Work(cube="6 * tokens * choices * width * inner", kind="grouped_matmul")

    @property
    def _is_quantised(self) -> bool:
        return self.weight_bits != 16

    @property
    def checks(self) -> tuple[Check, ...]:  # type: ignore[override]
        return POISONED_INDEX, self.unknown_expert, UNPACKED

    @property
    def _heeds_mask(self) -> bool:
        return True

    @property
    def _overwrites_ids(self) -> bool:
        return False

    @property
    def _activation(self) -> tuple[bool, tuple[float, ...]]:
        """Whether it is SiTU, and the terms of `kernels.gated`."""
        raise NotImplementedError

    def _weights(self, layer: int) -> list[str]:
        listed = range(min(self.weight_count, MAX_EXPERTS))
        return [f"weight{layer}_{at}" for at in listed] or [f"weight{layer}"]

    def _tables(self, layer: int) -> list[str]:
        kinds = {8: ["scale"], 4: ["scale", "bias"]}.get(self.weight_bits, [])
        return [f"{kind}{layer}" for kind in kinds]

    def _layer(self, layer: int, depth: str, columns: str) -> Tensors:
        axes = "experts " * (not self.weight_count) + f"{depth} {columns}"
        weight = {
            8: T(axes, "int8"),
            4: T(f"{axes}/8", "int32", fill=ANY_WORD, fix="Pack eight columns into each int32."),
        }.get(self.weight_bits, T(axes, fill=f"{depth}**-0.5"))
        table = f"experts {columns} | experts 1 {columns} | experts*{columns}"
        tables = T(table, "int64", values=Scales(), fill=(1, 2)), T(table, "float")
        weights = dict.fromkeys(self._weights(layer), replace(weight, shape_rule="weights"))
        return weights | dict(zip(self._tables(layer), tables, strict=False))

    @property
    def inputs(self) -> Tensors:
        return {
            "x": T("tokens width"),
            "expertIdx": T("tokens choices", "int32"),
            "probs": T("tokens choices", "float", fill=GAINS),
            "activeMask": T("tokens", self.mask_dtype, optional=True),
            **self._layer(1, "width", "2*inner"),
            **self._layer(2, "inner", "width"),
        }

    @property
    def outputs(self) -> Tensors:
        ids = {"expertIdxOut": T("tokens choices", in_place="expertIdx", tolerance=EXACT)}
        return {
            "out": T("tokens width", tolerance=Tolerance(2**-6, "rms")),
            "expertTokenNums": T("experts", "int32"),
            **(ids if self._overwrites_ids else {}),
        }

    @property
    def rules(self) -> Rules:
        words = Require("words", "width % 8 == inner % 4 == 0", "Pad the weights to whole words.")
        return [
            Require("weight-bits", "weight_bits in (4, 8, 16)", "Pass 16 for float weights."),
            Require("weight-count", f"0 <= weight_count <= {MAX_EXPERTS}", "Stack the weights."),
            Require("capacity", "max_output_size > 0", "Pass the most rows that a rank may get."),
            Require("world-size", "world_size > 0", "Pass the size of the group."),
            *([words] if self.weight_bits == 4 else []),
        ]

    def known_axes(self, shapes: Shapes) -> Sizes:
        *stack, inner, _ = (1, 1, 1, *shapes[self._weights(2)[0]])
        return {"experts": self.weight_count or stack[-1], "inner": inner}

    def unread(self, call: Call, plan: Sizes) -> Collection[str]:
        return () if self._heeds_mask else ("activeMask",)

    def _active(self, call: Call) -> np.ndarray:
        if self._heeds_mask and "activeMask" in call:
            return np.asarray(call.data("activeMask") != 0)
        return np.ones(call.dim("x", 0), bool)

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        """An error spoils only its tokens, since the other ranks wait for this one."""
        yield from super().sanitize(call, plan)
        ids, total = call.array("expertIdx"), self.world_size * plan["experts"]
        for hazard in check_indices(call, "activeMask") if self._heeds_mask else ():
            yield hazard._replace(spoils=set(range(len(ids))))
        used = np.broadcast_to(self._active(call)[:, None], ids.shape)
        yield from check_indices(call, "expertIdx", used)
        stray = used & ((ids < 0) | (ids >= total + self._overwrites_ids))
        if len(tokens := np.flatnonzero(stray.any(axis=1))):
            problem = f"expected 0 to {total - 1}, got {ids[tokens[0]].tolist()}"
            where = f"{call.label('expertIdx')}, token {tokens[0]}"
            yield self.unknown_expert.found(call, f"{where}: {problem}", tokens)

    def swap(self, call: Call, step: str, parcels: Parcels) -> Parcels | None:
        """What the ranks send this one in the `dispatch` or the `combine`, if they agree."""
        if self.world_size > 1:
            raise UnsupportedError(
                f"{self.name}: other ranks are reached only through PyTorch. Pass world_size=1, "
                "or make PyTorch's call."
            )
        return parcels

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        ids, active = call.array("expertIdx"), self._active(call)
        total = self.world_size * plan["experts"]
        defined = active & ~np.isin(np.arange(len(ids)), list(spoiled))
        pairs = np.flatnonzero(defined[:, None] & (ids >= 0) & (ids < total))
        pairs = pairs[np.argsort(ids.flat[pairs], kind="stable")]
        arrived = self.swap(call, "dispatch", self._addressed(call, plan, pairs))
        returned = arrived and self.swap(call, "combine", self._answered(call, plan, arrived))
        if not (arrived and returned):
            return {"out": np.full(call["out"].shape, np.nan, call["out"].dtype.numpy)}
        out, poison = self._summed(call, plan, pairs, returned)
        out = out.__array_namespace__().where(defined[:, None], out, out.dtype.type(np.nan))
        counts = np.bincount(arrived.records["expert"], minlength=plan["experts"])
        writes = {"out": written(out, poison), "expertTokenNums": counts.astype(np.int32)}
        if self._overwrites_ids and len(masked := np.flatnonzero(~active)):
            writes["expertIdxOut"] = Rows(masked, np.full_like(ids[masked], total))
        return writes

    def _addressed(self, call: Call, plan: Sizes, pairs: np.ndarray) -> Parcels:
        x, tokens = call.data("x"), pairs // plan["choices"]
        scales = np.ones(len(x))
        if self._is_quantised:
            x, scales = map_rows(partial(moe.quantise_routed, dynamic=True), [x, None], None, None)
        records = _records(x[tokens])
        records["scale"] = scales.ravel()[tokens]
        ranks, records["expert"] = np.divmod(call.array("expertIdx").flat[pairs], plan["experts"])
        if poison := taint(call, "x"):
            records["is_poison"] = poison.rows[tokens]
        counts = np.bincount(ranks, minlength=self.world_size)
        return Parcels(records, counts, poison.origin if poison else "")

    def _answered(self, call: Call, plan: Sizes, arrived: Parcels) -> Parcels:
        records, weights = arrived.records, self._poisoned_experts(call, plan)
        order = np.argsort(records["expert"], kind="stable")[: self.max_output_size]
        x, steps, owner = (records[name][order] for name in ("row", "scale", "expert"))
        y = self._feed_forward(call, plan, x, steps, owner) if len(order) else call.data("x")[:0]
        answers = _records(scattered(y, order, records["expert"].shape))
        answers["is_poison"][order] = records["is_poison"][order]
        if weights:
            answers["is_poison"][order] |= weights.rows[owner]
        return Parcels(answers, arrived.counts, weights.origin if weights else arrived.origin)

    def _poisoned_experts(self, call: Call, plan: Sizes) -> Taint | None:
        experts, found = np.arange(plan["experts"]), []
        for layer in _LAYERS:
            stacked = self._tables(layer) + ([] if self.weight_count else self._weights(layer))
            found.append(taint(call, *stacked, rows=len(experts)))
            for at, slot in enumerate(self._weights(layer) if self.weight_count else ()):
                if own := taint(call, slot, rows=1):
                    found.append(Taint(experts == at, own.origin))
        return joined(*found)

    def _feed_forward(
        self, call: Call, plan: Sizes, x: Data, steps: Data, owner: np.ndarray
    ) -> Data:
        sums, scale = self._product(call, plan, 1, x, owner)
        situ, terms = self._activation
        kernel = partial(kernels.gated, situ=situ)
        if not self._is_quantised:
            (x,) = map_rows(kernel, [sums, owner, None], None, *terms)
            return self._product(call, plan, 2, x, owner)[0]
        table = None if scale is None else as_operand(scale)
        x, steps = map_rows(kernel, [sums, owner, steps], table, *terms)
        sums, scale = self._product(call, plan, 2, x, owner)
        dtype = call["x"].dtype.numpy
        return products.rescale(sums, owner, dtype, row_scale=steps.ravel(), scale=scale)

    def _product(
        self, call: Call, plan: Sizes, layer: int, x: Data, owner: np.ndarray
    ) -> tuple[Data, Data | None]:
        """The sums, and the experts' scales if those have yet to be applied."""
        slots = self._weights(layer)
        weights: products.Weights = (
            (lambda expert: call.bits(slots[expert]))
            if self.weight_count
            else products.matrices(call, slots[0], *call[slots[0]].shape)
        )
        if not self._is_quantised:
            return products.multiply(x, owner, weights, x.dtype), None
        tables, experts = self._tables(layer), plan["experts"]
        scale = packed_scale(call, tables[0]).reshape(experts, -1)
        if self.weight_bits == 8:
            return products.multiply(x, owner, weights, np.int32), scale
        runs, bias = scale[:, None], call.data(tables[1]).reshape(experts, -1)

        def operands(expert: int) -> tuple[Any, ...]:
            return weights(expert), card.pick(runs, expert), card.pick(bias, expert)

        result = scale.shape[1], np.float32
        return products.by_expert(kernels.w4a8_product, x, owner, operands, *result), None

    def _summed(
        self, call: Call, plan: Sizes, pairs: np.ndarray, returned: Parcels
    ) -> tuple[Data, Taint | None]:
        probs = call.data("probs")
        terms = scattered(returned.records["row"], pairs, probs.shape)
        weights = scattered(probs.ravel()[pairs], pairs, probs.shape)
        tokens = pairs[returned.records["is_poison"]] // plan["choices"]
        poison = Taint(np.isin(np.arange(len(probs)), tokens), returned.origin)
        (out,) = map_rows(moe.combine, [terms, weights, None])
        return out, joined(poison, taint(call, "probs"))

    def cost(self, call: Call, plan: Sizes) -> Cost:
        """As if this rank got as many rows as it sends, for as many experts as could have one."""
        weights = sum(call[slot].nbytes for layer in _LAYERS for slot in self._weights(layer))
        idle = max(plan["experts"] - plan["tokens"] * plan["choices"], 0)
        flops, moved = super().cost(call, plan)
        return Cost(flops, moved - weights * idle // plan["experts"])

    def demand(self, call: Call, plan: Sizes, int8: bool) -> Demand:
        return super().demand(call, plan, self._is_quantised)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """The last token is masked, each product is about 1, and a bias puts the 8 back."""
        size.experts = self.weight_count or size.experts
        arrays, total = dict(super().draw(rng, dtype, size)), self.world_size * size.experts
        arrays["expertIdx"] = rng.integers(total, size=arrays["expertIdx"].shape, dtype=np.int32)
        active = np.arange(size.tokens) < max(size.tokens - 1, 1)
        arrays["activeMask"] = active.astype(self.mask_dtype)
        for layer in _LAYERS if self._is_quantised else ():
            weights, (scale, *bias) = self._stacked(arrays, layer), self._tables(layer)
            weights = unpack_int4(weights) if bias else weights
            steps = rng.uniform(*GAINS, arrays[scale].shape) / weights.std()
            steps = (steps / weights.shape[1] ** 0.5).astype(np.float32)
            arrays[scale] = steps.view(np.int32).astype(np.int64)
            arrays |= dict.fromkeys(bias, (8 * steps * weights.sum(axis=1)).astype(np.float32))
        return arrays

    def _stacked(self, inputs: Arrays, layer: int) -> np.ndarray:
        listed = [inputs[slot] for slot in self._weights(layer)]
        return np.stack(listed) if self.weight_count else listed[0]

    def _rank(self, inputs: Arrays) -> reference.Rank:
        return {**inputs, **{f"weight{layer}": self._stacked(inputs, layer) for layer in _LAYERS}}


@register
class DispatchFfnCombine(FusedExperts):
    """Gives each token the sum over its experts of `probs * (swiglu(x @ weight1) @ weight2)`.

    The ranks hold equal runs of experts, in order. `expertTokenNums` counts the rows that each of
    this rank's experts is sent. Rows past `max_output_size`, by expert, rank and token, count as 0.

    With int8 or int4 weights, each row is quantised before each product, and a scale is the float32
    in the low half of an int64. Int4 is multiplied as in GroupedMatmulW4A8. A masked token gives
    NaN, and its ids are overwritten with the number of experts, which is an id that goes nowhere.
    Float weights ignore the mask and the limit.
    """

    buffer_bytes: int = param(200 << 20, Int(64), "The size of the group's buffer.")

    mask_dtype, unknown_expert = "bool", UNKNOWN_EXPERT
    modes = {
        "float": {"swiglu_limit": 0.5},
        "w8a8": {"weight_bits": 8, "swiglu_limit": 0.5},
        "w4a8": {"weight_bits": 4, "weight_count": 3, "max_output_size": 9},
    }

    @property
    def _heeds_mask(self) -> bool:
        return self._is_quantised

    _overwrites_ids = _heeds_mask

    @property
    def _activation(self) -> tuple[bool, tuple[float, ...]]:
        return False, (max(self.swiglu_limit, 0.0) * self._is_quantised,)

    @property
    def rules(self) -> Rules:
        return [
            *super().rules,
            Require(
                "buffer",
                "buffer_bytes >= 3 * tokens * choices * width + 10 * 2**20",
                "Raise HCCL_BUFFSIZE or the group's hccl_buffer_size, or use smaller batches.",
            ),
        ]

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        terms = self.max_output_size, self.swiglu_limit
        return reference.dispatch_ffn_combine([self._rank(inputs)], *terms)[0][: len(self.outputs)]


@register
class MegaMoe(FusedExperts):
    """DispatchFfnCombine with a choice of activations, which always heeds its mask and its limit.

    The halves `a` and `b` give `a * sigmoid(alpha * a) * (b + bias)`, or with `situ` what they give
    in DequantSituQuant. The ids are left as they are. PyTorch's call, `mega_moe`, checks the sizes
    against its buffer and the chip, and adds a shared expert by a second launch.
    """

    alpha: float = param(1.0, Float(), "The slope of the gate's sigmoid.")
    bias: float = param(0.0, Float(), "What is added to `b`, after the limit.")
    situ: bool = param(False, Bool(), "Whether to apply SiTU, which ignores those and the limit.")
    beta: float = param(1.0, Float(), "SiTU's largest gate.")
    linear_beta: float = param(0.0, Float(), "SiTU's largest value, or 0 to leave `b` as it is.")

    mask_dtype, unknown_expert = "int8", UNKNOWN_MEGA_EXPERT
    modes = {
        "float": {"swiglu_limit": 0.5, "alpha": 1.702, "bias": 1.0},
        "w8a8": {"weight_bits": 8, "situ": True, "beta": 0.5, "linear_beta": 0.8},
    }

    @property
    def _activation(self) -> tuple[bool, tuple[float, ...]]:
        glu = max(self.swiglu_limit, 0.0), self.alpha, self.bias
        return self.situ, (self.beta, self.linear_beta) if self.situ else glu

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        glu = reference.swiglu(max(self.swiglu_limit, 0), self.alpha, self.bias)
        activation = reference.situ(self.beta, self.linear_beta) if self.situ else glu
        return reference.mega_moe([self._rank(inputs)], self.max_output_size, activation)[0]
