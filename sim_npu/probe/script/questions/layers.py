"""Questions on norms, rotary embedding, quantisation and sampling."""

from __future__ import annotations

from typing import Any

from sim_npu.probe.script.asking import (
    control,
    full,
    ones,
    question,
    tensor,
    torch,
    torch_npu,
    zeros,
)


@question("wrapper.second-rotary-table", harmless=2)
def second_table() -> Any:
    """`_npu_rotary_embedding` keeps the first table that it sees.

    A draft model with a table of its own would be wrong in silence. The answer is the table's
    number.
    """

    def rotate(gain: int) -> Any:
        query, table = ones(1, 128), tensor([[gain] * 64 + [0] * 64])
        positions = tensor([0], "int64")
        torch_npu._npu_rotary_embedding(positions, query, zeros(1, 128), 128, table, True)
        return query.cpu()[0, 0].item()

    with control():
        rotate(1)
    return rotate(2)


@question("rotary-mul.broadcast")
def shared_angles() -> Any:
    """`npu_rotary_mul` refuses tables that are broadcast over the tokens."""

    def rotate(rows: int) -> Any:
        tables = ones(1, rows, 1, 128), zeros(1, rows, 1, 128)
        return torch_npu.npu_rotary_mul(ones(2, 4, 2, 128), *tables).cpu().flatten()[-1].item()

    with control():
        rotate(4)
    return rotate(1)


@question("AddRmsNorm", within=1e-4)
def residual_rounding() -> Any:
    """`npu_add_rms_norm` normalises the sum before it is rounded.

    The reciprocal root is then 0.99951, and otherwise 1.
    """

    def reciprocal_root(dtype: str) -> Any:
        x, residual = ones(1, 64, dtype=dtype), full((1, 64), 2**-11, dtype)
        return torch_npu.npu_add_rms_norm(x, residual, ones(64, dtype=dtype), 0.0)[1].item()

    return {dtype: reciprocal_root(dtype) for dtype in ("float16", "bfloat16")}


@question("wrapper.host-operand", within=0.01, risky=True)
def geglu_on_host() -> Any:
    """`npu_geglu` takes a CPU tensor, as diffusers gives it for a model on the CPU."""
    with control():
        torch_npu.npu_geglu(ones(2, 64, dtype="float32"))
    return torch_npu.npu_geglu(torch.ones(2, 64))[0].cpu()[0, 0].item()


@question("DynamicQuant", within=1e-6)
def zero_row() -> Any:
    """A row of zeros is quantised to zeros with the scale 0, and halves round to even."""
    y, scale = torch_npu.npu_dynamic_quant(tensor([[0.0] * 32, [127, 0.5, 1.5, 2.5] * 8]))
    return {"rows": y.cpu()[:, :4].tolist(), "scales": scale.tolist()}


@question("TransQuantParam")
def packed_scale() -> Any:
    """Packing clears a scale's low 13 bits, sets bit 46, and holds the offset in bits 37 to 45."""
    scale, offset = tensor([1.2345678], "float32"), tensor([-3.0], "float32")
    return hex(torch_npu.npu_trans_quant_param(scale, offset).item())


@question("quant-matmul.scale-dtype")
def half_scale() -> Any:
    """An int8 product refuses a float16 scale."""

    def product(dtype: str) -> Any:
        x, weight = ones(16, 64, dtype="int8"), ones(64, 32, dtype="int8")
        options = {"pertoken_scale": ones(16, dtype="float32"), "output_dtype": torch.float16}
        y = torch_npu.npu_quant_matmul(x, weight, ones(32, dtype=dtype), **options)
        return y.cpu()[0, 0].item()

    with control():
        product("float32")
    return product("float16")


@question("WeightQuantBatchMatmul", within=0.01)
def weight_rounding() -> Any:
    """W8A16 adds the offset, and rounds the weight to half precision before the product.

    Rounding gives 0, and float32 arithmetic 0.0625.
    """
    x, weight = tensor([[1, -1] * 16]), tensor([[1] * 32, [0] * 32] * 16, "int8")
    y = torch_npu.npu_weight_quant_batchmatmul(x, weight, full([32], 2**-8), full([32], 2048))
    return y.cpu()[0, 0].item()


@question("TopKTopP")
def large_k() -> Any:
    """Top-k takes a k above 1024, as vLLM passes, and logits that tie with the k-th survive."""

    def survivors(k: int) -> Any:
        logits = tensor([[index // 2 for index in range(4096)]], "float32")
        kept = torch_npu.npu_top_k_top_p(logits, None, tensor([k], "int32"))
        return kept.cpu().isfinite().sum().item()

    with control():
        survivors(2)
    return survivors(2001)


@question("format.not-allowed")
def nz_by_default() -> Any:
    """A cast to NZ (29) leaves a tensor ND (2) until `allow_internal_format` is set."""
    cast = torch_npu.npu_format_cast(zeros(2, 64, 64, dtype="int8"), 29)
    return int(torch_npu.get_npu_format(cast))


@question("calls.md: A tensor's format tag")
def nz_tag() -> Any:
    """The NZ tag survives `.data =` and cloning a slice, as every W8A8 weight needs."""
    torch.npu.config.allow_internal_format = True
    weight = torch.nn.Parameter(zeros(1, dtype="int8"), requires_grad=False)
    weight.data = torch_npu.npu_format_cast(zeros(2, 64, 64, dtype="int8"), 29)
    return [int(torch_npu.get_npu_format(each)) for each in (weight, weight[1].clone())]
