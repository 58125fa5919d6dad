"""The launch path and its context."""

from sim_npu.runtime.context import Context
from sim_npu.runtime.launch import Launch
from sim_npu.runtime.launcher import Launcher
from sim_npu.runtime.operation import Operation
from sim_npu.runtime.plan import Plan, diagnose

__all__ = ["Context", "Launch", "Launcher", "Operation", "Plan", "diagnose"]
