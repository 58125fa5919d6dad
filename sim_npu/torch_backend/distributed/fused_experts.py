"""vLLM-Ascend's `dispatch_ffn_combine`, a layer of experts that communicates as it runs."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import torch

from sim_npu.device.tasks import work
from sim_npu.device.tasks.task import Work
from sim_npu.errors import Check, UnsupportedError
from sim_npu.gate import Call
from sim_npu.ops.collective.chips import is_a3
from sim_npu.ops.collective.fused_experts import DispatchFfnCombine, FusedExperts, Parcels
from sim_npu.ops.define.params import Text, param
from sim_npu.tensor import Format
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.calls import bridge
from sim_npu.torch_backend.calls.experts import is_stacked, table
from sim_npu.torch_backend.calls.modes import in_earnest, note_written
from sim_npu.torch_backend.calls.overloads import define
from sim_npu.torch_backend.calls.wrapping import require_format
from sim_npu.torch_backend.distributed import checks, ragged
from sim_npu.torch_backend.distributed.agreement import Intent
from sim_npu.torch_backend.distributed.calls import group_named
from sim_npu.torch_backend.distributed.communicator import LONGEST_PLACE
from sim_npu.torch_backend.distributed.hccl import communicator

_CALL = "dispatch_ffn_combine"
_LISTS = {16: ("weight",), 8: ("weight", "scale"), 4: ("weight", "scale", "bias")}
"""Those that are read, by the bits of a weight."""


class OnGroup(FusedExperts):
    """Comes before an operator among a class's bases, and lets it reach the other ranks."""

    group: str = param("", Text(), "The name of the group.")

    called: ClassVar[str]
    dropped_rows: ClassVar[Check]

    @property
    def name(self) -> str:
        return type(self).__bases__[-1].__name__

    def swap(self, call: Call, step: str, parcels: Parcels) -> Parcels | None:
        scheduler, axes = backend.stream().scheduler, self.axes(call)
        arrived: Parcels | None = parcels
        if link := communicator(self.group).link:
            terms = {"dtype": f"{call['x'].dtype}", "weight_bits": self.weight_bits}
            terms |= {name: axes[name] for name in ("width", "choices", "experts")}
            place = scheduler.running.place[-LONGEST_PLACE:]
            intent = Intent(f"{self.called}'s {step}", place, terms, {}, {})
            arrived = ragged.swap(scheduler, link, intent, parcels)
        if step == "dispatch" and arrived and (rows := len(arrived.records)) > self.max_output_size:
            problem = f"{self.called}: expected at most {self.max_output_size} rows, got {rows}"
            scheduler.sanitizer.report([self.dropped_rows.finding(problem)])
        return arrived

    def launch(self, inputs: list[Any], outputs: Sequence[Any] = ()) -> list[torch.Tensor]:
        x, ids, *_ = inputs
        bridge.check(self, inputs)
        self._travel("dispatch", x, ids, 1 if self._is_quantised else 2)
        results = bridge.launch(self, inputs, outputs, aclnn=True)
        self._travel("combine", x, ids, 2)
        return results

    @in_earnest
    def _travel(self, step: str, x: torch.Tensor, ids: torch.Tensor, itemsize: int) -> None:
        """The time that rows spend between ranks. The estimate overlaps none with arithmetic."""
        (comm := communicator(self.group)).prepare()
        if comm.link:
            tokens, choices = ids.shape
            demand = work.token_exchange(
                f"moe_{step}", tokens, choices, x.shape[1], itemsize, comm.size
            )
            backend.stream().submit(Work(f"{self.called}'s {step}", lambda: None, demand=demand))


class _Dispatch(OnGroup, DispatchFfnCombine):
    called, dropped_rows = _CALL, checks.DROPPED_ROWS


def _operands(a: SimpleNamespace, bits: int) -> list[torch.Tensor]:
    """The weights and their tables, in the operator's order."""
    lists = {f"{kind}{layer}": vars(a)[f"{kind}{layer}"] for layer in "12" for kind in _LISTS[bits]}
    if not a.weight1 or len({*map(len, lists.values())}) > 1:
        got = ", ".join(f"{len(tensors)} in {name}" for name, tensors in lists.items())
        raise checks.FUSED_LISTS.error(f"{_CALL}: expected lists of one length, got {got}")
    operands = []
    for name, tensors in lists.items():
        if name.startswith("weight"):
            named = {f"{name}[{at}]": each for at, each in enumerate(tensors)}
            require_format(_CALL, Format.FRACTAL_NZ, named)
            operands += tensors
            continue
        operands.append(whole := table(_CALL, name, tensors, is_stacked(a.weight1)))
        if bits == 4 and name.startswith("scale") and whole.ndim == 3 and whole.shape[1] > 1:
            raise UnsupportedError(
                f"{_CALL} {name}: only one scale for each column is modelled, "
                f"got {list(whole.shape)}."
            )
    return operands


@define(
    "_C_ascend",
    f"{_CALL}(Tensor x, Tensor[] weight1, Tensor[] weight2, Tensor expert_idx, Tensor[] scale1, "
    "Tensor[] scale2, Tensor[] bias1, Tensor[] bias2, Tensor probs, str group, "
    "int max_output_size, Tensor(a!) out, Tensor(b!) expert_token_nums, "
    "Tensor? x_active_mask=None, float swiglu_limit=1000000.0, int world_size=0) -> ()",
)
def _dispatch_ffn_combine(a: SimpleNamespace) -> None:
    """DispatchFfnCombine: a whole layer of experts over a group, on an A3."""
    if not is_a3(chip := backend.device().chip):
        raise checks.ONLY_A3.error(f"{_CALL}: expected an Atlas A3, got {chip.name}")
    comm = group_named(_CALL, a.group, a.world_size or None)
    bits = {torch.int8: 8, torch.int32: 4}.get(a.weight1[0].dtype, 16) if a.weight1 else 16
    inputs = [a.x, a.expert_idx, a.probs, a.x_active_mask, *_operands(a, bits)]
    params = bridge.made(
        _Dispatch,
        weight_bits=bits,
        weight_count=0 if is_stacked(a.weight1) else len(a.weight1),
        max_output_size=a.max_output_size,
        swiglu_limit=a.swiglu_limit,
        world_size=comm.size,
        buffer_bytes=comm.buffer_bytes,
        group=a.group,
    )
    counts = a.expert_token_nums
    flat = counts[0] if counts.ndim == 2 and len(counts) == 1 else counts
    params.launch(inputs, [a.out, flat, None][: len(params.outputs)])
    note_written(counts)
