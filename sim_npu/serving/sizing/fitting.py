"""Will it fit, and how fast will it be? A model's decode step, from descriptors alone."""

import bisect
from collections import Counter
from dataclasses import dataclass, field, replace

from sim_npu._units import format_bytes
from sim_npu.device import Device
from sim_npu.device.refusals import CAPACITY
from sim_npu.device.timing import model as timing
from sim_npu.errors import LaunchError, Refusal
from sim_npu.ops.attention.mla.params import BLOCK_SIZE
from sim_npu.serving.sizing import step_time
from sim_npu.serving.sizing.architecture import Architecture
from sim_npu.serving.sizing.deployment import QUANTIZATIONS, Deployment
from sim_npu.serving.sizing.launches import Step
from sim_npu.tensor import DType

HEAD_SPLIT = Refusal(
    "model.head-split",
    "heads that divide evenly among the devices, in `fit`",
    "Choose a tensor-parallel size that divides the head count.",
    phase="create",
)
MODEL_SPLIT = Refusal(
    "model.split",
    "a layer for each pipeline stage, and experts that divide among their devices, in `fit`",
    "Choose other sizes.",
    phase="create",
)
_LARGEST_BATCH = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Fit:
    """One combination. `rule` and `reason` say what refuses it, and are `None` if nothing does.

    Bytes are those of the fullest device, and `batch` is that of one data-parallel replica. Heads
    and times are `None` if the model cannot be split so.
    """

    tensor_parallel: int
    data_parallel: int
    pipeline_parallel: int
    batch: int
    context_len: int
    heads: int | None
    weight_bytes: int
    cache_bytes: int
    """For all its layers. Every device holds the whole of a latent cache."""
    workspace_bytes: int
    buffer_bytes: int
    """HCCL's."""
    rule: str | None = None
    reason: str | None = None
    max_batch: int = 0
    """The largest that has room and that the gate takes, by any route."""
    step_seconds: float | None = None
    step_range: tuple[float, float] | None = None
    step_basis: dict[str, float] = field(default_factory=dict, hash=False)
    """The shares of the time that are measured, extrapolated, and from a bound alone."""
    tokens_per_second: float | None = None
    """Of all replicas, at one token for each sequence and step."""
    note: str | None = None
    """What another attention operator would make of it, if that differs."""

    @property
    def accepted(self) -> bool:
        return self.rule is None


def fit(
    config: Architecture,
    device: Device,
    *,
    tensor_parallel: int = 1,
    batch: int,
    context_len: int,
    dtype: str | None = None,
    cache_mode: str = "krope_ctkv",
    block_size: int = BLOCK_SIZE,
    data_parallel: int = 1,
    pipeline_parallel: int = 1,
    expert_parallel: bool = False,
    quantization: str = "none",
    max_batched_tokens: int = 2048,
    draft_tokens: int = 0,
) -> Fit:
    """Whether `device` takes this decode step and has room for it, and how long it would take.

    `dtype` is by default the config's. `quantization` is `"none"`, `"w8a8"` or `"w4a8"`.
    `max_batched_tokens`, the longest prefill chunk, sizes the workspace.
    """
    if not isinstance(config, Architecture):
        got = type(config).__name__
        raise TypeError(f"Expected an Architecture, got {got}. Use Architecture.load(MODEL).")
    sizes = tensor_parallel, data_parallel, pipeline_parallel, batch, context_len, block_size
    if min(sizes) < 1 or draft_tokens < 0 or quantization not in QUANTIZATIONS:
        raise ValueError(f"Expected sizes of 1 or more, and one of {', '.join(QUANTIZATIONS)}.")
    if config.latent is None and cache_mode != "krope_ctkv":
        raise ValueError(f"The cache mode {cache_mode} is for latent attention. Leave it out.")
    d = Deployment(
        model=config,
        tensor=tensor_parallel,
        data=data_parallel,
        pipeline=pipeline_parallel,
        expert_parallel=expert_parallel,
        dtype=DType.of(dtype or config.dtype).numpy.name,
        quantization=quantization,
        cache_mode=cache_mode,
        block_size=block_size,
        context_len=context_len,
        chunk=max_batched_tokens,
    )
    result = _memory(d, device, batch)
    if refusal := _unsplittable(d):
        return replace(result, heads=None, rule=refusal[0].name, reason=refusal[1])
    step = Step(d, batch)
    result = replace(result, max_batch=_largest_batch(d, device), note=_other_route(step, device))
    if error := _refusal(step, device):
        result = replace(result, rule=error.rule, reason=error.message)
    return _timed(result, d, device, draft_tokens)


