"""Fits the shipped timing curves afresh: python scripts/fit_timing.py MEASUREMENTS.csv"""

import sys
from pathlib import Path

from sim_npu.device.timing.model import Timing, write_curves
from sim_npu.files.timings import read_timings
from sim_npu.serving.sizing.calibration import refit

if __name__ == "__main__":
    # A chip's own curve serves all its work, and CATLASS's samples are not what programs run.
    rows = [row for row in read_timings(sys.argv[1]).rows if not row["op"].startswith("CATLASS")]
    curves = refit(rows, Timing([]))
    write_curves(Path(__file__).parents[1] / "configs" / "timing.json", curves)
    for curve in curves:
        print(curve.kind, curve.op, curve.chip, curve.rows, curve.held_out_errors, sep="\t")
