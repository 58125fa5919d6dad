"""TransposeBatchMatMul, behind `npu_transpose_batchmatmul`."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sim_npu.errors import UnsupportedError
from sim_npu.gate import Call, Rule, Signature, Stage, require, shapes
from sim_npu.gate import aclnn
from sim_npu.kernels import matmul as kernels
from sim_npu.ops.define import common
from sim_npu.ops.define.common import slot
from sim_npu.ops.define.params import Int, Ints, param
from sim_npu.ops.define.protocol import Arrays, Cost, Operator, Taint, Tolerance, Write
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.rows import map_rows, row_taint, written
from sim_npu.ops.define.samples import normal
from sim_npu.reference import matmul as oracle
from sim_npu.tensor import TensorDesc

__all__ = ["TransposeBatchMatMul"]

KEEP, SWAP = (0, 1, 2), (1, 0, 2)
LIMIT = 65536


@register
@dataclass(frozen=True, kw_only=True)
class TransposeBatchMatMul(Operator):
    """Multiplies each head's rows by that head's matrix, and returns the products token by token.

    This is the ACL operator behind `npu_transpose_batchmatmul`, which MLA uses for the value
    up-projection. With a split factor f above 1, each token's H * N results are cut into f runs,
    and the output is [f, T, H * N / f]. Quantising the result with `scale` is not modelled.
    """

    perm_x1: tuple[int, ...] = param(KEEP, Ints(), "0, 1, 2 if x1 is [H, T, K]; else 1, 0, 2.")
    perm_x2: tuple[int, ...] = param(KEEP, Ints(), "Must be 0, 1, 2.")
    perm_y: tuple[int, ...] = param(SWAP, Ints(), "Must be 1, 0, 2.")
    batch_split_factor: int = param(1, Int(), "Into how many runs a token's results are cut.")

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "heads-first": {},
        "tokens-first": {"perm_x1": SWAP},
        "split": {"batch_split_factor": 2},
    }

    def creation_rules(self) -> Iterator[Rule]:
        perms = self.perm_x1, self.perm_x2, self.perm_y
        yield require(
            "batch-matmul.permutations",
            f"permX1 {KEEP} or {SWAP}, permX2 {KEEP} and permY {SWAP}",
            lambda _: (
                perms not in ((KEEP, KEEP, SWAP), (SWAP, KEEP, SWAP)) and ", ".join(map(str, perms))
            ),
            "Transpose the tensors yourself for any other order.",
            status=aclnn.INVALID,
            stage=Stage.CREATE,
        )
        yield aclnn.attribute(
            "batch-matmul.split-factor",
            "a batchSplitFactor of at least 1",
            self.batch_split_factor >= 1,
            self.batch_split_factor,
            "Pass 1 for no split.",
        )

    def signature(self) -> Signature:
        inputs = [
            slot("x1", "[H, T, K]" if self.perm_x1 == KEEP else "[T, H, K]"),
            slot("x2", "[H, K, N]"),
            slot("bias", "absent", optional=True),
            slot("scale", "[H * N]", optional=True),
        ]
        y = slot("y", "[T, H, N]" if self.batch_split_factor == 1 else "[f, T, H * N / f]")
        return common.signature(self, "batch-matmul", inputs, [y], self._rules())

    def _rules(self) -> Iterator[Rule]:
        text = "x1 and x2 both float16, both bf16 or both float32"
        yield aclnn.one_dtype("batch-matmul.dtype", ["x1", "x2"], text, common.FLOATS)
        yield aclnn.each(
            "batch-matmul.bias", ["bias"], "no bias", lambda *_: "one", "Add it afterwards."
        )
        yield shapes(
            "batch-matmul.shapes",
            "permX1 (0, 1, 2) takes x1 as [H, T, K], and (1, 0, 2) as [T, H, K].",
            status=aclnn.INVALID,
            x2="H K N",
            x1="H T K" if self.perm_x1 == KEEP else "T H K",
        )

        def weight(name: str, text: str, holds: Callable[[int, int, int], bool], fix: str) -> Rule:
            def got(call: Call, desc: TensorDesc) -> str | None:
                return None if holds(*desc.shape) else f"[H, K, N] = {list(desc.shape)}"

            return aclnn.each(f"batch-matmul.{name}", ["x2"], text, got, fix)

        text = "K and N that are multiples of 16"
        yield weight("alignment", text, lambda h, k, n: k % 16 == n % 16 == 0, "Pad them.")
        text = f"H, K and N below {LIMIT}"
        yield weight("extents", text, lambda *sizes: max(sizes) < LIMIT, "Split the product.")
        if self.perm_x1 == SWAP:
            text, fix = f"H * K below {LIMIT}", "Pass x1 as [H, T, K], with permX1 (0, 1, 2)."
            yield weight("row-length", text, lambda h, k, n: h * k < LIMIT, fix)
        if (split := self.batch_split_factor) > 1:
            text, fix = f"an N that batchSplitFactor {split} divides", "Choose another factor."
            yield weight("split", text, lambda h, k, n: n % split == 0, fix)

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        if "scale" in call:
            raise UnsupportedError(f"{self.name}: scale is not modelled. Quantise afterwards.")
        (heads, _, width), split = call["x2"].shape, self.batch_split_factor
        tokens = call.dim("x1", self.perm_x1[1])
        shape = (tokens, heads, width) if split == 1 else (split, tokens, heads * width // split)
        return [TensorDesc(call["x1"].dtype, shape)]

    def compute(self, call: Call, plan: None, spoiled: Collection[int]) -> Mapping[str, Write]:
        x, split = self._by_token(call.array("x1")), self.batch_split_factor
        (y,) = map_rows(kernels.head_product, [x], call.bits("x2"))

        def arrange(values: np.ndarray) -> np.ndarray:
            return values.reshape(len(x), split, -1).swapaxes(0, 1)

        grid, heads = call["x1"].shape[:2], x.shape[1]
        weights = (heads, 1) if self.perm_x1 == KEEP else (heads,)
        if poison := row_taint(call, grid, x1=grid, x2=weights):
            runs = self._by_token(poison.rows.reshape(grid)).repeat(split, axis=1)
            poison = Taint(arrange(runs).ravel(), poison.origin)
        return {"y": written(arrange(y), poison)}

    def _by_token(self, x1: np.ndarray) -> np.ndarray:
        return x1.swapaxes(0, 1) if self.perm_x1 == KEEP else x1

    def cost(self, call: Call, plan: None) -> Cost:
        return Cost(2 * call["x1"].numel * call.dim("x2", 2), super().cost(call, plan).bytes)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `tokens`, `heads`, `k` and `n`."""
        return self._sample(rng, dtype, **sizes)

    def _sample(
        self,
        rng: np.random.Generator,
        dtype: np.dtype,
        *,
        tokens: int = 5,
        heads: int = 3,
        k: int = 64,
        n: int = 32,
    ) -> Arrays:
        common.check_sizes(heads=heads, k=k, n=n)
        common.check_sizes(max(k, n), tokens=tokens, heads=heads)
        rows = (heads, tokens) if self.perm_x1 == KEEP else (tokens, heads)
        x1 = normal(rng, (*rows, k), dtype)
        return {"x1": x1, "x2": normal(rng, (heads, k, n), dtype, k**-0.5)}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        x1, x2 = inputs["x1"], inputs["x2"]
        return [oracle.transpose_batch_matmul(x1, x2, self.perm_x1, self.batch_split_factor)]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return common.TOLERANCES[descs["x1"].dtype]
