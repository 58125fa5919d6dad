"""Will it fit, and how fast will it be? A model's steps, from descriptors alone."""

import bisect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from sim_npu._units import format_bytes
from sim_npu.device import Device
from sim_npu.device.refusals import CAPACITY
from sim_npu.device.tasks.task import Demand
from sim_npu.device.timing import model as timing
from sim_npu.errors import LaunchError, Refusal
from sim_npu.files.quantization import uniform
from sim_npu.serving.sizing import caches, memory, step_time
from sim_npu.serving.sizing.architecture import Architecture
from sim_npu.serving.sizing.deployment import Deployment
from sim_npu.serving.sizing.launches import Step
from sim_npu.serving.sizing.parts import Compressed, Delta, Grouped, Latent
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
_CACHE_MODES = ("krope_ctkv", "nzcache", "int8_nzcache")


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
    concurrency: float
    """What vLLM logs as its maximum, which takes every sequence to be in prefill."""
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
    prefill_seconds: float | None = None
    """To the first token of one prompt of `context_len`, on an idle replica."""
    prefill_range: tuple[float, float] | None = None
    note: str | None = None
    """That the context is past the model's own, or that another operator's verdict differs."""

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
    block_size: int | None = None,
    data_parallel: int = 1,
    pipeline_parallel: int = 1,
    expert_parallel: bool = False,
    quantization: str | None = None,
    max_batched_tokens: int = 2048,
    draft_tokens: int = 0,
    memory_utilization: float = memory.UTILIZATION,
    language_model_only: bool = False,
) -> Fit:
    """Whether `device` takes this decode step and has room for it, and how long it would take.

    `dtype` and `quantization` are by default the checkpoint's; the latter may be `"none"`, `"w8a8"`
    or `"w4a8"`. `max_batched_tokens` is the longest prefill chunk.
    """
    if not isinstance(config, Architecture):
        got = type(config).__name__
        raise TypeError(f"Expected an Architecture, got {got}. Use Architecture.load(MODEL).")
    block_size = caches.usual_block_size(config) if block_size is None else block_size
    sizes = tensor_parallel, data_parallel, pipeline_parallel, batch, context_len, block_size
    if min(*sizes, max_batched_tokens) < 1 or draft_tokens < 0:
        raise ValueError("Expected sizes of 1 or more.")
    if not 0 < memory_utilization <= 1:
        raise ValueError(f"Expected a memory_utilization up to 1, got {memory_utilization}.")
    if (floats := DType.of(dtype or config.dtype)).numpy.name not in ("bfloat16", "float16"):
        raise ValueError(f"Expected the dtype bfloat16 or float16, got {dtype}. See quantization.")
    if cache_mode not in _CACHE_MODES:
        raise ValueError(f"Expected one of {', '.join(_CACHE_MODES)}, got {cache_mode!r}.")
    if expert_parallel and not any(layer.experts for layer in config.layers):
        raise ValueError("The model has no experts, so vLLM refuses expert_parallel. Leave it out.")
    if cache_mode != "krope_ctkv" and not any(isinstance(x.mixer, Latent) for x in config.layers):
        raise ValueError(f"The cache mode {cache_mode} is for latent attention. Leave it out.")
    d = Deployment(
        model=config,
        tower=None if language_model_only else config.tower,
        tensor=tensor_parallel,
        data=data_parallel,
        pipeline=pipeline_parallel,
        expert_parallel=expert_parallel,
        dtype=floats,
        quantization=config.quantization if quantization is None else uniform(quantization),
        by_flag=quantization is not None,
        cache_mode=cache_mode,
        block_size=block_size,
        context_len=context_len,
        chunk=max_batched_tokens,
        drafts=draft_tokens,
        utilization=memory_utilization,
    )
    held = memory.fullest(d, device.chip)
    result = Fit(
        tensor_parallel=d.tensor,
        data_parallel=d.data,
        pipeline_parallel=d.pipeline,
        batch=batch,
        context_len=d.context_len,
        heads=None,
        weight_bytes=held.weights,
        cache_bytes=held.cache(batch),
        workspace_bytes=held.workspace,
        buffer_bytes=held.buffers,
        concurrency=round(held.room / held.prefilling, 2),
    )
    if refusal := next(_unsplittable(d), None):
        return replace(result, rule=refusal[0].name, reason=refusal[1])
    if batch > held.sequences:
        result = replace(result, rule=CAPACITY.name, reason=_no_room(held, batch, d))
    step = Step(d, batch)
    if error := _refusal(step, device):
        result = replace(result, rule=error.rule, reason=error.message)
    mixer = min((x.mixer for x in config.layers), key=lambda mixer: isinstance(mixer, Delta))
    result = replace(
        result,
        heads=d.split(mixer.heads),
        max_batch=_largest_batch(d, device, min(held.sequences, _LARGEST_BATCH)),
        note=" ".join(filter(None, (_too_long(d), _other_route(step, device)))) or None,
    )
    return _timed(result, d, device)


