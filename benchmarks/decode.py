"""Times the whole gated decode launch beside a float32 PyTorch loop, interleaved in one run."""

import numpy as np

import sim_npu as npu
from sim_npu.bench.peers import torch_decode
from sim_npu.bench.timing import interleave

RAGGED = np.random.default_rng(0).lognormal(np.log(900), 0.8, 16).astype(int).clip(1, 8192)
WORKLOADS = {
    "8 x 128 heads x 4096": (128, {"lengths": [4096] * 8}),
    "16 x 16 heads x 4096": (16, {"lengths": [4096] * 16}),
    "16 x 128 heads, log-normal": (128, {"lengths": RAGGED, "table_width": 64}),
}


def launcher(heads, dtype, sizes):
    params = npu.ops.MultiLatentAttention(
        head_num=heads, kv_head_num=1, qk_scale=192**-0.5, cache_mode="krope_ctkv"
    )
    inputs, device = npu.testing.make_inputs(params, dtype=dtype, **sizes), npu.Device()
    op, tensors = npu.Operation(params, device), npu.testing.to_device(params, inputs, device)
    return inputs, lambda: (op(*tensors), device.synchronize())


for dtype in ("float16", "bfloat16"):
    for name, (heads, sizes) in WORKLOADS.items():
        inputs, ours = launcher(heads, dtype, sizes)
        t = interleave({"ours": ours, "torch": torch_decode(inputs, 192**-0.5)})
        print(
            f"{dtype:9} {name:28} {t['ours'] * 1e3:7.1f} ms  {t['torch'] / t['ours']:.2f} x torch"
        )
    pools = {"16 MiB": 114, "2 GiB": 14564}
    t = interleave(
        {k: launcher(16, dtype, {"lengths": [1024] * 8, "blocks": n})[1] for k, n in pools.items()}
    )
    print(f"{dtype:9} 2 GiB pool takes {t['2 GiB'] / t['16 MiB']:.2f} x the time of a 16 MiB one")
