"""Times the whole gated decode launch beside a float32 PyTorch loop, interleaved in one run.

These are the decode workloads of `sim-npu bench`, in both dtypes. Its flags work here too.
"""

import sys

from sim_npu import cli

WORKLOADS = ["decode-128", "decode-16", "decode-ragged", "pool"]

if __name__ == "__main__":
    sys.exit(cli.main(["bench", *WORKLOADS, "--dtype=float16,bfloat16", *sys.argv[1:]]))
