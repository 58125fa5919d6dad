"""Each call that has a backward pass, in plain PyTorch, which differentiates it in float64.

A reference gets those of the call's arguments that it names, and gives the first floating-point
result. It is tried on the call's sample, and on each variant: a function from the sample's
arguments, on the CPU, to those that replace them.
"""

import torch

REFERENCES = {}
"""By overload: the function, and its variants by name."""


def _reference(*names, **variants):
    def decorate(function):
        REFERENCES.update(dict.fromkeys(names, (function, {"sample": lambda a: {}} | variants)))
        return function

    return decorate


def _half(*shape, spread=1):
    return (spread * torch.randn(shape)).half()


@_reference(
    "npu::fast_gelu",
    "npu::npu_fast_gelu",
    vector=lambda a: {"input": _half(40, spread=1000)},
)
def _fast_gelu(input):
    return input * torch.sigmoid(1.702 * input)


@_reference("npu::npu_swiglu", middle=lambda a: {"input": _half(3, 4, 5, spread=50), "dim": 1})
def _swiglu(input, dim):
    a, b = input.chunk(2, dim)
    return torch.nn.functional.silu(a) * b


@_reference(
    "npu::npu_rms_norm",
    tiles=lambda a: {"input": _half(3, 350, 2, 4), "gamma": torch.randn(2, 4), "epsilon": 0.0},
)
def _rms_norm(input, gamma, epsilon):
    return torch.nn.functional.rms_norm(input, gamma.shape, gamma, epsilon)


@_reference(
    "npu::npu_rotary_mul",
    interleave=lambda a: {"rotary_mode": "interleave"},
    heads_first=lambda a: (
        {"input": _half(2, 3, 5, 64), "r1": _half(1, 1, 5, 64), "r2": _half(1, 1, 5, 64)}
    ),
)
def _rotary_mul(input, r1, r2, rotary_mode):
    if rotary_mode == "half":
        a, b = input.chunk(2, -1)
        return input * r1 + torch.cat([-b, a], -1) * r2
    return input * r1 + torch.stack([-input[..., 1::2], input[..., ::2]], -1).flatten(-2) * r2


@_reference("npu::npu_format_cast", "npu::_npu_format_cast", "npu::npu_format_cast_.acl_format")
def _format_cast(input):
    return input


@_reference("npu::npu_fusion_attention")
def _fusion_attention(query, key, value, sink, scale):
    """In BSND, with the last query beside the last key."""
    (_, rows, heads, _), keys = query.shape, key.shape[1]
    key, value = (x.repeat_interleave(heads // x.shape[2], 2) for x in (key, value))
    scores = scale * torch.einsum("bqhd,bkhd->bhqk", query, key)
    scores = scores.masked_fill(torch.ones(rows, keys).triu(keys - rows + 1) > 0, -torch.inf)
    scores = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1)[..., :-1], value)


@_reference(
    "npu::npu_moe_token_permute",
    first_rows=lambda a: {"num_out_tokens": 7},
    dropped=lambda a: {"num_out_tokens": -3},
    more_than_all=lambda a: {"num_out_tokens": 99},
    one_choice=lambda a: {"indices": a["indices"][:, 0].long()},
)
def _permute(tokens, indices, num_out_tokens):
    pairs = tokens.repeat_interleave(indices.numel() // len(tokens), 0)
    return pairs[indices.flatten().argsort(stable=True)][: num_out_tokens or None]


@_reference(
    "npu::npu_moe_token_unpermute",
    shuffled=lambda a: {"sorted_indices": torch.randperm(12).int(), "probs": torch.rand(6, 2)},
    unweighted=lambda a: {"probs": None},
    zero_weights=lambda a: {"probs": a["probs"].relu()},
    dropped=lambda a: {"permuted_tokens": a["permuted_tokens"][:7]},
)
def _unpermute(permuted_tokens, sorted_indices, probs):
    chosen = sorted_indices[:, None] == torch.arange(len(permuted_tokens))
    terms = chosen.double() @ permuted_tokens
    if probs is None:
        return terms
    return torch.einsum("tk,tkd->td", probs, terms.unflatten(0, probs.shape))


@_reference(
    "npu::npu_moe_gating_top_k",
    softmax=lambda a: {"norm_type": 0, "group_select_mode": 0, "out_flag": True},
    renormalised=lambda a: {"norm_type": 0, "renorm": 1, "k_group": 4, "bias": None, "eps": 0.1},
)
def _gating(
    x,
    k,
    bias,
    k_group,
    group_count,
    group_select_mode,
    renorm,
    norm_type,
    routed_scaling_factor,
    eps,
):
    p = x.sigmoid() if norm_type else x.softmax(1)
    rank = (p if bias is None else p + bias).unflatten(1, (group_count, -1))
    scores = rank.topk(1 + group_select_mode).values.sum(2)
    dropped = scores < scores.topk(k_group).values[:, -1:]
    y = p.gather(1, rank.masked_fill(dropped[..., None], -torch.inf).flatten(1).topk(k).indices)
    return routed_scaling_factor * (y / (y.sum(1, True) + eps) if norm_type or renorm else y)
