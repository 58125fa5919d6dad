"""Questions on attention and its caches."""

from __future__ import annotations

from typing import Any

from sim_npu.probe.script.asking import (
    NAN,
    control,
    first,
    ones,
    question,
    ramp,
    tensor,
    torch,
    torch_npu,
    written_rows,
    zeros,
)


def triangle(size: int = 2048) -> Any:
    return torch.ones(size, size, dtype=torch.int8).triu(1).npu()


def fused(query: Any, key: Any, value: Any, **options: Any) -> Any:
    return torch_npu.npu_fused_infer_attention_score(
        query, key, value, num_heads=1, input_layout="TND", **options
    )


def mean_position(**options: Any) -> list[float]:
    """For each of eight queries, the mean of the positions that it sees."""
    x = zeros(8, 1, 128)
    out, _ = fused(x, x, ramp(8, 128), actual_seq_lengths=[8], actual_seq_lengths_kv=[8], **options)
    return out.cpu()[:, 0, 0].tolist()


def paged(values: Any, lengths: list[int], **options: Any) -> Any:
    """One query and one page for each request. The pages hold both keys and values."""
    count = len(lengths)
    return fused(
        zeros(count, 1, 128),
        values,
        values.clone(),
        block_size=128,
        block_table=tensor([[page] for page in range(count)], "int32"),
        actual_seq_lengths=list(range(1, count + 1)),
        actual_seq_lengths_kv=lengths,
        **options,
    )


def sparse(query: Any, keys: Any, selected: list[int], **options: Any) -> Any:
    ids = tensor([[[selected + [-1] * (2048 - len(selected))]]], "int32")
    rope = {"query_rope": zeros(1, 1, 16, 64), "key_rope": zeros(1, 8, 1, 64)}
    return first(
        torch_npu.npu_sparse_flash_attention(
            query, keys, keys, ids, 1.0, attention_mode=2, **rope, **options
        )
    )


@question("FusedInferAttentionScore", within=0.05)
def window() -> Any:
    """A sliding window of `pre_tokens=W` holds W + 1 keys.

    Every sliding-window model depends on it. The answer is 5 for W + 1 keys, and 5.5 for W.
    """
    with control():
        mean_position(atten_mask=triangle(), sparse_mode=3)
    return mean_position(atten_mask=triangle(), sparse_mode=4, pre_tokens=4, next_tokens=0)[7]


@question("fused-attention.mask-content", within=0.05, harmless=0)
def mask_contents() -> Any:
    """Sparse mode 3 reads its mask, so one that is not the triangle spoils the result.

    The first query gives 0 if attention is causal whatever the mask holds.
    """
    with control():
        mean_position(atten_mask=triangle(), sparse_mode=3)
    return mean_position(atten_mask=zeros(2048, 2048, dtype="int8"), sparse_mode=3)[0]


@question("FusedInferAttentionScore", within=0.02)
def sink() -> Any:
    """A sink is an unscaled logit, and the log-sum-exp includes it.

    Merging partial results depends on it. The log-sum-exp is 1.313 with the sink, and 0 without.
    """

    def attend(**options: Any) -> Any:
        x = zeros(1, 1, 128, dtype="bfloat16")  # As gpt-oss, which sinks were added for.
        options.update(num_query_heads=1, actual_seq_qlen=[1], actual_seq_kvlen=[1])
        return torch_npu.npu_fused_infer_attention_score_v2(
            x, x, x + 1, input_layout="TND", softmax_scale=0.1, return_softmax_lse=True, **options
        )

    with control():
        attend()
    out, lse = attend(learnable_sink=tensor([1.0], "bfloat16"))
    return {"out": out.cpu()[0, 0, 0].item(), "lse": lse.item()}


@question("FusedInferAttentionScore", within=0.02)
def empty_request() -> Any:
    """A request without keys gives 0, and a log-sum-exp of +inf.

    Graphs pad their batches with such requests, and context parallelism merges them.
    """
    with control():
        paged(ones(2, 128, 128), [3, 3], softmax_lse_flag=True)
    out, lse = paged(ones(2, 128, 128), [3, 0], softmax_lse_flag=True)
    return {"out": out.cpu()[:, 0, 0].tolist(), "lse": lse.cpu().flatten().tolist()}


