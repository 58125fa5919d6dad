"""The one launch path: create, infer-shape, setup, execute."""

import functools
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sim_npu._forks import freed_in_child
from sim_npu.device import Device, Stream
from sim_npu.device.eager import require_eager
from sim_npu.errors import Finding, LaunchError, Phase, Status
from sim_npu.gate import Call, Signature, Stage
from sim_npu.gate.gate import check_count, check_descs, enforce
from sim_npu.ops.define.protocol import Cost, Hazard, Operator
from sim_npu.runtime import hazards
from sim_npu.runtime.arguments import (
    WRAP_ARRAYS,
    check_memory,
    check_workspace,
    expect,
    in_slot_order,
    refusal,
    tensors_of,
)
from sim_npu.runtime.context import Context, default_context
from sim_npu.runtime.launch import Launch
from sim_npu.tensor import Tensor, TensorDesc, VariantPack, align_up

_WORKSPACE_ALIGNMENT = 512


@functools.lru_cache(maxsize=1024)
def _signature(params: Operator, relax: frozenset[str]) -> Signature:
    """One object per parameter set, since the gate's memo goes by its identity."""
    signature = params.signature()
    return replace(signature, rules=tuple(r for r in signature.rules if r.name not in relax))


@dataclass(frozen=True)
class _Setup:
    """What a successful setup leaves for execute."""

    pack: VariantPack
    context: Context
    call: Call
    inferred: tuple[TensorDesc, ...]
    workspace_bytes: int
    plan: Any = None
    planning_failure: LaunchError | None = None
    inherited: Finding | None = None
    """Set if this is what the cache kept of a setup that was refused."""

    def require_plan(self) -> None:
        """Raises a copy: the one kept here would form a cycle with its traceback's buffers."""
        if failure := self.planning_failure:
            raise LaunchError(failure.message, failure.status, failure.phase, failure.rule)


