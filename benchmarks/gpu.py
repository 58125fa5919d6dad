"""Checks and times the attention kernels on this machine's accelerator, beside their peers.

    python benchmarks/gpu.py [--shapes=128x16x4096,...] [--backends=auto,xla] [--prefill=] ...

A contender's calls are queued back to back for 0.3 s, so its time includes all its kernels and the
gaps between them, on a card that may have met its power limit. Below about 100 us that measures
the host. Contenders take turns, and each figure is the median of three.

FlashMLA joins in if it or vLLM is installed. It gets the fused cache that it wants, and its plan is
made once and is not timed. Ours is made in every call. cuDNN gets dense keys, and padded values.
"""

import contextlib
import importlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

from sim_npu import kernels, testing
from sim_npu.bench import machine
from sim_npu.bench.harness import SCALE
from sim_npu.bench.timing import interleave
from sim_npu.kernels.attention import backends
from sim_npu.kernels.attention.grouped import grouped_decode
from sim_npu.kernels.core.platforms import is_hopper
from sim_npu.reference.attention import mla

SHAPES = flags.DEFINE_list(
    "shapes",
    "128x16x4096,128x64x4096,128x128x8192,128x128x4096x2,128x16x2048r,128x128x2048r,1x128x131072",
    "MLA decode: batch x heads x keys [x query tokens]. A final r draws log-normal lengths.",
)
BACKENDS = flags.DEFINE_list("backends", "auto,xla", "Those of MLA decode.")
PREFILL = flags.DEFINE_list("prefill", "16x2048,128x4096", "Causal prefill: heads x tokens.")
GROUPED = flags.DEFINE_list("grouped", "64x4096", "Grouped decode: batch x keys.")

PAGE, TURN_SECONDS, BF16 = 128, 0.3, np.dtype(jnp.bfloat16)
ROW = "{:<24}{:<10}{:>9}{:>7}{:>8}{:>14}"


class Contender(NamedTuple):
    call: Callable[[], Any]
    wait: Callable[[Any], Any] = jax.block_until_ready
    read: Callable[[Any], Any] = np.asarray

    def repeated(self, calls: int) -> None:
        for _ in range(calls):
            result = self.call()
        self.wait(result)

    def calls_in_a_turn(self) -> int:
        self.repeated(1)
        start = time.perf_counter()
        self.repeated(5)
        return 1 + int(5 * TURN_SECONDS / (time.perf_counter() - start))


class Race(NamedTuple):
    ours: dict[str, Contender]
    peers: dict[str, Contender]
    first: np.ndarray
    """The leading values of the output, in float64."""
    nbytes: int
    flops: int


def normal(*shapes: tuple[int, ...]) -> Iterator[jax.Array]:
    for seed, shape in enumerate(shapes):
        yield jax.random.normal(jax.random.key(seed, impl="rbg"), shape, BF16)


def jitted(function: Callable[..., Any], *arrays: Any, **options: Any) -> Contender:
    return Contender(partial(jax.jit(partial(function, **options)), *jax.device_put(arrays)))


def attention(q: Any, k: Any, v: Any) -> np.ndarray:
    """One query's heads [H, D] over all of the keys [N, Hk, D], in float64."""
    q, k, v = (np.asarray(x, float) for x in (q, k, v))
    scores = SCALE * np.einsum("kgd,nkd->kgn", q.reshape(k.shape[1], -1, q.shape[1]), k)
    weights = np.exp(scores - np.logaddexp.reduce(scores, axis=2, keepdims=True))
    return np.einsum("kgn,nkd->kgd", weights, v)


def flash_mla(q: Any, q_rope: Any, kv: Any, kv_rope: Any, table: Any, seen: Any) -> Any:
    for name in ("flash_mla", "vllm.third_party.flashmla.flash_mla_interface"):
        with contextlib.suppress(ImportError):
            peer, torch = map(importlib.import_module, (name, "torch"))
            break
    else:
        return {}
    halves = (2 * table[..., None] + np.arange(2)).reshape(len(table), -1)  # It has pages of 64.
    fused = jnp.concatenate([q, q_rope], -1), jnp.concatenate([kv, kv_rope], -1)
    arrays = fused[0], fused[1].reshape(-1, 64, 1, 576), *map(jnp.int32, (halves, seen[:, -1]))
    tensors = [*map(torch.from_dlpack, jax.block_until_ready(arrays))]
    plan = peer.get_mla_metadata(tensors[3], q.shape[1] * q.shape[2], 1)
    call = partial(peer.flash_mla_with_kvcache, *tensors, 512, *plan, SCALE, q.shape[1] > 1)
    synchronize = lambda _: torch.cuda.synchronize()  # noqa: E731
    return {"FlashMLA": Contender(call, synchronize, lambda out: out[0].float().cpu().numpy())}


def cudnn(q: Any, k: Any, v: Any, *, causal: bool) -> dict[str, Contender]:
    if jax.default_backend() != "gpu":
        return {}
    wide = jnp.pad(v, [(0, 0)] * 3 + [(0, k.shape[-1] - v.shape[-1])])
    options = {"scale": SCALE, "is_causal": causal, "implementation": "cudnn"}
    peer = jitted(jax.nn.dot_product_attention, q, k, wide, **options)
    return {"cuDNN": peer._replace(read=lambda out: np.asarray(out)[..., : v.shape[-1]])}


