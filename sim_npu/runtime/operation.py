"""ATB's operation: the launch path in separate steps, with what it remembers between them."""

import threading
from collections.abc import Iterable, Sequence

from sim_npu._forks import freed_in_child
from sim_npu.device import Device, Stream
from sim_npu.device.eager import require_eager
from sim_npu.errors import Finding, Hazard, LaunchError, Phase, UnsupportedError
from sim_npu.ops.define.protocol import Cost, Operator
from sim_npu.runtime import hazards
from sim_npu.runtime.arguments import (
    WRAP_ARRAYS,
    check_memory,
    check_workspace,
    expect,
    in_slot_order,
    tensors_of,
)
from sim_npu.runtime.context import Context, default_context
from sim_npu.runtime.launch import Launch
from sim_npu.runtime.launcher import Launcher
from sim_npu.runtime.plan import FirstRoute, Plan
from sim_npu.runtime.refusals import FROZEN_DESCS, NO_SETUP, NULL_STREAM, OTHER_CONTEXT, STREAM_ID
from sim_npu.tensor import Tensor, TensorDesc, VariantPack


class Operation:
    """An operator created on a device.

    `op(*inputs)` does a whole launch. `infer_shape`, `setup` and `execute` are its steps, and
    refuse what ATB refuses with the same status, as a `LaunchError`.
    """

    def __init__(self, params: Operator, device: Device) -> None:
        self._launcher = Launcher(params, device)
        self.params = params
        self.device = device
        self.signature = self._launcher.signature
        self.stream_id = 0
        """Which of the context's streams this operation launches on."""
        self._setup: Plan | None = None
        self._context: Context | None = None
        self._cached: Plan | None = None
        self._inherited: Finding | None = None
        """Set if `_cached` is what the cache kept of a setup that was refused."""
        self._bound = VariantPack()
        self._captured: Plan | None = None
        self._route = FirstRoute()
        self._lock = freed_in_child(threading.RLock())

    def __repr__(self) -> str:
        return f"Operation({self.params!r}, {self.device!r})"

    def infer_shape(self, descs: Iterable[TensorDesc]) -> list[TensorDesc]:
        """The outputs' descriptors. It needs no data and allocates nothing."""
        return self._launcher.infer_shape(descs)

    def setup(self, pack: VariantPack, *, context: Context | None = None) -> int:
        """Checks the pack, reads its host data and plans. Returns the workspace size in bytes.

        Device buffers are not needed yet. One setup serves any number of executes.
        """
        with self._lock:
            if context is None:
                context = default_context(self.device)
            else:
                expect(self.signature, Context, [context], "Build one with Context(device).")
            tensors_of(self.signature, pack)
            if self._captured and context.launch_mode == "graph":
                return self._rebind_capture(self._captured, pack)
            self._setup = self._captured = None
            self._launcher.check(pack)
            snapshot = pack.copy()
            hit = self._hits_cache(snapshot)
            setup = self._reuse(snapshot) if hit else self._plan(snapshot)
            if not 0 <= self.stream_id < len(context.streams):
                problem = f"expected a stream id below {len(context.streams)}, got {self.stream_id}"
                raise STREAM_ID.error(f"{self.params.name}: {problem}")
            if not hit:
                self._inherited = None
            self._setup = self._cached = setup
            self._context, self._bound = context, snapshot
            return setup.workspace_bytes

    def _rebind_capture(self, captured: Plan, pack: VariantPack) -> int:
        """Setup after a capture in graph launch mode: new addresses, and nothing else."""
        if not captured.pack.same_descs(pack):
            change = next(hazards.differing_descs(captured.call, pack), None)
            problem = f" {change}" if change else ": the tensor count differs"
            raise FROZEN_DESCS.error(
                f"{self.params.name}{problem}, but a capture freezes descriptors"
            )
        self._bound = pack.copy()
        return captured.workspace_bytes

    def _hits_cache(self, pack: VariantPack) -> bool:
        """The setup cache has one entry, keyed by the input descriptors alone."""
        cached = self._cached
        return bool(cached and self.params.reuses_plan and cached.pack.same_input_descs(pack))

    def _reuse(self, pack: VariantPack) -> Plan:
        assert self._cached is not None
        call = self._launcher.outline(pack).anew(pack)
        call.findings += [self._inherited] if self._inherited else []
        self._route.check(self.params, call)
        return self._cached._replace(call=call, pack=pack)

    def _plan(self, pack: VariantPack, phase: Phase = "setup") -> Plan:
        launcher = self._launcher
        call = launcher.outline(pack).anew(pack)
        try:
            launcher.read_host(call, phase)
        except LaunchError as failure:  # The real stack keeps the key all the same.
            call = call.anew(pack)
            problem = f"was refused, then set up again: {failure.message[:-1]}"
            self._inherited = hazards.FAILED_SETUP.found(call, problem).finding
            self._cached = Plan(self.device, launcher.operator, call, pack)
            raise
        self._route.check(self.params, call)
        return launcher.plan_call(call, pack)

    def execute(
        self, pack: VariantPack, *, workspace: Tensor | None = None, context: Context | None = None
    ) -> None:
        """Launches setup's descriptors and host data on this pack's memory.

        A pack with no tensors at all launches on the memory last given.
        """
        require_eager(self.params.name)
        with self._lock:
            if self._captured:
                plan, changes = self._replay(self._captured, pack)
                given = self._bound
            else:
                plan, given = self._bind(pack, workspace, context)
                differing = hazards.differing_descs(plan.call, given)
                changes = [
                    *(hazards.CHANGED_DESC.found(plan.call, each) for each in differing),
                    *hazards.stale_host_data(plan.call, given),
                    *plan.operator.executing(plan.call, plan.details),
                ]
                if self._context and self._context.launch_mode == "graph":
                    self._captured = plan
            self._stream().submit(Launch(plan.on(self._bound), given=given, changes=changes))

    def prelaunch(
        self, pack: VariantPack, *, workspace: Tensor | None = None, context: Context | None = None
    ) -> None:
        """Makes every check that `execute` makes and binds the memory, but launches nothing."""
        with self._lock:
            self._bind(pack, workspace, context)

    def _bind(
        self, pack: VariantPack, workspace: Tensor | None, context: Context | None
    ) -> tuple[Plan, VariantPack]:
        """The plan, and the pack that stands for the caller's."""
        setup = self._require_setup()
        self._stream()
        if context is not None and context is not self._context:
            problem = "expected the context given to setup, got another"
            raise OTHER_CONTEXT.error(f"{self.signature.name}: {problem}")
        check_workspace(self.signature, workspace, setup.workspace_bytes)
        if tensors_of(self.signature, pack):
            check_memory(self.signature, setup.pack, pack)
            self._bound = setup.pack.rebind(pack)
        return setup.require(), pack if pack.inputs or pack.outputs else self._bound

    def _replay(self, captured: Plan, pack: VariantPack) -> tuple[Plan, list[Hazard]]:
        """Execute after a capture: the latest setup's memory, whose host data is read again."""
        plan = self._setup = self._plan(self._bound, "execute").require()
        changes = [*hazards.stale_host_data(plan.call, pack)]
        changes += hazards.other_buffers(plan.call, self._bound, pack)
        before, now = self.params.variant(captured.details), self.params.variant(plan.details)
        if before != now:
            raise UnsupportedError(
                f"{self.params.name} was captured on {before}, and these lengths call for {now}. "
                "What the captured kernel makes of them is not modelled. Capture a separate "
                "operation for these lengths."
            )
        return plan, changes

    def _stream(self) -> Stream:
        stream = self._context.stream(self.stream_id) if self._context else None
        if stream is None:
            raise NULL_STREAM.error(f"{self.signature.name}: its stream in the context is null")
        return stream

    def _require_setup(self) -> Plan:
        if self._setup is None:
            problem = "there was no setup, or the latest one failed"
            raise NO_SETUP.error(f"{self.signature.name}: {problem}")
        return self._setup

    def cost(self) -> Cost:
        """The FLOPs and bytes of the launch that is set up."""
        setup = self._require_setup()
        return Cost(0, 0) if setup.failure or self._inherited else setup.cost()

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