class Operation:
    """An operator created on a device.

    `op(*inputs)` does a whole launch. `infer_shape`, `setup` and `execute` are its steps, and
    refuse what ATB refuses with the same status, as a `LaunchError`.
    """

    def __init__(self, params: Operator, device: Device) -> None:
        if not isinstance(params, Operator) or not isinstance(device, Device):
            got = f"{type(params).__name__}, {type(device).__name__}"
            raise TypeError(f"Expected Operation(sim_npu.ops parameters, Device), got ({got}).")
        blank = Call(Signature(params.name), device.chip)
        rules = (rule for rule in params.creation_rules() if rule.name not in device.relax)
        enforce(rules, blank, "create", Stage.CREATE)
        self.params = params
        self.device = device
        self.signature = _signature(params, device.relax)
        self._operator = params.instantiate(device)
        self.stream_id = 0
        """Which of the context's streams this operation launches on."""
        self._setup: _Setup | None = None
        self._cached: _Setup | None = None
        self._bound: VariantPack | None = None
        self._captured: _Setup | None = None
        self._route = ""
        self._passed: dict[Phase, object] = {}
        self._inferred: tuple[tuple[TensorDesc, ...], tuple[TensorDesc, ...]] | None = None
        self._lock = freed_in_child(threading.RLock())

    def __repr__(self) -> str:
        return f"Operation({self.params!r}, {self.device!r})"

    def infer_shape(self, descs: Iterable[TensorDesc]) -> list[TensorDesc]:
        """The outputs' descriptors. It needs no data and allocates nothing."""
        inputs = tuple(desc.desc if isinstance(desc, Tensor) else desc for desc in descs)
        expect(self.signature, TensorDesc, inputs, "Build one with TensorDesc(dtype, shape).")
        check_count(self.signature, "inputs", len(inputs), "infer_shape")
        self._gate("infer_shape", inputs, tuple(desc.is_empty for desc in inputs))
        return list(self._infer(inputs))

    def _gate(self, phase: Phase, descs: tuple[TensorDesc, ...], empty: tuple[bool, ...]) -> None:
        """Comparing with what passed last is quicker still than hashing for the gate's memo."""
        if self._passed.get(phase) != (descs, empty):
            check_descs(self.signature, self.device.chip, phase, descs, empty)
            self._passed[phase] = descs, empty

    def _infer(self, inputs: tuple[TensorDesc, ...]) -> tuple[TensorDesc, ...]:
        last = self._inferred
        if last is None or last[0] != inputs:
            outputs = self._operator.infer(Call(self.signature, self.device.chip, inputs))
            last = self._inferred = inputs, tuple(outputs)
        return last[1]

    def setup(self, pack: VariantPack, *, context: Context | None = None) -> int:
        """Checks the pack, reads its host data and plans. Returns the workspace size in bytes.

        Device buffers are not needed yet. One setup serves any number of executes.
        """
        with self._lock:
            if context is None:
                context = default_context(self.device)
            else:
                expect(self.signature, Context, [context], "Build one with Context(device).")
            tensors = tensors_of(self.signature, pack)
            if self._captured and context.launch_mode == "graph":
                return self._rebind_capture(self._captured, pack)
            self._setup = self._captured = None
            check_count(self.signature, "inputs", len(pack.inputs), "setup")
            check_count(self.signature, "outputs", len(pack.outputs), "setup")
            descs = tuple(tensor.desc for tensor in tensors)
            empty = tuple(tensor.is_empty for tensor in tensors)
            self._gate("setup", descs, empty)
            snapshot = pack.copy()
            call = Call(self.signature, self.device.chip, descs)
            setup = self._reuse(snapshot, context, call) or self._plan(snapshot, context, call)
            if not 0 <= self.stream_id < len(context.streams):
                raise LaunchError(
                    f"{self.params.name}: expected a stream id below {len(context.streams)}, got "
                    f"{self.stream_id}. Give the context more streams.",
                    Status.ERROR_OUT_OF_HOST_MEMORY,
                    "setup",
                    "launch.stream-id",
                )
            self._setup = self._cached = setup
            self._bound = snapshot
            return setup.workspace_bytes

    def _rebind_capture(self, captured: _Setup, pack: VariantPack) -> int:
        """Setup after a capture in graph launch mode: new addresses, and nothing else."""
        if not captured.pack.same_descs(pack):
            change = next(
                hazards.differing_descs(captured.call, pack), ": the tensor count differs"
            )
            raise LaunchError(
                f"{self.params.name}{change}, but a capture freezes descriptors. Pad to the "
                "captured shapes, or use one operation for each shape.",
                Status.ERROR_INVALID_TENSOR_DIM,
                "setup",
                "replay.descriptors",
            )
        self._bound = pack.copy()
        return captured.workspace_bytes

    def _reuse(self, pack: VariantPack, context: Context, call: Call) -> _Setup | None:
        """The setup cache: one entry, keyed by the input descriptors alone."""
        cached = self._cached
        if cached and self.params.reuses_plan and cached.pack.same_input_descs(pack):
            call.findings += [cached.inherited] if cached.inherited else []
            return replace(cached, pack=pack, context=context, call=call)
        return None

    def _plan(
        self, pack: VariantPack, context: Context, call: Call, phase: Phase = "setup"
    ) -> _Setup:
        rules, call = self.signature.late_rules, call.on(pack)
        try:
            enforce(rules, call, phase, Stage.HOST)
        except LaunchError as failure:  # The real stack keeps the key all the same.
            stale = hazards.FAILED_SETUP.found(
                call, f"was refused, then set up again: {failure.message[:-1]}"
            )
            self._cached = _Setup(pack, context, call, (), 0, inherited=stale.finding)
            raise
        route = self.params.route(call)
        self._route = self._route or route
        if route != self._route:
            problem = f"was first set up for {self._route}, and now for {route}"
            call.findings.append(hazards.CHANGED_ROUTE.found(call, problem).finding)
        operator, plan, deferred = self._operator, None, None
        try:
            enforce(rules, call, "execute", Stage.PLAN)
            plan = operator.plan(call)
        except LaunchError as failure:
            if failure.phase != "execute":
                raise
            deferred = failure.with_traceback(None)  # The real stack only logs this for now.
        workspace_bytes = align_up(operator.scratch_bytes(call), _WORKSPACE_ALIGNMENT)
        inferred = operator.written(call) or self._infer(tuple(t.desc for t in pack.inputs))
        return _Setup(pack, context, call, tuple(inferred), workspace_bytes, plan, deferred)

    def execute(
        self, pack: VariantPack, *, workspace: Tensor | None = None, context: Context | None = None
    ) -> None:
        """Launches setup's descriptors and host data on this pack's memory.

        A pack with no tensors at all launches on the memory last given.
        """
        require_eager(self.params.name)
        with self._lock:
            if self._captured:
                stream, launch = self._replay(self._captured, pack)
            else:
                stream, launch = self._bind(pack, workspace, context)
                launch.warn(self._operator.executing(launch.call, launch.plan))
                if self._require_setup().context.launch_mode == "graph":
                    self._captured = self._setup
            stream.submit(launch)

    def prelaunch(
        self, pack: VariantPack, *, workspace: Tensor | None = None, context: Context | None = None
    ) -> None:
        """Makes every check that `execute` makes and binds the memory, but launches nothing."""
        with self._lock:
            self._bind(pack, workspace, context)

    def _bind(
        self, pack: VariantPack, workspace: Tensor | None, context: Context | None
    ) -> tuple[Stream, Launch]:
        setup = self._require_setup()
        stream = self._stream(setup)
        if context is not None and context is not setup.context:
            problem = ": expected the context given to setup, got another. Pass the same one."
            raise refusal(self.signature, "launch.context", problem)
        check_workspace(self.signature, workspace, setup.workspace_bytes)
        if tensors_of(self.signature, pack):
            check_memory(self.signature, setup.pack, pack)
            self._bound = setup.pack.rebind(pack)
        setup.require_plan()
        assert self._bound is not None
        given = pack if pack.inputs or pack.outputs else self._bound
        changes = [*hazards.changed_descs(setup.call, given)]
        changes += hazards.stale_host_data(setup.call, given)
        return stream, self._launch(setup, given, changes)

    def _replay(self, captured: _Setup, pack: VariantPack) -> tuple[Stream, Launch]:
        """Execute after a capture: the latest setup's memory, whose host data is read again."""
        bound = self._bound
        assert bound is not None
        call = Call(self.signature, self.device.chip, list(captured.call.descs.values()))
        setup = self._plan(bound, captured.context, call, phase="execute")
        setup.require_plan()
        changes = [*hazards.stale_host_data(setup.call, pack)]
        changes += hazards.other_buffers(call, bound, pack)
        before, now = self.params.variant(captured.plan), self.params.variant(setup.plan)
        if before != now:
            problem = f"was captured on {before}, and these lengths call for {now}"
            changes.append(hazards.VARIANT.found(call, problem))
        self._setup = setup
        return self._stream(captured), self._launch(setup, bound, changes)

    def _launch(self, setup: _Setup, given: VariantPack, warnings: list[Hazard]) -> Launch:
        assert self._bound is not None
        return Launch(
            self.device,
            self._operator,
            setup.call,
            setup.plan,
            setup.inferred,
            self._bound,
            given=given,
            warnings=warnings,
        )

    def _stream(self, setup: _Setup) -> Stream:
        if (stream := setup.context.stream(self.stream_id)) is None:
            fix = "Set context.streams = [device.default_stream]."
            raise refusal(
                self.signature, "launch.stream", f": its stream in the context is null. {fix}"
            )
        return stream

    def _require_setup(self) -> _Setup:
        if self._setup is None:
            problem = ": there was no setup, or the latest one failed. Call setup first."
            raise refusal(self.signature, "launch.setup-first", problem)
        return self._setup

    def cost(self) -> Cost:
        """The FLOPs and bytes of the launch that is set up."""
        setup = self._require_setup()
        if setup.planning_failure or setup.inherited:
            return Cost(0, 0)
        return self._operator.cost(setup.call, setup.plan)

    def __call__(
        self,
        *inputs: Tensor,
        out: Tensor | Sequence[Tensor] | None = None,
        context: Context | None = None,
        **named: Tensor,
    ) -> tuple[Tensor, ...]:
        """Infers shapes, allocates zeroed outputs unless `out` is given, sets up and executes.

        Inputs go by position or by slot name, and optional ones may be left out. An in-place
        output is the input tensor itself.
        """
        require_eager(self.params.name)
        tensors = in_slot_order(self.signature, inputs, named)
        expect(self.signature, Tensor, tensors, WRAP_ARRAYS)
        descs = self.infer_shape([tensor.desc for tensor in tensors])
        if out is None:
            by_name = dict(zip(self.signature.slots, tensors, strict=False))
            out = [
                by_name[slot.in_place] if slot.in_place else self.device.zeros(desc)
                for slot, desc in zip(self.signature.outputs, descs, strict=True)
            ]
        pack = VariantPack(tensors, list(out) if isinstance(out, Iterable) else [out])
        with self._lock:
            earlier = self._cached
            try:
                self.setup(pack, context=context)
                self.execute(pack, context=context)
            finally:
                if self._cached is not earlier:  # Queued launches may rely on an earlier setup.
                    self._let_go()
        return tuple(pack.outputs)

    def _let_go(self) -> None:
        """Forgets the buffers of a whole launch, so that dropping a tensor releases its memory."""
        if self._cached and not self._captured:
            self._bound = self._cached.pack
            for tensor in self._bound.inputs + self._bound.outputs:
                tensor.buffer = None
