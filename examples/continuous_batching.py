"""Serves one DeepSeek attention layer with continuous batching, on the simulated device.

    python examples/continuous_batching.py [--cache_mode=nzcache] [--chunk=64]

Requests join and leave. Prompts are prefilled in chunks, a common prefix is cached once, and
decoding may verify draft tokens. There is no model round the layer, so a "token" is a row of
hidden states, and each request knows beforehand the rows that it will "generate".
"""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np
from absl import app, flags

import sim_npu as npu
from sim_npu import serving

KEYS_A_RING = 256  # Prefill expands this many cached keys at a time, which bounds its memory.


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    name: str
    hidden: np.ndarray  # [tokens, hidden_size]: the prompt, then what will be generated.
    prompt: int
    arrival: int = 0  # The first step at which it may join.
    drafts: int = 0  # Tokens guessed ahead in each decode step.
    prefix: tuple[str, int] | None = None  # Another request, and how many first tokens are its.


@dataclasses.dataclass(frozen=True, eq=False)
class Work:
    """One request's share of a step."""

    request: Request
    start: int
    hidden: np.ndarray
    accepted: int  # The rows after these are wrong guesses.

    @property
    def prefill(self) -> bool:
        return self.start < self.request.prompt


class Engine:
    """The layer on a device: its weights, its cache pools and its operations."""

    def __init__(self, device: npu.Device, packed: serving.PackedAttention, pages: int) -> None:
        self.device, self.packed, self.layer = device, packed, packed.layer
        self.pages = serving.PageAllocator(pages)
        self.weights = packed.upload(device)
        self.descales = {name: device.tensor(x) for name, x in packed.descales.items()}
        # Left uninitialised, so that the sanitizer reports any read of a slot never written.
        self.pools = {name: device.empty(desc) for name, desc in packed.cache_descs(pages).items()}
        self.triangle = device.tensor(serving.prefill_mask(packed.dtype))

        heads, scale = self.layer.config.num_attention_heads, self.layer.config.softmax_scale
        self.nz = self.pools["kvCache"].desc.format == npu.Format.FRACTAL_NZ
        # With an INT8 cache or 128 heads, the device is causal by itself and reads no mask.
        self.masked = not self.descales and heads != 128
        ring = npu.ops.RingMLA(head_num=heads, qk_scale=scale)
        paged = npu.ops.MultiLatentAttention(
            head_num=heads, kv_head_num=1, qk_scale=scale, cache_mode=int(packed.params.cache_mode)
        )
        load = npu.ops.PagedCacheLoad(kv_cache_cfg="nz" if self.nz else "nd")

        def operation(params, **changes):
            return npu.Operation(dataclasses.replace(params, **changes), device)

        self.preprocess = operation(packed.params)
        self.load = operation(load)
        self.first_ring = operation(ring, calc_type="first_ring", mask_type="triu")
        self.next_ring = operation(ring, calc_type="default", mask_type="no_mask")
        self.decode = operation(paged)
        self.verify = operation(paged, calc_type="spec", mask_type="spec" if self.masked else 0)

    def step(self, batch: list[Work]) -> dict[Work, np.ndarray]:
        """Caches the batch's tokens, and returns the layer's output for each of them."""
        query, query_rope = self._cache(batch)
        values = {work: self._prefill(work, query_rope[work]) for work in batch if work.prefill}
        decoding = [work for work in batch if not work.prefill]
        # A launch for each query count: with INT8 or 128 heads, a mix is a sanitizer warning.
        for count in sorted({len(work.hidden) for work in decoding}):
            group = [work for work in decoding if len(work.hidden) == count]
            values |= self._decode(group, query, query_rope)
        return split(self.layer.project(np.concatenate([values[work] for work in batch])), batch)

    def _cache(self, batch):
        """One launch writes every new token's latent and rotary key, and makes its query."""
        slots = [self.pages.append(work.request.name, len(work.hidden)) for work in batch]
        positions = np.concatenate([work.start + np.arange(len(work.hidden)) for work in batch])
        cos, sin = serving.rope_tables(self.layer.config, positions, self.packed.dtype)
        query, _, query_rope, _ = self.preprocess(  # The two other outputs are the pools.
            input=self.device.tensor(self.packed.input(np.vstack([w.hidden for w in batch]))),
            cos=self.device.tensor(cos),
            sin=self.device.tensor(sin),
            slotmapping=self.device.tensor(np.concatenate(slots)),
            **self.weights,
            **self.pools,
        )
        return split(query.numpy(), batch), split(query_rope.numpy(), batch)

    def _prefill(self, work, query_rope):
        """A chunk attends causally to itself, then to what came before it, a ring at a time."""
        latents, key_rope = self._load(work.request.name)
        queries = self._half(self.layer.query(work.hidden)), self._half(query_rope)

        def keys(rows):
            rope = np.repeat(key_rope[rows, None], query_rope.shape[1], axis=1)
            expanded = self.layer.keys(latents[rows]), rope, self.layer.values(latents[rows])
            lengths = np.array([[len(work.hidden)], [len(rope)]], np.int32)
            return *map(self._half, expanded), self.triangle, npu.host_tensor(lengths)

        out, lse = self.first_ring(*queries, *keys(slice(work.start, None)))
        for first in range(0, work.start, KEYS_A_RING):
            rows = slice(first, min(first + KEYS_A_RING, work.start))
            out, lse = self.next_ring(*queries, *keys(rows), out, lse)
        return out.numpy()

    def _load(self, name):
        """One sequence's cached latents [length, 512] and rotary keys [length, 64]."""
        length, pools = self.pages.length(name), list(self.pools.values())
        rows = (length,) if self.nz else (length, 1)
        outputs = [
            self.device.empty(npu.TensorDesc(pool.desc.dtype, (*rows, width)))
            for pool, width in zip(pools, (512, 64), strict=True)
        ]
        where = self.pages.block_tables([name]), self.pages.lengths([name])
        starts = [] if self.nz else [self.device.tensor(np.zeros(0, np.int32))]  # Unused.
        self.load(*pools, *map(self.device.tensor, where), *outputs, *starts)
        latents, key_rope = (x.numpy().reshape(length, -1).astype(np.float32) for x in outputs)
        return latents * self.packed.latent_scale, key_rope

    def _decode(self, batch, query, query_rope):
        """Absorbed queries attend straight to the pages, with no expanding of keys."""
        names = [work.request.name for work in batch]
        lengths = self.pages.lengths(names)
        counts = np.array([len(work.hidden) for work in batch], np.int32)
        inputs = {
            "query": self.device.tensor(np.concatenate([query[work] for work in batch])),
            "queryRope": self.device.tensor(np.concatenate([query_rope[work] for work in batch])),
            "blockTables": self.device.tensor(self.pages.block_tables(names)),
            "contextLens": npu.host_tensor(lengths),
            **self.pools,
            **self.descales,
        }
        if counts.max() == 1:
            (out,) = self.decode(**inputs)
        else:
            if self.masked:
                inputs["mask"] = self._half(serving.spec_mask(lengths, counts, self.packed.dtype))
            (out,) = self.verify(**inputs, qSeqlen=npu.host_tensor(counts))
        return split(self.layer.values(out.numpy()), batch)

    def _half(self, array):
        return self.device.tensor(array.astype(self.packed.dtype))


