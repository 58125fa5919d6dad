"""The one launch path: create, infer-shape, setup, execute."""

import functools
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sim_npu.device import Device, Stream
from sim_npu.errors import Finding, LaunchError, Phase, Status
from sim_npu.gate import Call, Signature, Stage
from sim_npu.gate.gate import check_count, check_descs, enforce
from sim_npu.ops.base import Cost, Hazard, Operator
from sim_npu.runtime import hazards
from sim_npu.runtime.context import Context, default_context
from sim_npu.runtime.launch import Launch
from sim_npu.tensor import Tensor, TensorDesc, VariantPack, align_up

_WORKSPACE_ALIGNMENT = 512


@functools.lru_cache(maxsize=1024)
def _signature(params: Operator) -> Signature:
    """One object per parameter set, since the gate's memo goes by its identity."""
    return params.signature()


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
        enforce(params.creation_rules(), blank, "create", Stage.CREATE)
        self.params = params
        self.device = device
        self.signature = _signature(params)
        self.stream_id = 0
        """Which of the context's streams this operation launches on."""
        self._setup: _Setup | None = None
        self._cached: _Setup | None = None
        self._bound: VariantPack | None = None
        self._captured: _Setup | None = None
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"Operation({self.params!r}, {self.device!r})"

    def infer_shape(self, descs: Iterable[TensorDesc]) -> list[TensorDesc]:
        """The outputs' descriptors. It needs no data and allocates nothing."""
        inputs = tuple(desc.desc if isinstance(desc, Tensor) else desc for desc in descs)
        self._expect(TensorDesc, inputs, "Build one with TensorDesc(dtype, shape).")
        check_count(self.signature, "inputs", len(inputs), "infer_shape")
        empty = tuple(desc.is_empty for desc in inputs)
        check_descs(self.signature, self.device.chip, "infer_shape", inputs, empty)
        return list(self.params.infer(Call(self.signature, self.device.chip, inputs)))

    def setup(self, pack: VariantPack, *, context: Context | None = None) -> int:
        """Checks the pack, reads its host data and plans. Returns the workspace size in bytes.

        Device buffers are not needed yet. One setup serves any number of executes.
        """
        with self._lock:
            context = context or default_context(self.device)
            tensors = self._tensors(pack)
            if self._captured and context.launch_mode == "graph":
                return self._rebind_capture(self._captured, pack)
            self._setup = self._captured = None
            check_count(self.signature, "inputs", len(pack.inputs), "setup")
            check_count(self.signature, "outputs", len(pack.outputs), "setup")
            descs = tuple(tensor.desc for tensor in tensors)
            empty = tuple(tensor.is_empty for tensor in tensors)
            check_descs(self.signature, self.device.chip, "setup", descs, empty)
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
        rules, call = self.signature.rules, call.on(pack)
        try:
            enforce(rules, call, phase, Stage.HOST)
        except LaunchError as failure:  # The real stack keeps the key all the same.
            stale = hazards.FAILED_SETUP.found(
                call, f"was refused, then set up again: {failure.message[:-1]}"
            )
            self._cached = _Setup(pack, context, call, (), 0, inherited=stale.finding)
            raise
        workspace_bytes = align_up(self.params.scratch_bytes(call), _WORKSPACE_ALIGNMENT)
        setup = _Setup(pack, context, call, tuple(self.params.infer(call)), workspace_bytes)
        try:
            enforce(rules, call, "execute", Stage.PLAN)
        except LaunchError as failure:  # The real stack only logs this, and fails the execute.
            return replace(setup, planning_failure=failure.with_traceback(None))
        return replace(setup, plan=self.params.plan(call))

    def execute(
        self, pack: VariantPack, *, workspace: Tensor | None = None, context: Context | None = None
    ) -> None:
        """Launches setup's descriptors and host data on this pack's memory.

        A pack with no tensors at all launches on the memory last given.
        """
        with self._lock:
            if self._captured:
                stream, launch = self._replay(self._captured, pack)
            else:
                stream, launch = self._bind(pack, workspace, context)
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
            raise self._refusal("launch.context", problem)
        self._check_workspace(workspace, setup.workspace_bytes)
        if self._tensors(pack):
            self._check_memory(setup.pack, pack)
            self._bound = setup.pack.rebind(pack)
        if failure := setup.planning_failure:
            raise LaunchError(failure.message, failure.status, failure.phase, failure.rule)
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
        if setup.planning_failure:
            raise setup.planning_failure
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
            self.params,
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
            raise self._refusal("launch.stream", f": its stream in the context is null. {fix}")
        return stream

    def _require_setup(self) -> _Setup:
        if self._setup is None:
            problem = ": there was no setup, or the latest one failed. Call setup first."
            raise self._refusal("launch.setup-first", problem)
        return self._setup

    def _check_workspace(self, workspace: Tensor | None, needed: int) -> None:
        if workspace is None:
            return
        self._expect(Tensor, [workspace], "Allocate the workspace with device.empty.")
        if workspace.data_size < needed:
            problem = f": expected a workspace of {needed} bytes, got {workspace.data_size}."
            raise self._refusal("launch.workspace", f"{problem} Allocate what setup returned.")
        if needed and workspace.buffer is None:
            problem = ": the workspace has no device buffer. Allocate it with device.empty."
            raise self._refusal("launch.workspace", problem)

    def _check_memory(self, setup: VariantPack, pack: VariantPack) -> None:
        for side in ("inputs", "outputs"):
            slots, before, now = (getattr(each, side) for each in (self.signature, setup, pack))
            if len(now) != len(before):
                problem = f": expected {len(before)} {side} as at setup, got {len(now)}."
                raise self._refusal("launch.count", problem)
            for slot, planned, tensor in zip(slots, before, now, strict=True):
                if tensor.data_size != planned.desc.nbytes:
                    raise self._refusal(
                        "launch.data-size",
                        f" {self.signature.label(slot.name)}: expected {planned.desc.nbytes} "
                        f"bytes, as set up ({planned.desc}), got {tensor.data_size}. "
                        "Allocate the tensor, and set up again if its shape has changed.",
                    )
                if not tensor.has_data and not (slot.optional and tensor.is_empty):
                    raise self._refusal(
                        "launch.address",
                        f" {self.signature.label(slot.name)}: has neither a device nor a host "
                        "buffer. Allocate it with device.empty or device.tensor.",
                    )

    def _refusal(self, rule: str, problem: str) -> LaunchError:
        return LaunchError(self.params.name + problem, Status.ERROR_INVALID_PARAM, "execute", rule)

    def cost(self) -> Cost:
        """The FLOPs and bytes of the launch that is set up."""
        setup = self._require_setup()
        if setup.planning_failure or setup.inherited:
            return Cost(0, 0)
        return self.params.cost(setup.call, setup.plan)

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
        tensors = self._order(inputs, named)
        self._expect(Tensor, tensors, _WRAP_ARRAYS)
        descs = self.infer_shape([tensor.desc for tensor in tensors])
        if out is None:
            by_name = dict(zip(self.signature.slots, tensors, strict=False))
            out = [
                by_name[slot.in_place] if slot.in_place else self.device.zeros(desc)
                for slot, desc in zip(self.signature.outputs, descs, strict=True)
            ]
        pack = VariantPack(tensors, [out] if isinstance(out, Tensor) else list(out))
        with self._lock:
            self.setup(pack, context=context)
            self.execute(pack, context=context)
        return tuple(pack.outputs)

    def _order(self, inputs: Sequence[Tensor], named: dict[str, Tensor]) -> list[Tensor]:
        slots = self.signature.inputs
        given = {slot.name: tensor for slot, tensor in zip(slots, inputs, strict=False)}
        for spelling, tensor in named.items():
            name = self.signature.input_name(spelling)
            if name is None or name in given:
                problem = f"got {name} twice" if name else f"has no input {spelling!r} in this mode"
                raise self._miscount(problem)
            given[name] = tensor
        missing = [slot.name for slot in slots if slot.name not in given and not slot.optional]
        if missing:
            raise self._miscount(f"expected {len(slots)} inputs, but lacks {', '.join(missing)}")
        absent = Tensor()
        ordered = [given.get(slot.name) for slot in slots]
        return [absent if t is None else t for t in ordered] + list(inputs[len(slots) :])

    def _miscount(self, problem: str) -> LaunchError:
        names = ", ".join(slot.name for slot in self.signature.inputs)
        message = f"{self.params.name} {problem}. Its inputs are {names}."
        status = Status.ERROR_INVALID_IN_TENSOR_NUM
        return LaunchError(message, status, "infer_shape", "tensor.count")

    def _tensors(self, pack: VariantPack) -> list[Tensor]:
        self._expect(VariantPack, [pack], "Build one with VariantPack(inputs, outputs).")
        tensors = pack.inputs + pack.outputs
        self._expect(Tensor, tensors, _WRAP_ARRAYS)
        return tensors

    def _expect(self, kind: type, values: Iterable[Any], fix: str) -> None:
        for index, value in enumerate(values):
            if not isinstance(value, kind):
                got = f"{type(value).__name__} at position {index}"
                raise TypeError(f"{self.params.name}: expected a {kind.__name__}, got {got}. {fix}")


_WRAP_ARRAYS = "Wrap arrays with device.tensor, or with host_tensor for lengths."
