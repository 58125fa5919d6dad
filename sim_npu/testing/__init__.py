"""Inputs, references and comparisons for your own tests. Nothing here needs torch or pytest."""

from sim_npu.testing.comparison import Comparison, assert_close, compare, compare_outputs
from sim_npu.testing.inputs import launch, make_inputs, reference, to_device

__all__ = [
    "Comparison",
    "assert_close",
    "compare",
    "compare_outputs",
    "launch",
    "make_inputs",
    "reference",
    "to_device",
]
