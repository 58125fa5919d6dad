"""The one launch path: create, infer shapes, check, plan, launch."""

import functools
from collections.abc import Iterable
from dataclasses import replace

from sim_npu.device import Chip, Device
from sim_npu.device.eager import require_eager
from sim_npu.errors import LaunchError, Phase
from sim_npu.gate import Call, Signature, Stage
from sim_npu.gate.gate import check_count, check_descs, enforce
from sim_npu.ops.define.protocol import Operator
from sim_npu.runtime.arguments import check_memory, expect, tensors_of
from sim_npu.runtime.context import default_context
from sim_npu.runtime.launch import Launch
from sim_npu.runtime.plan import Plan
from sim_npu.tensor import Tensor, TensorDesc, VariantPack, align_up

_WORKSPACE_ALIGNMENT = 512


@functools.lru_cache(maxsize=1024)
def _create(params: Operator, chip: Chip, relax: frozenset[str]) -> Signature:
    """One object per parameter set, since the gate's memo goes by its identity."""
    rules = (rule for rule in params.creation_rules() if rule.name not in relax)
    enforce(rules, Call(Signature(params.name), chip), "create", Stage.CREATE)
    signature = params.signature()
    return replace(signature, rules=tuple(r for r in signature.rules if r.name not in relax))


def _infer(
    operator: Operator, signature: Signature, chip: Chip, inputs: tuple[TensorDesc, ...]
) -> tuple[TensorDesc, ...]:
    return tuple(operator.infer(Call(signature, chip, inputs)))


_infer_once = functools.lru_cache(maxsize=4096)(_infer)


class Launcher:
    """Launches `params` on `device`, each time as a new `Operation` would.

    Build one for each call: that is a look-up. Creation, the gate and shape inference are cached
    for all threads by parameters, chip and descriptors, so no tensor or device is kept alive.

    `label` stands for the operator's name in messages.
    """

    def __init__(self, params: Operator, device: Device, label: str = "") -> None:
        if not isinstance(params, Operator) or not isinstance(device, Device):
            got = f"{type(params).__name__}, {type(device).__name__}"
            raise TypeError(f"Expected Operation(sim_npu.ops parameters, Device), got ({got}).")
        signature = _create(params, device.chip, device.relax)
        self.signature = replace(signature, name=label) if label else signature
        self.device, self.operator = device, params.instantiate(device)
        # A graph's instance holds its device, and so has a memo of its own.
        self._infer = _infer_once if self.operator is params else functools.lru_cache(1)(_infer)

    def infer_shape(self, descs: Iterable[TensorDesc | Tensor]) -> list[TensorDesc]:
        """The outputs' descriptors. It needs no data and allocates nothing."""
        signature, chip = self.signature, self.device.chip
        inputs = tuple(desc.desc if isinstance(desc, Tensor) else desc for desc in descs)
        expect(signature, TensorDesc, inputs, "Build one with TensorDesc(dtype, shape).")
        check_count(signature, "inputs", len(inputs), "infer_shape")
        check_descs(signature, chip, "infer_shape", inputs, tuple(d.is_empty for d in inputs))
        return list(self._infer(self.operator, signature, chip, inputs))

    def plan(self, pack: VariantPack, *, gate: bool = True) -> Plan:
        """Checks a pack, reads its host data and plans. Device buffers are not needed yet."""
        if gate:
            self.check(pack)
        return self.plan_call(self.read_host(pack), pack)

    def launch(self, pack: VariantPack) -> None:
        """Plans, and launches on the current stream."""
        require_eager(self.signature.name)
        plan = self.plan(pack)
        check_memory(self.signature, pack, pack)
        launch = Launch(plan.require().on(pack.copy()), given=pack)
        default_context(self.device)  # For its tiling pool.
        self.device.current_stream.submit(launch)

    # The steps of `plan`, between which `Operation` consults its setup cache.

    def check(self, pack: VariantPack) -> None:
        """Everything that setup decides from descriptors."""
        tensors = tensors_of(self.signature, pack)
        check_count(self.signature, "inputs", len(pack.inputs), "setup")
        check_count(self.signature, "outputs", len(pack.outputs), "setup")
        descs, empty = tuple(t.desc for t in tensors), tuple(t.is_empty for t in tensors)
        check_descs(self.signature, self.device.chip, "setup", descs, empty)

    def call(self, pack: VariantPack) -> Call:
        descs = [tensor.desc for tensor in pack.inputs + pack.outputs]
        return Call(self.signature, self.device.chip, descs).on(pack)

    def read_host(self, pack: VariantPack, phase: Phase = "setup") -> Call:
        call = self.call(pack)
        enforce(self.signature.late_rules, call, phase, Stage.HOST)
        return call

    def plan_call(self, call: Call, pack: VariantPack) -> Plan:
        operator, details, failure = self.operator, None, None
        try:
            enforce(self.signature.late_rules, call, "execute", Stage.PLAN)
            details = operator.plan(call)
        except LaunchError as error:
            if error.phase != "execute":
                raise
            failure = error.with_traceback(None)
        workspace = align_up(operator.scratch_bytes(call), _WORKSPACE_ALIGNMENT)
        inputs = tuple(tensor.desc for tensor in pack.inputs)
        written = operator.written(call) or self._infer(operator, self.signature, call.chip, inputs)
        return Plan(self.device, operator, call, pack, details, tuple(written), workspace, failure)
