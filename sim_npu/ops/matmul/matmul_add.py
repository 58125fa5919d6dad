"""A product that is accumulated in float32, as gradients of weights are."""

from sim_npu.kernels import matmul as kernels
from sim_npu.ops.define import T, TorchCall, Whole, Work, register
from sim_npu.reference import matmul as reference


@register
class MatmulAddFp32(Whole):
    """Adds `xᵀ @ weight` to the float32 matrix `c`, in place."""

    inputs = {
        "x": T("k m", fix="Pass x and weight with the summed axis first."),
        "weight": T("k n"),
        "c": T("m n", "float"),
    }
    outputs = {"cOut": T("m n", in_place="c")}
    kernel, oracle = kernels.matmul_add, reference.matmul_add
    sizes = {"k": 8, "m": 16, "n": 32}
    work = Work(kind="matmul", cube="2 * k * m * n")
    torch = TorchCall("atb::_npu_matmul_add_fp32(Tensor x, Tensor weight, Tensor(a!) C) -> ()")
