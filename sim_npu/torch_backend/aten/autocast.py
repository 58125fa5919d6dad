"""`torch.autocast("npu")`: which operators run in the low type, and which in float32."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from sim_npu.torch_backend.aten.refusals import UNSAFE_AUTOCAST
from sim_npu.torch_backend.internals import private, profiling
from sim_npu.torch_backend.tensors import memory
from sim_npu.verdict.callers import caller

_KEY = "AutocastPrivateUse1"
_LOW = """
    addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d conv_transpose3d convolution einsum gru_cell linalg_multi_dot linear lstm_cell
    matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""
_FLOAT32 = """
    acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity
    cumprod cumsum dist erfinv exp expm1 frobenius_norm group_norm hinge_embedding_loss huber_loss
    kl_div l1_loss layer_norm linalg_matrix_norm linalg_vector_norm log log10 log1p log2
    log_softmax logsumexp margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
    native_layer_norm nll_loss nll_loss2d norm nuclear_norm pdist poisson_nll_loss pow prod
    reciprocal renorm rsqrt sinh smooth_l1_loss soft_margin_loss softmax softplus sum tan
    triplet_margin_loss
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot"
_POLICIES: dict[str, Callable[[list[torch.Tensor]], torch.dtype]] = {
    _LOW: lambda _: torch.get_autocast_dtype("npu"),
    _FLOAT32: lambda _: torch.float32,
    _WIDEST: lambda tensors: functools.reduce(torch.promote_types, (x.dtype for x in tensors)),
}


def _is_eligible(value: Any) -> bool:
    return memory.on_npu(value) and value.is_floating_point() and value.dtype != torch.float64


def _kernel(op: Any, policy: Callable[[Any], torch.dtype], kept: tuple[str, ...] = ()) -> Any:
    names = [each.name for each in private.schema_of(op).arguments]

    @private.untraced
    def kernel(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        tensors = [*filter(_is_eligible, private.tree_leaves(given))]

        def cast(name: str, value: Any) -> Any:
            if name in kept or given.get("dtype") is not None:
                return value
            return private.tree_map(
                lambda x: x.to(policy(tensors)) if _is_eligible(x) else x, value
            )

        with private.without_autocast():
            return op(*map(cast, names, args), **{k: cast(k, x) for k, x in kwargs.items()})

    return kernel


@private.untraced
def _refuse_cross_entropy(*_: Any, **__: Any) -> NoReturn:
    raise UNSAFE_AUTOCAST.error(f"binary_cross_entropy at {caller()} is unsafe to autocast")


def _overloads(names: str) -> Iterator[Any]:
    """Those that autocast covers on CUDA: none that writes in place."""
    for packet in (getattr(torch.ops.aten, name) for name in names.split()):
        each = (getattr(packet, overload) for overload in packet.overloads())
        yield from filter(private.is_autocast_on_cuda, each)


def register() -> list[torch.library.Library]:
    """The libraries must be kept: dropping one removes its kernels."""
    aten, own, rest = (torch.library.Library(name, "IMPL") for name in ("aten", "npu", "_"))
    rest.fallback(torch.library.fallthrough_kernel, _KEY)
    for names, policy in _POLICIES.items():
        for op in _overloads(names):
            aten.impl(op, profiling.kernel(_kernel(op, policy)), _KEY)
    aten.impl("binary_cross_entropy", _refuse_cross_entropy, _KEY)
    attention = torch.ops.npu.npu_fusion_attention.default
    own.impl(attention, profiling.kernel(_kernel(attention, _POLICIES[_LOW], kept=("sink",))), _KEY)
    return [aten, own, rest]
