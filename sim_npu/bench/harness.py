"""What workloads are written with."""

import importlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

from sim_npu import testing, torch_backend
from sim_npu.bench.report import Figure, Measurement
from sim_npu.bench.timing import Contender, interleave
from sim_npu.device import Device
from sim_npu.ops import Operator, Tolerance
from sim_npu.ops.attention.mla import MultiLatentAttention
from sim_npu.runtime import Operation

SCALE = 192**-0.5
_HOPELESS = 4
"""A peer whose first call takes over a second, and so many times another's, is not timed again."""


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

    def measured(self, seconds: float, *figures: Figure) -> Measurement:
        return Measurement(seconds, *self.op.cost(), list(figures))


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

    def race(
        self,
        ours: Callable[[], Any],
        peers: Mapping[str, Contender] = {},
        *,
        least: float = 1.0,
        error: float = 0.0,
        within: Mapping[str, tuple[Contender, float]] = {},
        work: tuple[int, int] | None = None,
    ) -> Measurement:
        """Times `ours`, which returns a tuple and is a `Launcher` unless `work` is given.

        It is held to `least` times the speed of the fastest peer, and `within` a multiple of each
        other contender's time. A race counts only on the same answer: element by element or, for
        peers that round on the way, to a root-mean-square `error`.
        """
        want, first = ours()[0], {}
        for name, peer in peers.items() if self.peers else ():
            start = time.perf_counter()
            got, first[name] = peer(), time.perf_counter() - start
            band = Tolerance(error, "rms") if error and not name.endswith("float32") else None
            assert (result := testing.compare(want, got, tolerance=band, name=name)).passed, result
        hopeless = max(_HOPELESS * min(first.values(), default=0), 1)
        racing = {name: peers[name] for name in first if first[name] < hopeless}
        others = {name: contender for name, (contender, _) in within.items()}
        seconds = first | self.time(ours=ours, **racing, **others)
        own, fastest = seconds["ours"], sorted(first, key=seconds.__getitem__)[:1]
        figures = [Figure(f"speed / {x}", seconds[x] / own, ">=", least) for x in fastest]
        figures += (Figure(f"time / {x}", own / seconds[x], "<=", within[x][1]) for x in within)
        work = work or cast(Launcher, ours).op.cost()
        return Measurement(own, *work, figures, {name: seconds[name] for name in first})

    def installed(self) -> tuple[Any, Any, Any]:
        """`torch`, `torch_npu` on this device, and torch's name for the dtype."""
        torch_backend.install(self.device)
        torch, torch_npu = map(importlib.import_module, ("torch", "torch_npu"))
        torch.manual_seed(0)
        return torch, torch_npu, getattr(torch, self.dtype)


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    run: Callable[[Bench], Measurement]
    needs_torch: bool = False
    needs_triton: bool = False