@question("memory.poisoned-key", within=0.02)
def stale_tail() -> Any:
    """NaN in a page, beyond the request's length, does not reach the result.

    If it does, every cache that `torch.empty` makes is unsafe.
    """
    with control():
        paged(ones(1, 128, 128), [3])
    out, _ = paged(tensor([[[1.0] * 128] * 3 + [[NAN] * 128] * 125]), [3])
    return out.cpu()[0, 0, 0].item()


@question("FlashAttentionScore", within=0.02, risky=True)
def switched_off_rows() -> Any:
    """Training attention leaves the rows after its last total unwritten."""
    x = ones(8, 1, 128)

    def attend(totals: list[int]) -> Any:
        lengths = {"actual_seq_qlen": totals, "actual_seq_kvlen": totals}
        return torch_npu.npu_fusion_attention(x, x, x, 1, "TND", **lengths)[0]

    with control():
        attend([4, 8])
    return written_rows(lambda: attend([4, 0]))


@question("SelfAttention", within=0.25)
def unaligned_prefix() -> Any:
    """`_npu_flash_attention_qlens` takes a cached prefix that is no multiple of 128.

    Each of four queries gives the mean of the positions that it sees.
    """

    def attend(prefix: int) -> Any:
        out = zeros(4, 1, 128)
        torch_npu._npu_flash_attention_qlens(
            query=zeros(4, 1, 128),
            key_cache=zeros(2, 128, 1, 128),
            value_cache=ramp(256, 128).view(2, 128, 1, 128),
            block_table=tensor([[0, 1]], "int32"),
            mask=torch.full((128, 128), -float("inf")).triu(1).half().npu(),
            seq_len=torch.tensor([4], dtype=torch.int32),
            context_lens=torch.tensor([prefix + 4], dtype=torch.int32),
            num_kv_heads=1,
            num_heads=1,
            scale_value=0.1,
            out=out,
        )
        return out.cpu()[:, 0, 0].tolist()

    with control():
        attend(128)
    return attend(133)


@question("cache.slot-range", risky=True)
def padded_slot() -> Any:
    """A cache write skips a slot of -1, with which vLLM pads the batches of its graphs."""

    def write(slots: list[int]) -> Any:
        keys, values, new = zeros(1, 128, 1, 128), zeros(1, 128, 1, 128), ones(2, 1, 128)
        torch_npu._npu_reshape_and_cache(new, new.clone(), keys, values, tensor(slots, "int32"))
        return keys.cpu()[0, :, 0, 0].nonzero().flatten().tolist()

    with control():
        write([5, 6])
    return write([5, -1])


@question("LightningIndexer")
def indexer_ties() -> Any:
    """The indexer puts the lower position first among equal scores, which its ReLU makes common."""
    query, keys, weights = zeros(1, 1, 64, 128), zeros(1, 4096, 1, 128), ones(1, 1, 64)
    ids = first(torch_npu.npu_lightning_indexer(query, keys, weights, sparse_count=2048))
    return ids.cpu().flatten()[[0, 1, 2, -1]].tolist()


@question("sparse-attention.after-end", within=0.05, harmless=4, risky=True)
def sparse_gap() -> Any:
    """Sparse attention takes a position that follows a -1, but cannot be trusted to use it.

    Stopping at the -1 gives 2, and skipping it gives 4.
    """
    query, keys = zeros(1, 1, 16, 512), ramp(8, 512)[None]
    with control():
        sparse(query, keys, [2, 6])
    return sparse(query, keys, [2, -1, 6]).cpu().flatten()[0].item()


@question("SparseFlashAttention", within=0.2, risky=True)
def sparse_backward() -> Any:
    """Sparse attention has a backward pass even if its softmax statistics were not asked for."""

    def gradient(statistics: bool) -> Any:
        keys = ramp(8, 512)[None].requires_grad_()
        sparse(zeros(1, 1, 16, 512), keys, [2, 6], return_softmax_lse=statistics).sum().backward()
        return keys.grad.cpu()[0, :, 0, 0].tolist()

    with control():
        gradient(True)
    return gradient(False)
