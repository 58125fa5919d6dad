"""A matrix product for each head."""

from collections.abc import Collection, Mapping, Sequence
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import UnsupportedError
from sim_npu.gate import ATB, Call, Sizes
from sim_npu.ops.define import ANY, FLOATS, Declared, Require, Shapes, T, TorchCall, Work, register
from sim_npu.ops.define.params import Int, Ints, Text, param
from sim_npu.ops.define.protocol import Arrays, Taint, Write
from sim_npu.ops.define.rows import row_taint, written
from sim_npu.ops.matmul import products
from sim_npu.reference import matmul as reference
from sim_npu.tensor import TensorDesc
from sim_npu.tensor.buffer import Data

KEEP, SWAP = (0, 1, 2), (1, 0, 2)


@register
class TransposeBatchMatMul(Declared):
    """Multiplies each head's rows by that head's matrix, and returns the products token by token.

    MLA uses it for the value up-projection.
    With a split factor f above 1, each token's H * N results are cut into f runs,
    and the output is [f, T, H * N / f]. Quantising the result with `scale` is not modelled.
    """

    perm_x1: tuple[int, ...] = param(KEEP, Ints(), "0, 1, 2 if x1 is [H, T, K]; else 1, 0, 2.")
    perm_x2: tuple[int, ...] = param(KEEP, Ints(), "Must be 0, 1, 2.")
    perm_y: tuple[int, ...] = param(SWAP, Ints(), "Must be 1, 0, 2.")
    batch_split_factor: int = param(1, Int(), "Into how many runs a token's results are cut.")

    prefix = "batch-matmul"
    modes = {
        "heads-first": {},
        "tokens-first": {"perm_x1": SWAP},
        "split": {"batch_split_factor": 2},
    }
    sizes = {"tokens": 5, "heads": 3, "k": 64, "n": 32}
    work = Work(kind="matmul", cube="2 * tokens * heads * k * n")
    torch = TorchCall(
        "npu::npu_transpose_batchmatmul(Tensor input, Tensor weight, *, Tensor? bias=None, "
        "Tensor? scale=None, int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None, "
        "int? batch_split_factor=1) -> Tensor",
        names={"input": "x1", "weight": "x2"},
    )

    @property
    def inputs(self) -> Mapping[str, T]:
        fix = "permX1 (0, 1, 2) takes x1 as [H, T, K], and (1, 0, 2) as [T, H, K]."
        x1 = T("heads tokens k" if self.perm_x1 == KEEP else "tokens heads k", FLOATS, fix=fix)
        absent = T(dtype=ANY, optional=True, fill=None)
        return {"x1": x1, "x2": T("heads k n", fill="k**-0.5"), "bias": absent, "scale": absent}

    @property
    def outputs(self) -> Mapping[str, T]:
        if self.batch_split_factor == 1:
            return {"y": T("tokens heads n")}
        return {"y": T("batch_split_factor tokens heads*n/batch_split_factor")}

    @property
    def rules(self) -> Sequence[Require]:
        orders = f"perm_x1 in ({KEEP}, {SWAP}) and perm_x2 == {KEEP} and perm_y == {SWAP}"
        rules = [
            Require("permutations", orders, "Transpose the tensors yourself for any other order."),
            Require("split-factor", "batch_split_factor >= 1", "Pass 1 for no split."),
            Require("bias", "not bias", "Add it afterwards."),
            Require("alignment", "k % 16 == n % 16 == 0", "Pad them."),
            Require("extents", "max(heads, k, n) < 65536", "Split the product."),
        ]
        if self.perm_x1 == SWAP:
            fix = "Pass x1 as [H, T, K], with permX1 (0, 1, 2)."
            rules.append(Require("row-length", "heads * k < 65536", fix))
        if self.batch_split_factor > 1:
            rules.append(Require("split", "n % batch_split_factor == 0", "Choose another factor."))
        return rules

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        if "scale" in call:
            raise UnsupportedError(f"{self.name}: scale is not modelled. Quantise afterwards.")
        return super().infer(call)

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Mapping[str, Write]:
        x, split = self._by_token(call.data("x1")), self.batch_split_factor
        y = products.per_head(x, call.bits("x2"), plan["n"])

        def arrange(values: Data) -> Data:
            return values.reshape(len(x), split, -1).swapaxes(0, 1)

        grid, heads = call["x1"].shape[:2], x.shape[1]
        weights = (heads, 1) if self.perm_x1 == KEEP else (heads,)
        if poison := row_taint(call, grid, x1=grid, x2=weights):
            runs = self._by_token(poison.rows.reshape(grid)).repeat(split, axis=1)
            poison = Taint(arrange(runs).ravel(), poison.origin)
        return {"y": written(arrange(y), poison)}

    def _by_token(self, x1: Data) -> Data:
        return x1.swapaxes(0, 1) if self.perm_x1 == KEEP else x1

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        x1, x2 = inputs["x1"], inputs["x2"]
        return [reference.transpose_batch_matmul(x1, x2, self.perm_x1, self.batch_split_factor)]


@register
class BatchMatmulTranspose(Declared):
    """vLLM-Ascend's own product for each head. It does not check the shape of its output."""

    format_mode: str = param("ND", Text(), "With NZ, a matrix is stored in strips of 16 columns.")

    dialect, modes = ATB, {"nd": {}, "nz": {"format_mode": "NZ"}}
    outputs, oracle = {"tensorC": T("tokens heads n")}, reference.batch_matmul_transpose
    rules = [
        Require("format", "format_mode in ('ND', 'NZ')", "Leave it out."),
        Require("tokens", "tokens <= 1024", "Split the batch."),
    ]
    sizes, work = TransposeBatchMatMul.sizes, TransposeBatchMatMul.work
    torch = TorchCall(
        "_C_ascend::batch_matmul_transpose(Tensor tensor_a, Tensor tensor_b, Tensor(a!) tensor_c, "
        "str? format_mode=None, str? quant_mode=None) -> ()",
    )

    @property
    def inputs(self) -> Mapping[str, T]:
        matrices = "heads strips k 16" if self.format_mode == "NZ" else "heads k n"
        return {"tensorA": T("tokens heads k"), "tensorB": T(matrices, fill="k**-0.5")}

    def known_axes(self, shapes: Shapes) -> Sizes:
        b = shapes["tensorB"]
        return {"n": 16 * b[1]} if self.format_mode == "NZ" and len(b) == 4 else {}

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Mapping[str, Write]:
        y = products.per_head(call.data("tensorA"), call.bits("tensorB"), plan["n"])
        grid = y.shape[:2]
        return {"tensorC": written(y, row_taint(call, grid, tensorA=grid))}

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        return super().draw(rng, dtype, SimpleNamespace(**vars(size), strips=size.n // 16))