def split(rows: np.ndarray, batch: list[Work]) -> dict[Work, np.ndarray]:
    ends = np.cumsum([len(work.hidden) for work in batch])
    return dict(zip(batch, np.split(rows, ends[:-1]), strict=True))


def serve(
    engine: Engine, requests: list[Request], *, chunk: int = 64, seed: int = 0
) -> Iterator[dict[Work, np.ndarray]]:
    """Yields each step's outputs, less those of rejected drafts, until every request is done."""
    pages, rng = engine.pages, np.random.default_rng(seed)
    waiting, running = sorted(requests, key=lambda request: request.arrival), []

    def fit(group):
        """Whether all could run to their ends, so that none ever has to be evicted."""
        return sum(pages.pages_for(len(r.hidden) + r.drafts) for r in group) <= pages.pages

    if too_long := [request.name for request in requests if not fit([request])]:
        raise serving.OutOfPagesError(f"{too_long} cannot fit in {pages.pages} pages.")
    for step in itertools.count():
        while waiting and waiting[0].arrival <= step and fit([*running, waiting[0]]):
            running.append(waiting.pop(0))
            admit(pages, running[-1])
        if batch := schedule(pages, running, chunk, rng):
            outputs = engine.step(batch)
            for work in batch:
                name, length = work.request.name, work.start + work.accepted
                pages.truncate(name, length)
                if length == len(work.request.hidden):
                    pages.free(name)
                    running.remove(work.request)
            yield {work: outputs[work][: work.accepted] for work in batch}
        elif not waiting:
            return


