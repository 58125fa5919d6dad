"""The arithmetic and traffic of each kind of work that the timing model knows, from its sizes."""

from sim_npu.device.tasks.task import Demand

_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
_OTHER_DTYPES = {4: "float32", 0.5: "int4"}


def matmul(m: int, k: int, n: int, itemsize: float = 2) -> Demand:
    """`[m, k] @ [k, n]`. Against weights of under two bytes, the rows are quantised first."""
    int8 = itemsize < 2
    moved = m * k * (4 if int8 else itemsize) + k * n * itemsize + m * n * max(itemsize, 2)
    other = _OTHER_DTYPES.get(itemsize, "")
    return Demand(2 * m * k * n, int(moved), int8, "matmul", m if int8 else k, other)


def experts(rows: float, reached: float, hidden: int, inner: int, itemsize: float = 2) -> Demand:
    """Gated MLPs for `rows` routed tokens, which between them reach so many experts."""
    moved = 3 * reached * hidden * inner * itemsize + 2 * rows * (2 * hidden + 3 * inner)
    flops, other = int(6 * rows * hidden * inner), _OTHER_DTYPES.get(itemsize, "")
    return Demand(flops, int(moved), itemsize < 2, "grouped_matmul", other_dtype=other)


def experts_reached(tokens: int, top_k: int, total: int, held: float) -> float:
    """How many of the `held` experts get a token, if routing is random."""
    return held * (1 - (1 - min(top_k / total, 1)) ** tokens)


def latent_attention(
    kind: str, batch: int, queries: int, keys: int, heads: int, row_bytes: int = 1152
) -> Demand:
    """Over latents of 512 and rotary keys of 64."""
    rows = batch * queries * heads
    return Demand(
        2 * rows * keys * 1088, batch * keys * row_bytes + rows * 2176, False, kind, batch
    )


def attention(
    kind: str,
    batch: int,
    queries: int,
    keys: int,
    heads: int,
    kv_heads: int,
    width: int,
    *,
    causal: bool = True,
) -> Demand:
    pairs = queries * keys - causal * queries * (min(queries, keys) - 1) // 2
    moved = 4 * batch * width * (keys * kv_heads + queries * heads)
    return Demand(4 * batch * heads * width * pairs, moved, False, kind, batch)


def indexer(batch: int, queries: int, keys: int, heads: int, width: int) -> Demand:
    moved = 2 * batch * width * (keys + queries * heads)
    return Demand(2 * batch * queries * heads * keys * width, moved, False, "indexer", batch)


def collective(call: str, ranks: int, nbytes: int) -> Demand:
    """`nbytes` is one rank's tensor or, where ranks have shares of a larger one, its share."""
    kind = next((each for each in _COLLECTIVES if call.startswith(each)), "all_to_all")
    factor = {"all_reduce": 2, "all_to_all": 1}.get(kind, ranks)
    sent = factor * nbytes * (ranks - 1) // ranks
    return Demand(bytes=sent, kind=kind, parts=ranks) if ranks > 1 else Demand(bytes=2 * nbytes)


def token_exchange(
    kind: str, tokens: int, top_k: int, hidden: int, itemsize: int, ranks: int
) -> Demand:
    """`kind` is `"moe_dispatch"` or `"moe_combine"`."""
    return Demand(bytes=tokens * top_k * hidden * itemsize, kind=kind, parts=ranks)
