"""Inputs, references and comparisons for your own tests. Nothing here needs torch or pytest."""

from sim_npu.testing.backends import devices, platforms
from sim_npu.testing.comparison import Comparison, assert_close, compare, compare_outputs
from sim_npu.testing.conformance import check_mla
from sim_npu.testing.contract import check_operator
from sim_npu.testing.inputs import launch, make_inputs, reference, to_device

__all__ = [
    "Comparison",
    "assert_close",
    "check_mla",
    "check_operator",
    "compare",
    "compare_outputs",
    "devices",
    "launch",
    "make_inputs",
    "platforms",
    "reference",
    "to_device",
]
