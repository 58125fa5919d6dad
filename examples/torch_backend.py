"""One DeepSeek MLA layer, written as serving frameworks write their Ascend back ends.

It imports only `torch` and `torch_npu`, and comes in two styles: on the ATB wrappers, and on fused
infer attention. Run it with

    sim-npu exec examples/torch_backend.py
"""

import itertools
from dataclasses import dataclass

import torch
import torch_npu
from torch import nn

LATENT, ROPE, NOPE, VALUE, PAGE = 512, 64, 128, 128, 128


@dataclass
class Request:
    pages: list[int]
    cached: int  # Tokens already in the cache.
    new: int = 1


class Batch:
    """A step's metadata, in buffers that keep their addresses so that a graph can replay on them.

    Rows beyond the requests are padding, with slot -1 and length 0.
    """

    def __init__(self, tokens, requests, max_pages):
        self._host = [
            torch.zeros(tokens, dtype=torch.int64, pin_memory=True),
            torch.zeros(tokens, dtype=torch.int32, pin_memory=True),
            torch.zeros(requests, max_pages, dtype=torch.int32, pin_memory=True),
        ]
        self._device = [torch.empty_like(host, device="npu") for host in self._host]
        self.positions, self.slots, self.table = self._device

    @classmethod
    def of(cls, requests):
        tokens, pages = sum(r.new for r in requests), max(len(r.pages) for r in requests)
        return cls(tokens, len(requests), pages).fill(requests)

    def fill(self, requests):
        positions, slots, table = (host.numpy() for host in self._host)
        positions[:], slots[:], table[:] = 0, -1, 0
        tokens = ((r, p) for r in requests for p in range(r.cached, r.cached + r.new))
        for row, (request, position) in enumerate(tokens):
            positions[row] = position
            slots[row] = request.pages[position // PAGE] * PAGE + position % PAGE
        for row, request in enumerate(requests):
            table[row, : len(request.pages)] = request.pages
        for device, host in zip(self._device, self._host, strict=True):
            device.copy_(host, non_blocking=True)
        self.cached, self.new = [r.cached for r in requests], [r.new for r in requests]
        self.lengths = [r.cached + r.new for r in requests] + [0] * (len(table) - len(requests))
        return self


class RMSNorm(nn.RMSNorm):
    def forward(self, x):
        return torch_npu.npu_rms_norm(x, self.weight, self.eps)[0]


class Attention(nn.Module):
    """What both styles share. Parameters are named as in a Hugging Face checkpoint."""

    def __init__(self, hidden_size, q_lora_rank, heads, scale):
        super().__init__()
        self.hidden_size, self.heads, self.scale = hidden_size, heads, scale
        self.q_a_proj = nn.Linear(hidden_size, q_lora_rank, bias=False)
        self.q_a_layernorm = RMSNorm(q_lora_rank, eps=1e-6)
        self.q_b_proj = nn.Linear(q_lora_rank, heads * (NOPE + ROPE), bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(hidden_size, LATENT + ROPE, bias=False)
        self.kv_a_layernorm = RMSNorm(LATENT, eps=1e-6)
        self.kv_b_proj = nn.Linear(LATENT, heads * (NOPE + VALUE), bias=False)
        self.o_proj = nn.Linear(heads * VALUE, hidden_size, bias=False)
        self.requires_grad_(False)

    def prepare(self, cos, sin, pages):
        """Once the weights are on the device. `cos` and `sin` are [positions, 64]."""
        up = self.kv_b_proj.weight.view(self.heads, NOPE + VALUE, LATENT)
        self.key_up = up[:, :NOPE].contiguous()
        self.value_up = up[:, NOPE:].transpose(1, 2).contiguous()
        self.cos, self.sin = cos.to(up), sin.to(up)
        self.kv_cache = up.new_empty(pages, PAGE, 1, LATENT)
        self.rope_cache = up.new_empty(pages, PAGE, 1, ROPE)
        self.mask = self.causal_mask(up.dtype).npu()
        return self

    def _project(self, hidden, batch):
        """Caches the tokens. Returns their queries and keys, each without and with position."""
        cos, sin = self.cos[batch.positions], self.sin[batch.positions]
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden)))
        q_nope, q_rope = q.view(-1, self.heads, NOPE + ROPE).split([NOPE, ROPE], -1)
        keys = self.write_cache(self.kv_a_proj_with_mqa(hidden), cos, sin, batch.slots)
        return q_nope, self.rotate(q_rope, cos, sin), *keys

    def _expand(self, latent, k_rope):
        """Keys, rotary keys and values for each head."""
        expanded = self.kv_b_proj(latent).view(-1, self.heads, NOPE + VALUE)
        k_nope, value = expanded.split([NOPE, VALUE], -1)
        k_rope = k_rope.view(-1, 1, ROPE).expand(-1, self.heads, -1)
        return k_nope.contiguous(), k_rope.contiguous(), value.contiguous()

    def prefill(self, hidden, batch):
        q_nope, q_rope, *keys = self._project(hidden, batch)
        out, lse = self.attend_new(q_nope, q_rope, *self._expand(*keys), batch)
        if any(batch.cached):
            prefix = [hidden.new_empty(sum(batch.cached), 1, width) for width in (LATENT, ROPE)]
            lengths = torch.tensor(batch.cached, dtype=torch.int32, device="npu")
            self.read_cache(batch.table, lengths, *prefix)
            out = self.attend_prefix(q_nope, q_rope, *self._expand(*prefix), batch, out, lse)
        return self.o_proj(out.flatten(1))

    def decode(self, hidden, batch, launch=lambda attend, lengths: attend(lengths)):
        """`launch` lets a graph put the one call that takes host lengths in a task group."""
        q_nope, q_rope, *_ = self._project(hidden, batch)
        q = torch.bmm(q_nope.transpose(0, 1), self.key_up).transpose(0, 1).contiguous()
        attend, out = self.paged_attention(q, q_rope, batch)
        launch(attend, batch.lengths)
        return self.o_proj(self.project_values(out).flatten(1))