def _unsplittable(d: Deployment) -> Iterator[tuple[Refusal, str]]:
    for layer in dict.fromkeys(d.model.layers):
        counts = {"heads": (m := layer.mixer).heads}
        if isinstance(m, Grouped) and d.tensor % m.kv_heads:  # Fewer than the devices are repeated.
            counts["key heads"] = m.kv_heads
        elif isinstance(m, Delta):
            counts["key heads of linear attention"] = m.key_heads
        elif isinstance(m, Compressed):
            counts["groups of heads"] = m.groups
        for name, count in counts.items():
            if count % d.tensor:
                yield HEAD_SPLIT, f"{count} {name} do not divide among {d.tensor} devices."
        if d.expert_parallel and layer.experts and (count := layer.experts.count) % d.stage_devices:
            yield MODEL_SPLIT, f"{count} experts do not divide among {d.stage_devices} devices."
    if (layers := len(d.model.layers)) < d.pipeline:
        yield MODEL_SPLIT, f"{layers} layers do not fill {d.pipeline} stages."


def _no_room(held: memory.Memory, batch: int, d: Deployment) -> str:
    return (
        f"The cache needs {format_bytes(held.cache(batch))}, and {format_bytes(held.room)} is "
        f"free beside weights of {format_bytes(held.weights)}, of the {format_bytes(held.budget)} "
        f"that vLLM takes at a memory utilization of {d.utilization:g}."
    )


def _refusal(step: Step, device: Device, *, any_route: bool = False) -> LaunchError | None:
    for usual, *others in step.choices():
        error = usual.refusal(device)
        if error and (not any_route or all(other.refusal(device) for other in others)):
            return error
    return None


def _too_long(d: Deployment) -> str | None:
    if not 0 < (longest := d.model.rotary.longest) < d.context_len:
        return None
    return (
        f"The config allows {longest} tokens, and vLLM refuses more unless the model is extended, "
        "as by YaRN with a larger max_position_embeddings."
    )


def _other_route(step: Step, device: Device) -> str | None:
    for usual, *others in step.choices():
        for other in others:
            if bool(error := other.refusal(device)) != bool(usual.refusal(device)):
                verdict = f"refuses it ({error.rule})" if error else "would launch it"
                return f"Unlike {usual.operator.__name__}, {other.operator.__name__} {verdict}."
    return None


def _largest_batch(d: Deployment, device: Device, most: int) -> int:
    def is_refused(batch: int) -> bool:
        return bool(_refusal(Step(d, batch), device, any_route=True))

    if most and is_refused(most):
        return bisect.bisect(range(1, most + 1), False, key=is_refused)
    return most


def _timed(result: Fit, d: Deployment, device: Device) -> Fit:
    model = timing.current()
    step, step_range, basis = _estimate(step_time.decode(d, result.batch), model, device)
    prefill, prefill_range, _ = _estimate(step_time.prefill(d), model, device)
    return replace(
        result,
        step_seconds=step,
        step_range=step_range,
        step_basis=basis,
        tokens_per_second=result.batch * d.data / step,
        prefill_seconds=prefill,
        prefill_range=prefill_range,
    )


def _estimate(
    demands: Counter[Demand], model: timing.Timing, device: Device
) -> tuple[float, tuple[float, float], dict[str, float]]:
    shares, low, high = Counter[str](), 0.0, 0.0
    for demand, count in demands.items():
        estimate = model.estimate(device.chip, demand)
        shares[estimate.basis] += round(1e9 * count * estimate.seconds)
        low, high = low + count * estimate.low, high + count * estimate.high
    bases = {basis: round(part / shares.total(), 3) for basis, part in (+shares).items()}
    return shares.total() / 1e9, (low, high), bases
