"""The angles and the slot of each entry that the compressor is about to finish."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.ops.attention.lengths import MAX, Spans, check_between, running_totals
from sim_npu.ops.compressor.steps import BAD_LENGTH, Runs, Step, most_entries, sample_step
from sim_npu.ops.define import FLOATS, Declared, Require, Rules, T, Tensors, TorchCall, register
from sim_npu.ops.define.indexing import put
from sim_npu.ops.define.params import Int, param
from sim_npu.ops.define.poison import POISONED_INDEX, check_indices, taint
from sim_npu.ops.define.protocol import EXACT, Arrays, Cost, Taint, Write, Writes
from sim_npu.ops.define.rows import looked_up, written
from sim_npu.ops.define.samples import paged_cache, rotations
from sim_npu.reference import compressor as reference

LOST_ENTRY = Check(
    "compressor.lost-entry",
    "warning",
    "An entry gets no slot: its start is negative, or the rows or a table end before it.",
    "Start at 0 or later, and make the results and all three tables large enough.",
)
_TABLE = "kvBlockTable"
_RESULTS = ("compressCos", "compressSin", "slotMapping")
_ARGUMENTS = (
    "Tensor rope_cos, Tensor rope_sin, Tensor cu_seqlens, Tensor start_pos, Tensor kv_block_table, "
    "int kv_block_size, int slot_mapping_format, int compress_ratio"
)


class _Listing(Declared):
    """Its results have `num_compressed_tokens` rows, which is a parameter or an axis."""

    kv_block_size: int = param(128, Int(), "The entries of a page.")
    slot_mapping_format: int = param(2, Int(), "1 gives slots, and 2 pairs of a page and a row.")
    compress_ratio: int = param(4, Int(), "The tokens of an entry.")
    num_reqs_actual: int = param(2, Int(), "How many of the requests count.")

    prefix, checks = "compressor-metadata", (BAD_LENGTH, POISONED_INDEX, LOST_ENTRY)
    modes = {"pairs": {"kv_block_size": 32}, "slots": {"slot_mapping_format": 1}}
    sizes = {"lengths": (262, 40), "q_lengths": 13, "width": 64}

    @property
    def inputs(self) -> Tensors:
        return {
            "ropeCos": T("positions width", FLOATS),
            "ropeSin": T("positions width"),
            "cuSeqlens": T("totals", "int32"),
            "startPos": T("starts", "int32"),
            _TABLE: T("table_rows table_width", "int32"),
        }

    @property
    def _results(self) -> Tensors:
        angles = T("num_compressed_tokens 1 1 width", tolerance=EXACT)
        slots = T("num_compressed_tokens" + " 2" * (self.slot_mapping_format == 2), "int32")
        return dict(zip(_RESULTS, (angles, angles, slots), strict=True))

    @property
    def rules(self) -> Rules:
        counts = "min(kv_block_size, compress_ratio, num_reqs_actual) > 0"
        enough = "min(totals - 1, starts, table_rows) >= num_reqs_actual"
        return [
            Require("slot-format", "slot_mapping_format in (1, 2)", "Pass 2 for pairs."),
            Require("counts", counts, "Skip the call if there is no request."),
            Require("requests", enough, "Give each a total after the 0, a start and a row."),
        ]

    def _spans(self) -> Spans:
        return Spans(self.num_reqs_actual, totals="cuSeqlens", from_zero=True)

    def _listed(self, call: Call, plan: Sizes) -> tuple[Runs, np.ndarray]:
        """The entries that have a row and one more, and which of those lie inside the tables."""
        starts = call.array("startPos")[: self.num_reqs_actual].astype(np.int64)
        most = plan["num_compressed_tokens"] + 1
        counts = self._spans().used(call).clip(max=most * self.compress_ratio) * (starts >= 0)
        b, entry = (each[:most] for each in Step(starts, counts, self.compress_ratio).entries)
        has_angles = entry * self.compress_ratio < plan["positions"]
        return Runs(b, entry), has_angles & (entry < plan["table_width"] * self.kv_block_size)

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        yield from self._spans().check(call, BAD_LENGTH)
        yield from check_between(call, BAD_LENGTH, "startPos", np.full(self.num_reqs_actual, -MAX))
        (owner, entry), inside = self._listed(call, plan)
        used = np.zeros(call[_TABLE].shape, bool)
        used[owner[inside], entry[inside] // self.kv_block_size] = True
        yield from (hazard._replace(spoils=None) for hazard in check_indices(call, _TABLE, used))
        starts, rows = call.array("startPos"), plan["num_compressed_tokens"]
        skipped = (starts[: self.num_reqs_actual] < 0) & (self._spans().used(call) > 0)
        for b in np.flatnonzero(skipped)[:1]:
            problem = f"sequence {b} starts at {starts[b]}, and is skipped"
            yield LOST_ENTRY.found(call, f"{call.label('startPos')}: {problem}")
        for b, g in zip(owner[~inside][:1], entry[~inside][:1], strict=True):
            slot = "ropeCos" if g * self.compress_ratio >= plan["positions"] else _TABLE
            problem = f"is {list(call[slot].shape)}, which ends before entry {g} of sequence {b}"
            yield LOST_ENTRY.found(call, f"{call.label(slot)}: {problem}")
        if len(entry) > rows:
            problem = f"has {rows} rows, which end before entry {entry[-1]} of sequence {owner[-1]}"
            yield LOST_ENTRY.found(call, f"{call.label(list(self.outputs)[-1])}: {problem}")

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        (owner, entry), inside = self._listed(call, plan)
        count, size = plan["num_compressed_tokens"], self.kv_block_size
        rows = np.flatnonzero(inside[:count])
        pages = call.array(_TABLE)[owner[rows], entry[rows] // size]
        rows, pages = rows[pages > 0], pages[pages > 0]
        places = np.tile(np.array([-1, size - 1], np.int32), (count, 1))
        places[rows, 0], places[rows, 1] = pages, entry[rows] % size
        slots = places if self.slot_mapping_format == 2 else places[:, 0] * size + places[:, 1]
        firsts = entry[rows] * self.compress_ratio
        call.followed.update(self.inputs)  # Only the rows that are copied bring poison.

        def angles(slot: str, spare: int) -> Write:
            found = looked_up(call, slot, firsts)
            data = found.__array_namespace__().full((count, plan["width"]), spare, found.dtype)
            data = put(data, rows, found)
            if poison := taint(call, slot):
                poison = Taint(np.isin(range(count), rows[poison.rows[firsts]]), poison.origin)
            return written(data, poison)

        results = angles("ropeCos", 1), angles("ropeSin", 0), slots
        return dict(zip(self.outputs, results, strict=True))

    def cost(self, call: Call, plan: Sizes) -> Cost:
        return Cost(0, 2 * sum(call[slot].nbytes for slot in self.outputs))

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        step = sample_step(size, self.compress_ratio)
        entries, parts = step.ends // self.compress_ratio, [(1, np.dtype(np.int8))]
        table, _ = paged_cache(rng, entries, parts, block_size=self.kv_block_size)
        cos, sin = rotations(rng, (step.ends.max(),), np.dtype(np.float32), size.width).values()
        lengths = {"cuSeqlens": running_totals(step.counts), "startPos": step.starts}
        return {"ropeCos": cos, "ropeSin": sin, **lengths, _TABLE: table + 1}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        sizes = self._bound({name: array.shape for name, array in inputs.items()})
        cos, sin, slots = reference.compressor_metadata(
            *(inputs["ropeCos"], inputs["ropeSin"], inputs["cuSeqlens"]),
            *(inputs["startPos"][: self.num_reqs_actual], inputs[_TABLE]),
            page_size=self.kv_block_size,
            ratio=self.compress_ratio,
            rows=sizes["num_compressed_tokens"],
            flat_slots=self.slot_mapping_format == 1,
        )
        return cos[:, None, None], sin[:, None, None], slots


@register
class CompressorMetadata(_Listing):
    """Lists the entries that Compressor will finish, in its order: their angles and their slots.

    An entry has the angles of its first token. Spare rows have a cosine of 1, a sine of 0 and the
    slot -1, which as a pair is the last row of page -1. So has an entry without a page above 0.
    """

    num_compressed_tokens: int = param(8, Int(), "The rows of the results.")

    torch = TorchCall(
        f"_C_ascend::compressor_metadata({_ARGUMENTS}, int num_compressed_tokens, "
        "int num_reqs_actual) -> (Tensor, Tensor, Tensor)"
    )

    @property
    def outputs(self) -> Tensors:
        return self._results

    @property
    def rules(self) -> Rules:
        rows = Require("rows", "num_compressed_tokens > 0", "Skip the call if there is no token.")
        return [*super().rules, rows]


@register
class CompressorMetadataOut(_Listing):
    """CompressorMetadata into tensors that last, such as those that a captured graph reads."""

    torch = TorchCall(
        f"_C_ascend::compressor_metadata_out({_ARGUMENTS}, int num_reqs_actual, "
        "Tensor(a!) compress_cos, Tensor(b!) compress_sin, Tensor(c!) slot_mapping) "
        "-> (Tensor(a!), Tensor(b!), Tensor(c!))"
    )

    @property
    def inputs(self) -> Tensors:
        return {**super().inputs, **self._results}

    @property
    def outputs(self) -> Tensors:
        return {f"{name}Out": replace(t, in_place=name) for name, t in self._results.items()}

    def unread(self, call: Call, plan: Sizes) -> Collection[str]:
        return _RESULTS

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        arrays = super().draw(rng, dtype, size)
        rows = most_entries(arrays["cuSeqlens"][-1], len(arrays["startPos"]), self.compress_ratio)
        cos, sin = np.zeros((2, rows, 1, 1, size.width), np.float32)
        slots = np.zeros((rows, 2)[: self.slot_mapping_format], np.int32)
        return {**arrays, **dict(zip(_RESULTS, (cos, sin, slots), strict=True))}