def decode(shape: str) -> Race:
    batch, heads, length, tokens = [*map(int, shape.rstrip("r").split("x")), 1][:4]
    rng, lengths = np.random.default_rng(0), np.full(batch, length)
    if shape.endswith("r"):
        lengths = rng.lognormal(np.log(length), 1.0, batch).clip(16, 32768).astype(int)
    seen, needs = np.int32(lengths[:, None] - np.arange(tokens)[::-1]), -(-lengths // PAGE)
    table = np.zeros((batch, needs.max()), np.int32)
    table[np.arange(needs.max()) < needs[:, None]] = rng.permutation(needs.sum())
    leading = (batch, tokens, heads), (int(needs.sum()), PAGE, 1)
    q, q_rope, kv, kv_rope = normal(*((*lead, width) for lead in leading for width in (512, 64)))
    arrays, ours = (q, q_rope, kv, kv_rope, table, seen), {}
    for backend in BACKENDS.value:
        contender = jitted(kernels.mla_decode, *arrays, scale=SCALE, backend=backend)
        with backends.using(backend) as names:
            contender.call()
        ours[names.pop()] = contender
    own = map(np.asarray, (q[:1, 0], q_rope[:1, 0], kv[table[0]], kv_rope[table[0]]))
    first, _ = mla.paged(*own, np.arange(needs.max())[None], seen[:1, 0], scale=SCALE)
    nbytes = 2 * (576 * int(lengths.sum()) + 1088 * seen.size * heads)
    peers = flash_mla(*arrays) if is_hopper() else {}
    return Race(ours, peers, first, nbytes, 2 * 1088 * heads * int(seen.sum()))


def prefill(shape: str) -> Race:
    heads, tokens = map(int, shape.split("x"))
    q, k, v = normal(*((tokens, heads, width) for width in (192, 192, 128)))
    ours = jitted(kernels.mla_prefill, q, None, k, None, v, scale=SCALE, causal=True)
    first = np.stack([attention(q[t], k[: t + 1], v[: t + 1]) for t in range(3)])
    peers = cudnn(q[None], k[None], v[None], causal=True)
    return Race({"xla": ours}, peers, first, 2 * (q.nbytes + v.nbytes), 320 * heads * tokens**2)


def grouped(shape: str) -> Race:
    """32 heads over 8 key heads of 128."""
    batch, length = map(int, shape.split("x"))
    q, k, v = normal((batch, 32, 128), *[(batch, length, 8, 128)] * 2)
    table = np.arange(batch * length // PAGE, dtype=np.int32).reshape(batch, -1)
    pools = (x.reshape(-1, PAGE, 1024) for x in (k, v))
    bits = (kernels.Bits(x.view(np.uint16), BF16) for x in (q, *pools))
    spans = (np.full(batch, edge, np.int32) for edge in (0, length))
    ours = jitted(grouped_decode, *bits, table, *spans, scale=SCALE)
    ours = ours._replace(read=lambda results: np.asarray(results[0]).astype(BF16))
    peers, first = cudnn(q[:, None], k, v, causal=False), attention(q[0], k[0], v[0])
    return Race({"xla": ours}, peers, first, 2 * k.nbytes, 4 * q.size * length)


def report(title: str, race: Race) -> None:
    """A race counts only on the same answer: float64's at first, and each other's throughout."""
    contenders = race.ours | race.peers
    outputs = [np.asarray(x.read(x.call()), BF16).ravel() for x in contenders.values()]
    for out in outputs:
        testing.assert_close(out[: race.first.size], race.first.ravel())
        testing.assert_close(out, outputs[0].astype(float))
    calls = {name: each.calls_in_a_turn() for name, each in contenders.items()}
    turns = {name: partial(contenders[name].repeated, calls[name]) for name in calls}
    seconds = {name: x / calls[name] for name, x in interleave(turns, 3, warm_up=False).items()}
    for name, own in seconds.items():
        rates = f"{race.nbytes / own / 1e9:.0f}", f"{race.flops / own / 1e12:.0f}"
        ratio = "".join(f"{seconds[peer] / own:.3f}" for peer in race.peers if peer != name)
        print(ROW.format(title, name, f"{own * 1e6:.1f}", *rates, ratio), flush=True)


def main(argv: list[str]) -> None:
    device = jax.devices()[0]
    best = machine.ceilings(device, rounds=1)
    rates = f"{best.bandwidth / 1e9:.0f} GB/s, and a product does {best.flops / 1e12:.0f} TFLOPS"
    print(f"{machine.describe(device)}. A copy moves {rates}.")
    print(ROW.format("bfloat16", "kernel", "us", "GB/s", "TFLOPS", "speed / peer"))
    for kind, shapes in ((decode, SHAPES), (prefill, PREFILL), (grouped, GROUPED)):
        for shape in shapes.value:
            report(f"{kind.__name__} {shape}", kind(shape))


if __name__ == "__main__":
    app.run(main)