class AtbAttention(Attention):
    def causal_mask(self, dtype):
        hidden = float("-inf") if dtype == torch.float16 else 1
        return torch.full((512, 512), hidden, dtype=dtype).triu(1)

    def rotate(self, x, cos, sin):
        even, odd = x[..., ::2], x[..., 1::2]
        return (
            torch.cat([even, odd], -1) * cos[:, None] + torch.cat([-odd, even], -1) * sin[:, None]
        )

    def write_cache(self, kv, cos, sin, slots):
        latent, k_rope = kv.unsqueeze(1).split([LATENT, ROPE], -1)
        latent, k_rope = self.kv_a_layernorm(latent), self.rotate(k_rope, cos, sin)
        torch_npu._npu_reshape_and_cache(latent, k_rope, self.kv_cache, self.rope_cache, slots)
        return latent, k_rope

    def read_cache(self, table, lengths, latent, k_rope):
        torch_npu.atb.npu_paged_cache_load(
            self.kv_cache,
            self.rope_cache,
            table,
            lengths,
            seq_starts=torch.zeros_like(lengths),
            key=latent,
            value=k_rope,
        )

    def _ring(self, tensors, lengths, **keywords):
        seqlen = torch.tensor(lengths, dtype=torch.int32)
        return torch_npu.atb.npu_ring_mla(
            *tensors, self.mask, seqlen, self.heads, self.heads, qk_scale=self.scale, **keywords
        )

    def attend_new(self, q_nope, q_rope, k_nope, k_rope, value, batch):
        tensors = q_nope, q_rope, k_nope, k_rope, value
        return self._ring(tensors, batch.new, mask_type="mask_type_triu")

    def attend_prefix(self, q_nope, q_rope, k_nope, k_rope, value, batch, out, lse):
        self._ring(
            (q_nope, q_rope, k_nope, k_rope, value),
            [batch.new, batch.cached],
            calc_type="calc_type_default",
            pre_out=out,
            prev_lse=lse,
            output=out,
            softmax_lse=lse,
        )
        return out

    def paged_attention(self, q, q_rope, batch):
        out = torch.empty_like(q)

        def attend(lengths):
            torch_npu.atb.npu_multi_head_latent_attention(
                *(q, q_rope, self.kv_cache, self.rope_cache, batch.table, lengths),
                q_headnum=self.heads,
                qk_scale=self.scale,
                kv_headnum=1,
                output=out,
            )

        return attend, out

    def project_values(self, out):
        return torch.bmm(out.transpose(0, 1), self.value_up).transpose(0, 1)


