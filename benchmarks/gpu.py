"""Checks and times every decode back end on this machine's accelerator, within five minutes.

    python benchmarks/gpu.py [--shapes=128x16x4096,128x128x8192] [--backends=xla,pallas]

A shape is batch x heads x cached tokens. Each back end runs in a process of its own, so one that
fails or hangs costs only its own rows. Times are of the whole kernel call, merge included.
"""

import subprocess
import sys
import time
from functools import partial

from absl import app, flags

SHAPES = flags.DEFINE_list(
    "shapes", "128x16x4096,128x128x8192,1x16x32768", "Batch x heads x length."
)
BACKENDS = flags.DEFINE_list("backends", "xla,pallas,loop", "The back ends.")
SECONDS = flags.DEFINE_float("seconds", 280, "The time allowed for all of them.")
CHILD = flags.DEFINE_bool("child", False, "Measure in this process.")

SCALE = 192**-0.5
ROW = "{:<14} {:<9} {:<8} {:<6} {:>9} {:>8} {:>8} {:>8}"


def quickest(work):
    work().block_until_ready()
    times = []
    while len(times) < 2 or (sum(times) < 0.5 and len(times) < 100):
        start = time.perf_counter()
        work().block_until_ready()
        times.append(time.perf_counter() - start)
    return min(times)


def measure(backend):
    import jax
    import jax.numpy as jnp
    import numpy as np

    from sim_npu import kernels, testing
    from sim_npu.bench import machine
    from sim_npu.reference.attention import mla

    device = jax.devices()[0]
    bandwidth = machine.ceilings(device, rounds=1).bandwidth
    print(f"# {machine.describe(device)}; a copy moves {bandwidth / 1e9:.0f} GB/s", flush=True)
    decode = partial(kernels.mla_decode, scale=SCALE, backend=backend)
    for shape in SHAPES.value:
        batch, heads, length = map(int, shape.split("x"))
        pages = -(-length // 128)
        table = np.random.default_rng(0).permutation(batch * pages).reshape(batch, pages)
        for dtype in ("float16", "bfloat16"):
            sizes = [(batch, heads, n) for n in (512, 64)]
            sizes += [(batch * pages, 128, 1, n) for n in (512, 64)]
            keys = jax.random.split(jax.random.key(0), 4)
            q, q_rope, kv, kv_rope = (
                jax.random.normal(key, size, dtype) * spread
                for key, size, spread in zip(keys, sizes, (1.7, 1.7, 1, 1), strict=True)
            )
            arguments = q, q_rope, kv, kv_rope, jnp.asarray(table, jnp.int32)
            ragged = np.maximum(length - 77 * np.arange(1, batch + 1), 1).astype(np.int32)
            out, right = decode(*arguments, ragged), True
            for b in {0, batch - 1}:
                own = [
                    np.asarray(x)
                    for x in (q[b, None], q_rope[b, None], kv[table[b]], kv_rope[table[b]])
                ]
                want, _ = mla.paged(*own, np.arange(pages)[None], ragged[b, None], scale=SCALE)
                right &= testing.compare(out[b, None], want).passed
            seconds = quickest(partial(decode, *arguments, jnp.full(batch, length, jnp.int32)))
            rate = 2 * batch * (576 * length + 1088 * heads) / seconds
            flops = 2 * batch * heads * length * 1088 / seconds
            figures = f"{seconds * 1e3:.3f}", f"{rate / 1e9:.0f}", f"{rate / bandwidth:.0%}"
            verdict = "right" if right else "WRONG"
            print(
                ROW.format(shape, dtype, backend, verdict, *figures, f"{flops / 1e12:.1f}"),
                flush=True,
            )
            if not right:
                sys.exit(1)


def main(argv):
    if CHILD.value:
        return measure(*BACKENDS.value)
    print(
        ROW.format(*["shape", "dtype", "backend", "check", "ms", "GB/s", "/copy", "TFLOPS"]),
        flush=True,
    )
    deadline, failed = time.monotonic() + SECONDS.value, False
    for index, backend in enumerate(BACKENDS.value):
        allowed = (deadline - time.monotonic()) / (len(BACKENDS.value) - index)
        options = f"--backends={backend}", f"--shapes={','.join(SHAPES.value)}", "--child"
        try:
            command = [sys.executable, __file__, *options]
            subprocess.run(command, timeout=allowed, check=True, stderr=subprocess.PIPE, text=True)
        except subprocess.TimeoutExpired:
            print(f"# {backend} was stopped after {allowed:.0f} s", flush=True)
        except subprocess.CalledProcessError as error:
            print(f"# {backend} failed\n{error.stderr[-2000:]}", flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    app.run(main)
