"""What workloads are written with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sim_npu import testing
from sim_npu.bench.report import Figure, Measurement
from sim_npu.bench.timing import Contender, interleave
from sim_npu.device import Device
from sim_npu.ops import Operator
from sim_npu.ops.attention.mla import MultiLatentAttention
from sim_npu.runtime import Operation

SCALE = 192**-0.5


def mla(heads: int, **params: Any) -> MultiLatentAttention:
    params = {"kv_head_num": 1, "cache_mode": "krope_ctkv", **params}
    return MultiLatentAttention(head_num=heads, qk_scale=SCALE, **params)


class Launcher:
    """A whole gated launch on generated inputs: infer, allocate, set up, execute and wait."""

    def __init__(self, params: Operator, device: Device, dtype: str, **sizes: Any) -> None:
        self.inputs = testing.make_inputs(params, dtype=dtype, **sizes)
        self.tensors = testing.to_device(params, self.inputs, device)
        self.op = Operation(params, device)

    def __call__(self) -> Any:
        outputs = self.op(*self.tensors)
        self.op.device.synchronize()
        return outputs

    def measured(
        self, seconds: float, *figures: Figure, peers: dict[str, float] | None = None
    ) -> Measurement:
        return Measurement(seconds, *self.op.cost(), list(figures), peers or {})


@dataclass(frozen=True)
class Bench:
    """The settings of one workload's run."""

    device: Device
    dtype: str
    rounds: int
    peers: bool

    def launcher(self, params: Operator, **sizes: Any) -> Launcher:
        return Launcher(params, self.device, self.dtype, **sizes)

    def time(self, **contenders: Contender) -> dict[str, float]:
        return interleave(contenders, self.rounds)

    def against(self, ours: Launcher, base: Contender, label: str, most: float) -> Measurement:
        """Holds `ours` to at most a multiple of the time of `base`."""
        seconds = self.time(ours=ours, base=base)
        ratio = Figure(f"time / {label}", seconds["ours"] / seconds["base"], "<=", most)
        return ours.measured(seconds["ours"], ratio)


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    run: Callable[[Bench], Measurement]
    needs_torch: bool = False
