"""What many sizes of cache leave behind in one process, on Linux.

Each size gets one decode launch, which compiles a program, so 1,000 take a quarter of an hour.

python benchmarks/cache_sizes.py [SIZES]
"""

import gc
import sys
from pathlib import Path

import numpy as np

import sim_npu
from sim_npu import testing
from sim_npu.bench import machine
from sim_npu.bench.harness import mla

FEWEST_BLOCKS, WINDOW = 33, 50


def main(sizes=1000):
    params, device = mla(16), sim_npu.Device()
    inputs = testing.make_inputs(params, lengths=[200], blocks=FEWEST_BLOCKS)
    operation, resident, mappings = sim_npu.Operation(params, device), [], []

    def launch(blocks):
        caches = {
            slot: np.resize(inputs[slot], (blocks, *inputs[slot].shape[1:]))
            for slot in ("kvCache", "kvCacheRope")
        }
        operation(*testing.to_device(params, inputs | caches, device))[0].numpy()

    for blocks in range(FEWEST_BLOCKS, FEWEST_BLOCKS + sizes):
        launch(blocks)
        gc.collect(0)  # JAX lets go of a freed cache only at its next call, or at a collection.
        resident.append(machine.memory("VmRSS") >> 20)
        mappings.append(Path("/proc/self/maps").read_text().count("\n"))
    # Programs pile up and are dropped in cycles, so the last reading would depend on the phase.
    early, late = resident[:WINDOW][-1], resident[-WINDOW:]
    print(f"After {WINDOW} sizes: {early} MiB. Over the last {WINDOW}: {min(late)} to {max(late)}.")
    print(f"There were at most {max(mappings)} memory mappings.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
