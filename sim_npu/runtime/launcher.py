"""The one launch path: create, infer shapes, check, plan, launch."""

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sim_npu import _shortcuts
from sim_npu.device import Chip, Device
from sim_npu.device.eager import require_eager
from sim_npu.errors import LaunchError, Phase
from sim_npu.gate import Call, Signature, Stage, by_shapes
from sim_npu.gate.gate import check_count, check_descs, enforce
from sim_npu.ops.define.protocol import Operator
from sim_npu.ops.define.remembering import MOST_COMPARED
from sim_npu.runtime.arguments import check_memory, expect, tensors_of
from sim_npu.runtime.context import default_context
from sim_npu.runtime.launch import Launch
from sim_npu.runtime.memo import remembered
from sim_npu.runtime.plan import Plan
from sim_npu.tensor import Tensor, TensorDesc, VariantPack, align_up

_WORKSPACE_ALIGNMENT = 512


def _create(
    params: Operator, chip: Chip, relax: frozenset[str], label: str
) -> tuple[Operator, Signature]:
    """These two objects serve all parameters that are the same, so the memo goes by identity."""
    rules = (rule for rule in params.creation_rules() if rule.name not in relax)
    enforce(rules, Call(Signature(params.name), chip), "create", Stage.CREATE)
    signature = params.signature()
    kept = tuple(rule for rule in signature.rules if rule.name not in relax)
    return params, replace(signature, name=label or signature.name, rules=kept)


def _infer(
    operator: Operator, signature: Signature, chip: Chip, inputs: tuple[TensorDesc, ...]
) -> tuple[TensorDesc, ...]:
    return tuple(operator.infer(Call(signature, chip, inputs)))


class _LastPlan(NamedTuple):
    given: object
    host_data: dict[str, np.ndarray]
    planned: tuple[Any, ...]


def _host_bytes(call: Call) -> list[tuple[str, bytes]] | None:
    """All that a plan depends on beside descriptors, unless that is too much to compare."""
    found = []
    for name in call.tensors:
        if (host := call.tensors[name].host) is not None:
            if host.nbytes > MOST_COMPARED:
                return None
            found += [(name, host.tobytes())]
    return found if _shortcuts.remembered else None


class Launcher:
    """Launches `params` on `device`, each time as a new `Operation` would.

    Build one for each call: that is a look-up in `memo`, as is all else that shapes settle.

    `label` stands for the operator's name in messages.
    """

    def __init__(self, params: Operator, device: Device, label: str = "") -> None:
        if not isinstance(params, Operator) or not isinstance(device, Device):
            got = f"{type(params).__name__}, {type(device).__name__}"
            raise TypeError(f"Expected Operation(sim_npu.ops parameters, Device), got ({got}).")
        setting = device.chip, device.relax, label
        first, self.signature = remembered((params._identity, *setting), _create, params, *setting)
        self.device, own = device, params.instantiate(device)
        self._owner: Operator | None
        if own is params:
            self.operator, self._owner = first, first
        else:  # A graph's instance has state and holds its device, so the memo must not see it.
            self.operator, self._owner, self._last = own, None, functools.lru_cache(1)(_infer)

    def infer_shape(self, descs: Iterable[TensorDesc | Tensor]) -> list[TensorDesc]:
        """The outputs' descriptors. It needs no data and allocates nothing."""
        signature = self.signature
        inputs = tuple([desc.desc if isinstance(desc, Tensor) else desc for desc in descs])
        expect(signature, TensorDesc, inputs, "Build one with TensorDesc(dtype, shape).")
        check_count(signature, "inputs", len(inputs), "infer_shape")
        self._gate("infer_shape", inputs, tuple([desc.is_empty for desc in inputs]))
        args = self.operator, signature, self.device.chip, inputs
        key = _infer, signature, inputs
        return list(remembered(key, _infer, *args) if self._owner else self._last(*args))

    def plan(self, pack: VariantPack, outline: Call | None = None) -> Plan:
        """Checks a pack, reads its host data and plans. Device buffers are not needed yet.

        With the `outline` of its descriptors, the gate is skipped.
        """
        if outline is None:
            self.check(pack)
        return self.plan_call(self.read_host((outline or self.outline(pack)).anew(pack)), pack)

    def launch(self, pack: VariantPack) -> None:
        """Plans, and launches on the current stream."""
        plan = self.plan(pack)
        check_memory(self.signature, pack, pack)
        self.submit(plan.on(pack.copy()), given=pack)

    def submit(
        self, plan: Plan, *, given: VariantPack | None = None, blank: Collection[str] = ()
    ) -> None:
        """Launches on the current stream. The options are `Launch`'s."""
        require_eager(self.signature.name)
        launch = Launch(plan.require(), given=given, blank=blank)
        default_context(self.device)  # For its tiling pool.
        self.device.current_stream.submit(launch)

    # The steps of `plan`, between which `Operation` consults its setup cache.

    def check(self, pack: VariantPack) -> None:
        """Everything that setup decides from descriptors."""
        tensors = tensors_of(self.signature, pack)
        check_count(self.signature, "inputs", len(pack.inputs), "setup")
        check_count(self.signature, "outputs", len(pack.outputs), "setup")
        self._gate("setup", tuple([t.desc for t in tensors]), tuple([t.is_empty for t in tensors]))

    def _gate(self, phase: Phase, descs: Sequence[TensorDesc], empty: Sequence[bool]) -> None:
        signature, seen = self.signature, (phase, descs, empty)
        remembered((check_descs, signature, *seen), check_descs, signature, self.device.chip, *seen)

    def outline(self, pack: VariantPack) -> Call:
        """The call without its tensors. It keeps what any launch of these descriptors works out."""
        descs = tuple([tensor.desc for tensor in pack.inputs + pack.outputs])
        key = Call, self.signature, descs
        return remembered(key, Call, self.signature, self.device.chip, descs, self._owner)

    def read_host(self, call: Call, phase: Phase = "setup") -> Call:
        """Every layer of a model makes the same call, so the last that passed is remembered."""
        last = call.known[Plan] if Plan in call.known else None  # noqa: SIM401
        if last and last.given == _host_bytes(call):
            call.host_data, call.planned = {**last.host_data}, last.planned
        else:
            enforce(self.signature.late_rules, call, phase, Stage.HOST)
        return call

    def plan_call(self, call: Call, pack: VariantPack) -> Plan:
        return Plan(self.device, self.operator, call, pack, *(call.planned or self._planned(call)))

    def _planned(self, call: Call) -> tuple[Any, ...]:
        """The rest of a `Plan`."""
        operator, details, failure = self.operator, None, None
        try:
            enforce(self.signature.late_rules, call, "execute", Stage.PLAN)
            details = operator.plan(call)
        except LaunchError as error:
            if error.phase != "execute":
                raise
            failure = error.with_traceback(None)
        workspace = align_up(operator.scratch_bytes(call), _WORKSPACE_ALIGNMENT)
        written = operator.written(call) or _inferred(operator, call)
        planned = details, tuple(written), workspace, failure
        given = _host_bytes(call)
        settled = given is not None and (given or operator.reuses_plan)
        if self._owner and settled and not (failure or call.findings):
            call.known[Plan] = _LastPlan(given, {**call.host_data}, planned)
        return planned


@by_shapes
def _inferred(operator: Operator, call: Call) -> Sequence[TensorDesc]:
    inputs = tuple(call[slot.name] for slot in call.signature.inputs)
    return _infer(operator, call.signature, call.chip, inputs)
