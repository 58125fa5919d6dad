"""Attention residuals: a layer's input is a mixture of what earlier blocks of layers gave."""

from collections.abc import Collection, Sequence

import numpy as np

from sim_npu.gate import Call, Sizes
from sim_npu.kernels import residual as kernels
from sim_npu.ops.cache.slots import Cache
from sim_npu.ops.define import Declared, Require, Shapes, T, Tensors, Work, register
from sim_npu.ops.define.params import Bool, Float, Int, param
from sim_npu.ops.define.poison import joined
from sim_npu.ops.define.protocol import Arrays, Cost, Rows, Taint, Write, Writes
from sim_npu.ops.define.rows import map_rows, row_taint, written
from sim_npu.ops.define.samples import GAINS
from sim_npu.reference import residual as reference

_BANK, _SCORING, _GAIN = "blockResidual", ("projWeight", "normWeight"), "outputNormWeight"


@register
class AttnRes(Declared):
    """Kimi's attention residual; behind `attn_res_fwd`.

    `raw` is the rounded sum of `prefixSum` and `addend`. Each token takes a softmax over it and the
    token's first rows of the bank `blockResidual`, whose scores are their norms times `projWeight`.
    `materialized` is that mixture, rounded, and `output` its norm if there is an output weight.
    Later rows of the bank are not read, and one of them can be given `raw`.
    """

    norm_eps: float = param(1e-5, Float(), "Added to the mean square of each candidate.")
    num_valid_blocks: int = param(0, Int(), "How many rows of the bank are candidates.")
    output_norm_eps: float = param(1e-5, Float(), "Added to the mean square of the mixture.")
    block_write_idx: int = param(-1, Int(), "The row of the bank that becomes `raw`, or -1.")
    return_materialized: bool = param(False, Bool(), "Whether that output exists.")
    mix: bool = param(True, Bool(), "Without it, the mixture is `raw`.")

    spaced = (_BANK,)
    modes = {
        "boundary": {"num_valid_blocks": 2, "block_write_idx": 2},
        "materialised": {"num_valid_blocks": 3, "return_materialized": True},
        "first": {"block_write_idx": 0},
    }
    inputs = {
        "prefixSum": T("tokens hidden", "bf16"),
        "addend": T("tokens hidden", optional=True),
        _BANK: T("tokens capacity hidden", optional=True),
        "projWeight": T("1 hidden", fill="2 * hidden ** -0.5"),
        "normWeight": T("hidden", fill=GAINS),
        _GAIN: T("hidden", optional=True, fill=GAINS),
    }
    rules = [
        Require(
            "epsilon",
            "0 < norm_eps < 3e38 and 0 < output_norm_eps < 3e38",
            "Pass small positive numbers.",
        ),
        Require("valid-blocks", "0 <= num_valid_blocks <= capacity", "Allocate a larger bank."),
        Require(
            "write-index",
            "block_write_idx == -1 or num_valid_blocks <= block_write_idx < capacity",
            "Write to a row after those that are read, or pass -1.",
        ),
    ]
    sizes = {"tokens": 5, "capacity": 3, "hidden": 256}
    work = Work(vector="(6 * mix * num_valid_blocks + 11) * tokens * hidden")

    @property
    def outputs(self) -> Tensors:
        outputs = {"output": T("tokens hidden", roundings=2), "raw": T("tokens hidden")}
        if self.return_materialized:
            outputs["materialized"] = T("tokens hidden")
        if self.block_write_idx != -1:
            outputs[f"{_BANK}Out"] = T("tokens capacity hidden", in_place=_BANK)
        return outputs

    @property
    def _blocks(self) -> int:
        """How many of each token's rows in the bank are read."""
        return self.num_valid_blocks * self.mix

    def known_axes(self, shapes: Shapes) -> Sizes:
        return {} if _BANK in shapes else {"capacity": 0}

    def unread(self, call: Call, plan: Sizes) -> Collection[str]:
        return () if self._blocks else (_BANK, *_SCORING)

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        tokens, hidden, dtype = plan["tokens"], plan["hidden"], call["prefixSum"].dtype.numpy
        firsts = np.arange(tokens) * plan["capacity"]
        bank = Cache(_BANK, tokens * plan["capacity"], 1, hidden, dtype, nz=False)
        used = firsts[:, None] + np.arange(self._blocks)
        rows = [call.data(name) if name in call else None for name in ("prefixSum", "addend")]
        rows += [bank.read(call, used.ravel()).reshape(tokens, -1, hidden) if used.size else None]
        weights = [call.bits(name) if name in call else None for name in (*_SCORING, _GAIN)]
        results = map_rows(
            kernels.attend_to_blocks, rows, *weights, self.norm_eps, self.output_norm_eps
        )
        of_output, of_raw, of_mixture = self._taints(call, bank, used)
        writes: dict[str, Write] = {
            "output": written(results[0], of_output),
            "raw": written(results[1], of_raw),
            "materialized": written(results[2], of_mixture),
            f"{_BANK}Out": Rows(firsts + self.block_write_idx, results[1], of_raw),
        }
        return {name: writes[name] for name in self.outputs}

    def _taints(self, call: Call, bank: Cache, used: np.ndarray) -> list[Taint | None]:
        """Those of the output, the sum and the mixture."""
        grid = call["prefixSum"].shape[:1]
        of_mixture = of_raw = row_taint(call, grid, prefixSum=grid, addend=grid)
        if used.size:
            of_bank = (bank.taint(call, block) for block in used.T)
            of_weights = row_taint(call, grid, **dict.fromkeys(_SCORING, ()))
            of_mixture = joined(of_raw, *of_bank, of_weights)
        return [joined(of_mixture, row_taint(call, grid, **{_GAIN: ()})), of_raw, of_mixture]

    def cost(self, call: Call, plan: Sizes) -> Cost:
        rows = 1 + ("addend" in call) + self._blocks + len(self.outputs)
        return Cost(self.work.flops(plan), rows * call["prefixSum"].nbytes)

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        prefix = inputs["prefixSum"]
        *results, mixture, bank = reference.attn_res_fwd(
            prefix,
            inputs.get("addend"),
            inputs.get(_BANK, prefix[:, None][:, :0]),
            inputs["projWeight"],
            inputs["normWeight"],
            self.norm_eps,
            self.num_valid_blocks,
            inputs.get(_GAIN),
            self.output_norm_eps,
            self.block_write_idx,
            self.mix,
        )
        return results + [mixture] * self.return_materialized + [bank] * (self.block_write_idx >= 0)
