"""An adapter's first product, from a layer's input down to the adapter's rank."""

from collections.abc import Collection, Sequence

import numpy as np

from sim_npu.gate import Call, Sizes
from sim_npu.kernels import lora as kernels
from sim_npu.ops.define import Arrays, Require, T, Tensors, TorchCall, Work, Writes, register
from sim_npu.ops.define.params import Float, param
from sim_npu.ops.define.protocol import Rows
from sim_npu.ops.lora.adapters import WEIGHT_RANK, Adapters, by_adapter, product_taint, stack
from sim_npu.reference import lora as reference


@register
class BgmvShrink(Adapters):
    """LoRA's first product: replaces each row of `y` by `scale` times its adapter's matrix times x.

    Row t uses adapter `indices[t]`, and is left as it is if that is negative. Sums are float32.
    """

    scale: float = param(1.0, Float(), "What the products are multiplied by.")

    wide, modes = "hidden", {"default": {"scale": 0.5}}
    rules = [
        WEIGHT_RANK,
        Require("narrowing", "hidden > rank", "Use torch.bmm for a wider result."),
    ]
    sizes = {"rows": 9, "hidden": 128, "rank": 16, "adapters": 3}
    work = Work(kind="grouped_matmul", cube="2 * rows * hidden * rank")
    torch = TorchCall(
        "_C_ascend::bgmv_shrink(Tensor x, Tensor weight, Tensor indices, Tensor(a!) y, "
        "float scale) -> ()"
    )

    @property
    def inputs(self) -> Tensors:
        return {
            "x": T("rows hidden", fix="View x and y as one row for each token."),
            "weight": stack("rank", "hidden", "x"),
            **self.choices,
            "y": T(f"{self.y_rows} rank", "float32", dtype_rule=None),
        }

    def unread(self, call: Call, plan: Sizes) -> Collection[str]:
        return ("y",)

    def untouched(self, call: Call) -> int:
        return call["y"].nbytes

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        rows, adapters = self.adapted(call)
        if not len(rows):
            return {}
        x = call.data("x")[rows]
        y = by_adapter(call, adapters, kernels.shrink, np.dtype(np.float32), [x], self.scale)
        return {"yOut": Rows(rows, y, product_taint(call, rows, adapters))}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        x, weight, y = (inputs[name] for name in ("x", "weight", "y"))
        return [reference.shrink(x, weight, *self.chosen(inputs), y, self.scale)]


@register
class SgmvShrink(BgmvShrink):
    """BgmvShrink for runs of rows: run i has `seqLen[i]` rows, and uses adapter `indices[i]`.

    Rows after the last run are left as they are, and runs after the last row are ignored. The two
    lists may be empty, or left out, for no runs.
    """

    by_runs = True
    torch = TorchCall(
        "_C_ascend::sgmv_shrink(Tensor x, Tensor weight, Tensor lora_indices, Tensor seq_len, "
        "Tensor(a!) y, float scale) -> ()",
        names={"lora_indices": "indices"},
    )
