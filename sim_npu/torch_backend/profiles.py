"""What PyTorch's profilers are shown of the calls that do not come through its dispatcher."""

from types import ModuleType

from sim_npu.device import Recording
from sim_npu.device.streams.scheduler import Scheduler
from sim_npu.torch_backend.distributed.collective import Collective
from sim_npu.torch_backend.distributed.hccl import ProcessGroupHCCL
from sim_npu.torch_backend.internals import groups, profiling


def _show(owner: type, attribute: str, name: str) -> None:
    profiling.method(owner, attribute, lambda _: name)


def register(npu: ModuleType) -> None:
    profiling.register()
    _show(Recording, "replay", "NPUGraph.replay")
    _show(npu.NPUGraph, "update", "NPUGraph.update")
    for attribute, name in groups.OPERATORS.items():
        _show(ProcessGroupHCCL, attribute, f"c10d::{name}")
    # Tasks that were held back run, and copies and collectives land, in any of these.
    for attribute in ("submit", "submit_one", "wait", "settle", "complete", "run_blocking"):
        profiling.method(Scheduler, attribute)
    profiling.method(Collective, "wait")
