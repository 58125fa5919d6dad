"""How a model is spread over devices, and served."""

from dataclasses import dataclass, replace
from functools import cached_property

from sim_npu.files.quantization import Quantization
from sim_npu.serving.sizing.architecture import Architecture
from sim_npu.serving.sizing.parts import Compressed, Delta, Experts, Layer, Tower
from sim_npu.tensor import DType


def share(size: int, ways: int) -> int:
    return -(-size // ways)


Stage = list[tuple[int, Layer]]
"""The layers of one device, each with the number by which the checkpoint describes it."""


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """A model is split as vLLM splits it. Experts spread over all the devices of a stage."""

    model: Architecture
    tower: Tower | None
    tensor: int
    data: int
    pipeline: int
    expert_parallel: bool
    dtype: DType
    """Of activations and caches, and of weights that are not quantised."""
    quantization: Quantization
    by_flag: bool
    """Whether the quantisation is one that was asked for, and not a checkpoint's."""
    cache_mode: str
    block_size: int
    context_len: int
    chunk: int
    """The most tokens of one prefill step."""
    drafts: int
    utilization: float
    """The share of a device's memory that vLLM may take."""

    @property
    def stage_devices(self) -> int:
        return self.tensor * self.data

    def split(self, size: int) -> int:
        """One device's part of heads or channels. A head that cannot be split is repeated."""
        return share(size, self.tensor)

    def held(self, experts: Experts) -> tuple[int, int]:
        """How many experts one device has, and how much of each one's width."""
        if self.expert_parallel:
            return share(experts.count, self.stage_devices), experts.width
        return experts.count, share(experts.width, self.stage_devices)

    @cached_property
    def stages(self) -> list[Stage]:
        """Spare layers go to the stages before the last, and the layer that drafts to the last."""
        layers = list(enumerate(self.model.layers))
        base, spare = divmod(len(layers), self.pipeline)
        edges = [
            base * at + max(at - (self.pipeline - 1 - spare), 0) for at in range(self.pipeline)
        ]
        stages = [layers[start:stop] for start, stop in zip(edges, [*edges[1:], None], strict=True)]
        if self.drafts and self.model.drafts:
            stages[-1] += _drafter(layers)
        return stages


def _drafter(layers: Stage) -> Stage:
    """It is built as the last layer that has keys, but compresses nothing."""
    for number, layer in reversed(layers):
        if isinstance(mixer := layer.mixer, Compressed):
            mixer = replace(mixer, ratio=0, indexer=None)
        if not isinstance(mixer, Delta):
            return [(number, replace(layer, mixer=mixer, is_draft=True))]
    return []