def _unsplittable(d: Deployment) -> tuple[Refusal, str] | None:
    m = d.model
    if m.heads % d.tensor:
        return HEAD_SPLIT, f"{m.heads} heads do not divide among {d.tensor} devices."
    if not m.latent and m.kv_heads % d.tensor and d.tensor % m.kv_heads:
        return HEAD_SPLIT, f"{m.kv_heads} key heads do not divide among {d.tensor} devices."
    if m.layers < d.pipeline:
        return MODEL_SPLIT, f"{m.layers} layers do not fill {d.pipeline} stages."
    if d.expert_parallel and m.experts % d.stage_devices:
        return MODEL_SPLIT, f"{m.experts} experts do not divide among {d.stage_devices} devices."
    return None


def _memory(d: Deployment, device: Device, batch: int) -> Fit:
    workspace, buffers = d.workspace_bytes(batch), d.buffer_bytes
    weights, cache = max(((d.weight_bytes(s), batch * d.cache_bytes(s)) for s in d.stages), key=sum)
    result = Fit(
        tensor_parallel=d.tensor,
        data_parallel=d.data,
        pipeline_parallel=d.pipeline,
        batch=batch,
        context_len=d.context_len,
        heads=d.heads,
        weight_bytes=weights,
        cache_bytes=cache,
        workspace_bytes=workspace,
        buffer_bytes=buffers,
    )
    capacity = device.chip.memory_bytes
    if cache <= (room := max(capacity - weights - workspace - buffers, 0)):
        return result
    reason = (
        f"The cache needs {format_bytes(cache)}, and {format_bytes(room)} is free "
        f"of {format_bytes(capacity)}, beside weights of {format_bytes(weights)}."
    )
    return replace(result, rule=CAPACITY.name, reason=reason)


def _refusal(step: Step, device: Device, *, any_route: bool = False) -> LaunchError | None:
    errors = [route.refusal(device) for route in step.routes()[: None if any_route else 1]]
    others = (launch.refusal(device) for launch in step.others())
    return errors[0] if all(errors) else next(filter(None, others), None)


def _other_route(step: Step, device: Device) -> str | None:
    usual, *others = step.routes()
    for other in others:
        if bool(error := other.refusal(device)) != bool(usual.refusal(device)):
            verdict = f"refuses it ({error.rule})" if error else "would launch it"
            return f"Unlike {usual.operator.__name__}, {other.operator.__name__} {verdict}."
    return None


def _largest_batch(d: Deployment, device: Device) -> int:
    def is_refused(batch: int) -> bool:
        return bool(_refusal(Step(d, batch), device, any_route=True))

    batches = range(1, _LARGEST_BATCH + 1)
    most = bisect.bisect(batches, False, key=lambda batch: not _memory(d, device, batch).accepted)
    if most and is_refused(most):
        return bisect.bisect(batches, False, hi=most, key=is_refused)
    return most


def _timed(result: Fit, d: Deployment, device: Device, drafts: int) -> Fit:
    model, shares, low, high = timing.current(), Counter[str](), 0.0, 0.0
    for demand, count in step_time.demands(d, result.batch, drafts):
        estimate = model.estimate(device.chip, demand)
        shares[estimate.basis] += round(1e9 * count * estimate.seconds)
        low, high = low + count * estimate.low, high + count * estimate.high
    seconds = shares.total() / 1e9
    return replace(
        result,
        step_seconds=seconds,
        step_range=(low, high),
        step_basis={basis: round(part / shares.total(), 3) for basis, part in (+shares).items()},
        tokens_per_second=result.batch * d.data / seconds,
    )