class FusedAttention(Attention):
    def causal_mask(self, dtype):
        return torch.ones(2048, 2048, dtype=torch.int8).triu(1)

    def rotate(self, x, cos, sin):
        cos, sin = cos.view(-1, 1, 1, ROPE), sin.view(-1, 1, 1, ROPE)
        return torch_npu.npu_interleave_rope(x.unsqueeze(2), cos, sin).squeeze(2)

    def write_cache(self, kv, cos, sin, slots):
        *_, k_rope, latent = torch_npu.npu_kv_rmsnorm_rope_cache(
            kv.view(-1, 1, 1, LATENT + ROPE),
            self.kv_a_layernorm.weight,
            cos.view(-1, 1, 1, ROPE),
            sin.view(-1, 1, 1, ROPE),
            slots.long(),
            self.rope_cache,
            self.kv_cache,
            epsilon=self.kv_a_layernorm.eps,
            cache_mode="PA",
            is_output_kv=True,
        )
        return latent, k_rope

    def read_cache(self, table, lengths, latent, k_rope):
        torch_npu.npu_gather_pa_kv_cache(
            self.kv_cache, self.rope_cache, table, lengths, latent, k_rope
        )

    def _packed(self, q_nope, q_rope, k_nope, k_rope, value, q_lengths, kv_lengths, **keywords):
        return torch_npu.npu_fused_infer_attention_score(
            *(q_nope, k_nope, value),
            query_rope=q_rope,
            key_rope=k_rope,
            num_heads=self.heads,
            input_layout="TND",
            scale=self.scale,
            actual_seq_lengths=list(itertools.accumulate(q_lengths)),
            actual_seq_lengths_kv=list(itertools.accumulate(kv_lengths)),
            softmax_lse_flag=True,
            **keywords,
        )

    def attend_new(self, q_nope, q_rope, k_nope, k_rope, value, batch):
        tensors = q_nope, q_rope, k_nope, k_rope, value
        return self._packed(*tensors, batch.new, batch.new, atten_mask=self.mask, sparse_mode=3)

    def attend_prefix(self, q_nope, q_rope, k_nope, k_rope, value, batch, out, lse):
        old, old_lse = self._packed(q_nope, q_rope, k_nope, k_rope, value, batch.new, batch.cached)
        parts = [part.float().view(-1, VALUE) for part in (out, old)]
        merged, _ = torch_npu.npu_attention_update([lse.view(-1), old_lse.view(-1)], parts, 0)
        return merged.view_as(out).to(out.dtype)

    def paged_attention(self, q, q_rope, batch):
        out, lse = q.new_empty(self.heads, len(q), 1, LATENT), q.new_empty(1)
        kv = self.kv_cache.view(-1, 1, PAGE, LATENT)

        def attend(lengths):
            torch_npu.npu_fused_infer_attention_score_v2.out(
                *(q.unsqueeze(2), kv, kv),
                query_rope=q_rope.unsqueeze(2),
                key_rope=self.rope_cache.view(-1, 1, PAGE, ROPE),
                num_query_heads=self.heads,
                num_key_value_heads=1,
                input_layout="BNSD_NBSD",
                softmax_scale=self.scale,
                block_table=batch.table,
                block_size=PAGE,
                actual_seq_kvlen=lengths,
                out=[out, lse],
            )

        return attend, out.squeeze(2)

    def project_values(self, out):
        return torch_npu.npu_transpose_batchmatmul(out, self.value_up, perm_y=(1, 0, 2))


class DecodeGraph:
    """A decode step captured once for `size` rows, and replayed for any batch that fits."""

    def __init__(self, layer, size, max_pages):
        self.batch = Batch(size, size, max_pages).fill([Request([0], cached=0)] * size)
        self.hidden = layer.kv_cache.new_zeros(size, layer.hidden_size)
        self.graph, self.updates = torch.npu.NPUGraph(), torch.npu.Stream()
        with torch.npu.graph(self.graph):
            self.out = layer.decode(self.hidden, self.batch, self._capture)

    def _capture(self, attend, lengths):
        stream = torch.npu.current_stream()
        self.attend, self.updated = attend, torch.npu.ExternalEvent()
        self.updated.wait(stream)
        self.updated.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        attend(lengths)
        self.group = torch.npu.graph_task_group_end(stream)

    def __call__(self, hidden, requests):
        torch.npu.current_stream().synchronize()  # The last step is done with the pinned buffers.
        self.batch.fill(requests)
        self.hidden[: len(requests)] = hidden
        self.graph.replay()  # It runs up to the attention, and waits there for this step's lengths.
        with torch.npu.stream(self.updates):
            torch.npu.graph_task_update_begin(self.updates, self.group)
            self.attend(self.batch.lengths)
            torch.npu.graph_task_update_end(self.updates)
            self.updated.record(self.updates)
        return self.out[: len(requests)].clone()


def main():
    angles = torch.outer(torch.arange(256.0), 1e4 ** -(torch.arange(0, ROPE, 2) / ROPE)).repeat(
        1, 2
    )
    for style in (AtbAttention, FusedAttention):
        torch.manual_seed(0)
        layer = style(256, 96, heads=16, scale=1.0).half().npu()
        layer.prepare(angles.cos(), angles.sin(), pages=4)
        hidden, pages = torch.randn(131, 256, dtype=torch.float16, device="npu"), [3, 1]
        whole = layer.prefill(hidden, Batch.of([Request([0, 2], 0, 131)]))
        steps = [
            layer.prefill(hidden[:100], Batch.of([Request(pages, 0, 100)])),
            layer.prefill(hidden[100:129], Batch.of([Request(pages, 100, 29)])),
            layer.decode(hidden[129:130], Batch.of([Request(pages, 129)])),
            DecodeGraph(layer, size=4, max_pages=2)(hidden[130:], [Request(pages, 130)]),
        ]
        error = ((torch.cat(steps) - whole).abs().max() / whole.abs().max()).item()
        print(f"{style.__name__}: four steps differ from one prefill by {error:.1e} of its peak")


if __name__ == "__main__":
    main()
