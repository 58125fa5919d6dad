"""Paged multi-latent attention."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .bits import in_place, narrow, rearrange, widen


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int8:
    qk_descale: Any
    pv_descale: Any
    tile: int = field(metadata={"static": True})


def mla_decode(q, q_rope, kv, kv_rope, block_table, lengths, *, scale, return_lse=False,
               layout="nd", bias=None, bias_start=None, quant=None):
    out, lse = _decode(q, q_rope, in_place(kv), in_place(kv_rope), block_table, lengths, scale,
                       bias, bias_start, quant, layout=layout)
    return (out, lse) if return_lse else out


@partial(jax.jit, static_argnames="layout")
def _decode(q, q_rope, kv, kv_rope, table, lengths, scale, bias, bias_start, quant, *, layout):
    B, H, C = q.shape[0], *q.shape[-2:]
    G = q.shape[1] if len(q.shape) == 4 else 1
    S = kv.shape[1 if layout == "nd" else 2]
    T = quant.tile if quant else 512
    P = max(1, T // S)
    T = P * S
    lengths = jnp.broadcast_to(lengths.reshape(B, -1), (B, G))
    dot = partial(jnp.matmul, precision="highest")

    def sequence(b, results):
        ql, qr = (widen(rearrange(x, lambda a: a[b])).reshape(G * H, -1) for x in (q, q_rope))
        n = lengths[b].max()

        def step(i, state):
            m, l, acc = state
            j = i * T + jnp.arange(T)
            ids = table[b, jnp.minimum(i * P + jnp.arange(P), table.shape[1] - 1)]

            def load(pool):
                x = widen(rearrange(pool, lambda a: a.at[ids].get(mode="clip")))
                x = x if layout == "nd" else x.swapaxes(1, 2)
                return jnp.where((j < n)[:, None], x.reshape(T, -1), 0)

            k, r = load(kv), load(kv_rope)
            s = dot(ql, k.T).reshape(G, H, T)
            if quant:
                s = s * quant.qk_descale[:, None]
            s = scale * (s + dot(qr, r.T).reshape(G, H, T))
            if bias is not None:
                w = j - (0 if bias_start is None else bias_start[b])
                W = bias.shape[-1]
                x = widen(rearrange(bias, lambda a: a.reshape(B, G, W)[b][:, w.clip(0, W - 1)]))
                s = s + jnp.where((w >= 0) & (w < W), x, 0)[:, None]
            s = jnp.where(j < lengths[b][:, None, None], s, -jnp.inf).reshape(G * H, T)
            top = jnp.maximum(s.max(-1), jnp.finfo(jnp.float32).min)
            m2 = jnp.maximum(m, top)
            p = jnp.exp(s - top[:, None])
            w = jnp.round((127 * p).astype(jnp.float16)).astype(jnp.float32) if quant else p
            old, new = jnp.exp(m - m2), jnp.exp(top - m2)
            return m2, old * l + new * p.sum(-1), old[:, None] * acc + new[:, None] * dot(w, k)

        init = jnp.full(G * H, jnp.finfo(jnp.float32).min), jnp.zeros(G * H), jnp.zeros((G * H, C))
        m, l, acc = lax.fori_loop(0, (n + T - 1) // T, step, init)
        out = (acc / jnp.where(l == 0, 1, l)[:, None]).reshape(G, H, C)
        if quant:
            out = out * quant.pv_descale[:, None] / 127
        return results[0].at[b].set(out), results[1].at[b].set(m + jnp.log(l))

    out, lse = lax.fori_loop(0, B, sequence, (jnp.zeros((B, G, H, C)), jnp.zeros((B, G * H))))
    return narrow(out.reshape(q.shape), q_rope), lse.reshape(q.shape[:-1])
