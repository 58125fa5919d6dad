"""The profiler's further options. Most choose hardware counters, which a trace here lacks."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from sim_npu.errors import UnsupportedError
from torch_npu.profiler import _arguments as check


class ProfilerLevel(StrEnum):
    Level0 = "Level0"
    Level1 = "Level1"
    Level2 = "Level2"
    Level_none = "Level_none"


class AiCMetrics(StrEnum):
    AiCoreNone = "ACL_AICORE_NONE"
    PipeUtilization = "ACL_AICORE_PIPE_UTILIZATION"
    ArithmeticUtilization = "ACL_AICORE_ARITHMETIC_UTILIZATION"
    Memory = "ACL_AICORE_MEMORY_BANDWIDTH"
    MemoryL0 = "ACL_AICORE_L0B_AND_WIDTH"
    MemoryUB = "ACL_AICORE_MEMORY_UB"
    ResourceConflictRatio = "ACL_AICORE_RESOURCE_CONFLICT_RATIO"
    L2Cache = "ACL_AICORE_L2_CACHE"
    MemoryAccess = "ACL_AICORE_MEMORY_ACCESS"


class ExportType(StrEnum):
    Text = "text"
    Db = "db"


class HostSystem(StrEnum):
    CPU = "cpu"
    MEM = "mem"
    DISK = "disk"
    NETWORK = "network"
    OSRT = "osrt"
    NUMA = "numa"


def supported_profiler_level() -> set[ProfilerLevel]:
    return set(ProfilerLevel)


def supported_ai_core_metrics() -> set[AiCMetrics]:
    return set(AiCMetrics)


def supported_export_type() -> set[ExportType]:
    return set(ExportType)


def _check_export(call: str, export_type: str | Sequence[str] | None) -> None:
    name, given = "export_type", [export_type] if isinstance(export_type, str) else export_type
    if check.members(call, name, given, ExportType) == {ExportType.Db}:
        raise UnsupportedError(
            f"{call} {name}: the profiler's database is not modelled. Ask for ExportType.Text too."
        )


@dataclass
class _ExperimentalConfig:
    profiler_level: str = ProfilerLevel.Level0
    aic_metrics: str | None = AiCMetrics.AiCoreNone
    l2_cache: bool = False
    msprof_tx: bool = False
    """The older name of `mstx`."""
    mstx: bool = False
    data_simplification: bool = True
    record_op_args: bool = False
    op_attr: bool = False
    gc_detect_threshold: float | None = None
    export_type: str | Sequence[str] | None = None
    host_sys: Sequence[str] | None = None
    sys_io: bool = False
    sys_interconnection: bool = False
    mstx_domain_include: Sequence[str] | None = None
    mstx_domain_exclude: Sequence[str] | None = None

    def __post_init__(self) -> None:
        call, limit = "_ExperimentalConfig", self.gc_detect_threshold
        for name in (
            name for name, kind in _ExperimentalConfig.__annotations__.items() if kind is bool
        ):
            setattr(self, name, check.flag(call, name, getattr(self, name)))
        check.members(call, "profiler_level", [self.profiler_level], ProfilerLevel)
        if self.aic_metrics is not None:
            check.members(call, "aic_metrics", [self.aic_metrics], AiCMetrics)
        holds = limit is None or (isinstance(limit, int | float) and limit >= 0)
        check.expect(holds, call, "gc_detect_threshold", "None, or a number from 0", limit)
        check.members(call, "host_sys", self.host_sys, HostSystem)
        for name in ("mstx_domain_include", "mstx_domain_exclude"):
            given = check.listed(call, name, getattr(self, name))
            setattr(self, name, [each for each in given if check.text(call, name, each)])
        _check_export(call, self.export_type)

    def _takes_marks(self, domain: str) -> bool:
        """A list of domains to include outranks one to exclude."""
        if not (self.mstx or self.msprof_tx):
            return False
        if self.mstx_domain_include:
            return domain in self.mstx_domain_include
        return domain not in (self.mstx_domain_exclude or ())
