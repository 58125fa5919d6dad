"""`npu_fusion_attention`, whose results are not all the operator's."""

from dataclasses import fields
from types import SimpleNamespace
from typing import Any

import torch

from sim_npu.ops.attention.flash import FlashAttentionScore
from sim_npu.torch_backend.calls import bridge, gradients
from sim_npu.torch_backend.calls.autograd import Backward
from sim_npu.torch_backend.calls.overloads import define

_CALL = "npu_fusion_attention"


def _launch(a: SimpleNamespace) -> tuple[FlashAttentionScore, list[Any]]:
    bridge.unsupported(_CALL, a, pse=None, padding_mask=None, prefix=None, dropout_mask=None)
    options = {field.name: vars(a)[field.name] for field in fields(FlashAttentionScore)}
    options["input_layout"] = a.input_layout.upper()
    options["head_num"] = int(a.head_num)
    lengths = [a.actual_seq_qlen, a.actual_seq_kvlen] * (options["input_layout"] == "TND")
    inputs = [a.query, a.key, a.value, a.atten_mask, a.sink, *lengths]
    return bridge.made(FlashAttentionScore, **options), inputs


def _gradients(a: SimpleNamespace) -> list[torch.Tensor]:
    return gradients.pull_back(*_launch(a), a.grads, _BACKWARD.sources(vars(a)))


_BACKWARD = Backward(("query", "key", "value", "sink"), _gradients)


@define(
    "npu",
    f"{_CALL}(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, "
    "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., "
    "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, "
    "int inner_precise=0, int[]? prefix=None, SymInt[]? actual_seq_qlen=None, "
    "SymInt[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, "
    "bool sync=False, str softmax_layout='', Tensor? sink=None, Tensor? dropout_mask=None, "
    "int seed=0, int offset=0) -> (Tensor, Tensor, Tensor, Tensor, SymInt, SymInt, SymInt)",
    backward=_BACKWARD,
)
def _fusion_attention(a: SimpleNamespace) -> tuple[Any, ...]:
    """Attention for training, MHA or GQA.

    The integers serve dropout.
    """
    return *bridge.launch(*_launch(a), aclnn=True), a.query.new_empty(0), 0, 0, 0
