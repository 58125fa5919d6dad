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


@_reference("npu::npu_gelu", tanh=lambda a: {"input": _half(40, spread=3), "approximate": "tanh"})
def _gelu(input, approximate):
    return torch.nn.functional.gelu(input, approximate=approximate)


@_reference(
    "npu::npu_geglu",
    exact=lambda a: {"input": _half(3, 4, 5, spread=3), "dim": 1, "approximate": 0},
    left=lambda a: {"input": _half(4, 5, spread=50), "dim": 0, "activate_left": True},
)
def _geglu(input, dim, approximate, activate_left):
    a, b = input.chunk(2, dim)
    a, b = (b, a) if activate_left else (a, b)
    return a * torch.nn.functional.gelu(b, approximate="tanh" if approximate else "none")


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


def _visible(query, key, own, seen, sparse_mode):
    """[all queries, all keys]: each key's position if the query sees it, and otherwise -1."""

    def spans(x, lengths):
        if x.ndim == 3:
            return map(range, [0, *lengths.tolist()], lengths.tolist())
        counts = [x.shape[1]] * len(x) if lengths is None else lengths.tolist()
        return (range(b * x.shape[1], b * x.shape[1] + n) for b, n in enumerate(counts))

    table = torch.full((query.shape[:-2].numel(), key.shape[:-2].numel()), -1)
    for rows, keys in zip(spans(query, own), spans(key, seen), strict=True):
        for later, row in enumerate(reversed(rows)):
            count = max(len(keys) - later, 0) if sparse_mode else len(keys)
            table[row, keys.start : keys.start + count] = torch.arange(count)
    return table


def _ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def _sparse(queries, keys, lists, *, own_value=False, **others):
    """A variant with these leading axes, in which every query has the same list."""
    key = _half(*keys, 1, 512)
    tensors = {"query": _half(*queries, 4, 512), "query_rope": _half(*queries, 4, 64), "key": key}
    tensors |= {"value": _half(*key.shape) if own_value else key.clone()}
    tensors |= {"key_rope": _half(*keys, 1, 64), "sparse_indices": lists.repeat(*queries, 1, 1)}
    return tensors | {"actual_seq_lengths_query": None, "actual_seq_lengths_kv": None} | others


@_reference(
    "npu::npu_sparse_flash_attention",
    no_value=lambda a: {"value": None},
    repeated=lambda a: _sparse((2, 3), (2, 9), _ints(8, 0, 0, 3, -1), sparse_mode=0),
    blocks=lambda a: _sparse(
        (1, 20), (1, 37), _ints(2, 0, -1), sparse_block_size=8, own_value=True
    ),
    ragged=lambda a: _sparse(
        *((3, 4), (3, 9), _ints(0, 1, 2)),
        actual_seq_lengths_query=_ints(4, 0, 2),
        actual_seq_lengths_kv=_ints(2, 9, 7),
    ),
    packed=lambda a: _sparse(
        *((7,), (150,), _ints(3, 60, 1)),
        layout_query="TND",
        layout_kv="TND",
        sparse_block_size=2,
        actual_seq_lengths_query=_ints(2, 2, 7),
        actual_seq_lengths_kv=_ints(9, 10, 150),
    ),
)
def _sparse_attention(
    query,
    key,
    value,
    sparse_indices,
    scale_value,
    actual_seq_lengths_query,
    actual_seq_lengths_kv,
    query_rope,
    key_rope,
    sparse_block_size,
    sparse_mode,
):
    """Dense attention, in which a key counts as often as it is listed."""
    positions = _visible(query, key, actual_seq_lengths_query, actual_seq_lengths_kv, sparse_mode)
    listed = (positions // sparse_block_size)[..., None] == sparse_indices.flatten(0, -3)
    counts = listed.sum(-1) * (positions >= 0)
    q, k = torch.cat([query, query_rope], -1), torch.cat([key, key_rope], -1)
    weights = (scale_value * q.flatten(0, -3) @ k.flatten(0, -2).T).exp() * counts[:, None]
    total = weights.sum(-1, keepdim=True)
    out = weights / (total + (total == 0)) @ (key if value is None else value).flatten(0, -2)
    return out.view(query.shape)


def _indexed(queries, keys, **others):
    tensors = {"query": _half(*queries, 3, 128), "key": _half(*keys, 1, 128)}
    tensors |= {"weights": torch.randn(*queries, 3), "sparse_mode": 3}
    return tensors | {"actual_seq_lengths_query": None, "actual_seq_lengths_key": None} | others


@_reference(
    "npu::npu_lightning_indexer",
    few_keys=lambda a: _indexed((2, 20), (2, 18), sparse_count=256),
    packed=lambda a: _indexed(
        *((7,), (150,)),
        layout_query="TND",
        layout_key="TND",
        sparse_count=8,
        actual_seq_lengths_query=_ints(2, 2, 7),
        actual_seq_lengths_key=_ints(5, 10, 150),
    ),
)
def _indexer(
    query, key, weights, actual_seq_lengths_query, actual_seq_lengths_key, sparse_count, sparse_mode
):
    positions = _visible(query, key, actual_seq_lengths_query, actual_seq_lengths_key, sparse_mode)
    terms = (query.flatten(0, -3) @ key.flatten(0, -2).T).relu()
    scores = (
        (weights.flatten(0, -2)[..., None] * terms).sum(1).masked_fill(positions < 0, -torch.inf)
    )
    scores = torch.nn.functional.pad(scores, (0, sparse_count), value=-torch.inf)
    best = scores.sort(descending=True, stable=True).values[:, :sparse_count]
    return best.view(*query.shape[:-2], 1, sparse_count)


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
    very_low=lambda a: {"x": a["x"].float() - 46, "bias": None},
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
