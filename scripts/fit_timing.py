"""Fits the shipped timing curves afresh: python scripts/fit_timing.py MEASUREMENTS.csv"""

import sys
from pathlib import Path

from sim_npu._atomic import write_atomically
from sim_npu.files.timings import read_timings
from sim_npu.serving.sizing.calibration import refit

if __name__ == "__main__":
    timing = refit(read_timings(sys.argv[1]))
    with write_atomically(Path(__file__).parents[1] / "configs" / "timing.json") as file:
        file.write(timing.to_json().encode())
    for curve in timing.curves:
        print(curve.kind, curve.op, curve.chip, curve.rows, curve.held_out_errors, sep="\t")