def admit(pages: serving.PageAllocator, request: Request) -> None:
    """Starts a request, on as much of its prefix as is in the cache."""
    parent, tokens = request.prefix or (None, 0)
    if parent in pages:
        pages.fork(parent, request.name, min(tokens, pages.length(parent), request.prompt - 1))
    else:
        pages.allocate(request.name)


def schedule(
    pages: serving.PageAllocator, running: list[Request], budget: int, rng: np.random.Generator
) -> list[Work]:
    """Every decoding request advances; prompts share `budget` tokens, the oldest first."""
    batch = []
    for request in running:
        start = pages.length(request.name)
        if start >= request.prompt:
            right = request.hidden[start : start + 1 + rng.integers(request.drafts + 1)]
            wrong = rng.standard_normal((1 + request.drafts - len(right), right.shape[1]))
            batch.append(Work(request, start, np.vstack([right, wrong]), len(right)))
        elif count := min(budget, request.prompt - start):
            batch.append(Work(request, start, request.hidden[start : start + count], count))
            budget -= count
    return batch


def make_requests(hidden_size: int, seed: int = 0) -> list[Request]:
    rng = np.random.default_rng(seed)
    a, b, c, d, e = (rng.standard_normal((n, hidden_size)) for n in (330, 215, 45, 150, 30))
    b[:140] = a[:140]
    return [
        Request("long", a, prompt=300),
        Request("same prefix", b, prompt=170, arrival=4, drafts=3, prefix=("long", 140)),
        Request("short", c, prompt=1, arrival=6),
        Request("page end", d, prompt=120, arrival=20, drafts=2),
        Request("late", e, prompt=17, arrival=38),
    ]


def make_layer(seed: int = 0) -> serving.AttentionLayer:
    """Random weights, by the names that they have in a checkpoint."""
    config = serving.ModelConfig(
        num_attention_heads=8,
        hidden_size=2048,
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
    )
    shapes = {
        "input_layernorm": (2048,),
        "self_attn.q_a_proj": (1536, 2048),
        "self_attn.q_a_layernorm": (1536,),
        "self_attn.q_b_proj": (8 * 192, 1536),
        "self_attn.kv_a_proj_with_mqa": (576, 2048),
        "self_attn.kv_a_layernorm": (512,),
        "self_attn.kv_b_proj": (8 * 256, 512),
        "self_attn.o_proj": (2048, 8 * 128),
    }
    normal = np.random.default_rng(seed).normal
    weights = {
        f"{name}.weight": normal(1, 0.1, shape) if len(shape) == 1 else normal(0, 0.03, shape)
        for name, shape in shapes.items()
    }
    return serving.AttentionLayer.from_hugging_face(weights, config)


def main(cache_mode: str, chunk: int) -> None:
    layer = make_layer()
    calibration = np.random.default_rng(1).standard_normal((256, layer.config.hidden_size))
    packed = serving.pack_attention(layer, cache_mode=cache_mode, calibration=calibration)
    engine = Engine(npu.Device(sanitize="strict"), packed, pages=7)
    steps = serve(engine, make_requests(layer.config.hidden_size), chunk=chunk)
    for step, outputs in enumerate(steps):
        shares = (
            f"{w.request.name} {'prefills' if w.prefill else 'decodes'} {w.start}+{w.accepted}"
            for w in outputs
        )
        print(f"step {step:2}, {engine.pages.free_pages} pages free: {', '.join(shares)}")
    print(f"{len(engine.device.findings)} findings")


if __name__ == "__main__":
    flags.DEFINE_enum(
        "cache_mode", "krope_ctkv", ["krope_ctkv", "nzcache", "int8_nzcache"], "The pools' layout."
    )
    flags.DEFINE_integer("chunk", 64, "Prompt tokens a step.", lower_bound=1, upper_bound=1000)
    app.run(lambda _: main(flags.FLAGS.cache_mode, flags.FLAGS.chunk))
