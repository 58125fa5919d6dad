"""One device's share of a model: its matrices, caches and other memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sim_npu._config import hccl_buffer_bytes
from sim_npu.runtime.context import DEFAULT_POOL_BYTES
from sim_npu.serving.sizing.architecture import Architecture
from sim_npu.tensor import DType

QUANTIZATIONS = {"none": None, "w8a8": (1, 1), "w4a8": (1, 0.5)}
"""The bytes of a weight in projections and MLPs, and in routed experts."""
_SAMPLING_COPIES = 3
"""How many float32 rows of logits a sequence holds at once."""


class Matrix(NamedTuple):
    name: str
    rows: int
    """Its input's width."""
    columns: int
    itemsize: float

    @property
    def nbytes(self) -> float:
        """A quantised one has a scale for each column."""
        return self.columns * (self.rows * self.itemsize + 4 * (self.itemsize < 2))


def share(size: int, ways: int) -> int:
    return -(-size // ways)


@dataclass(kw_only=True)
class Deployment:
    """A model is split as vLLM splits it. Experts spread over all the devices of a stage."""

    model: Architecture
    tensor: int
    data: int
    pipeline: int
    expert_parallel: bool
    dtype: str
    """Of weights that are not quantised."""
    quantization: str
    cache_mode: str
    block_size: int
    context_len: int
    chunk: int
    """The most tokens of one prefill step."""

    def __post_init__(self) -> None:
        m, plain = self.model, DType.of(self.dtype).atb_size
        self.half = DType.of("bfloat16" if self.dtype == "float32" else self.dtype)
        """Of activations and caches."""
        self.itemsizes = plain, *(QUANTIZATIONS[self.quantization] or (plain, plain))
        """Of plain weights, of projections, and of routed experts."""
        self.heads, self.kv_heads = share(m.heads, self.tensor), share(m.kv_heads, self.tensor)
        self.stage_devices = devices = self.tensor * self.data
        self.held_experts = share(m.experts, devices if self.expert_parallel else 1)
        self.expert_width = share(m.expert_width, 1 if self.expert_parallel else devices)
        self.expert = self._gated(self.expert_width, self.itemsizes[2])
        self.head = Matrix("head", m.hidden, share(m.vocabulary, self.tensor), plain)

    @cached_property
    def attention(self) -> list[Matrix]:
        hidden, heads, (plain, size, _) = self.model.hidden, self.heads, self.itemsizes
        if (c := self.model.latent) is None:
            width = self.model.head_dim
            return [
                Matrix("qkv", hidden, (heads + 2 * self.kv_heads) * width, size),
                Matrix("output", heads * width, hidden, size),
            ]
        rank, query = c.q_lora_rank or 0, heads * (c.qk_nope_head_dim + c.qk_rope_head_dim)
        matrices = [
            Matrix("down", hidden, rank + c.kv_lora_rank + c.qk_rope_head_dim, size),
            Matrix("query", rank or hidden, query, size),
            Matrix("key up", c.qk_nope_head_dim * heads, c.kv_lora_rank, plain),
            Matrix("value up", c.kv_lora_rank, heads * c.v_head_dim, plain),
            Matrix("output", heads * c.v_head_dim, hidden, size),
        ]
        if c.index_topk:
            count, width = c.index_n_heads or 64, c.index_head_dim or 128
            matrices.append(Matrix("index query", rank or hidden, count * width, size))
            matrices.append(Matrix("index key", hidden, width + count, plain))
        return matrices

    def mlp(self, *, experts: bool) -> list[Matrix]:
        """Without the routed experts."""
        m, (plain, size, _) = self.model, self.itemsizes
        width = share(m.shared_width if experts else m.intermediate, self.tensor)
        router = Matrix("router", m.hidden, m.experts, plain)
        return self._gated(width, size) * bool(width) + [router] * experts

    def _gated(self, width: int, size: float) -> list[Matrix]:
        hidden = self.model.hidden
        return [Matrix("gate and up", hidden, 2 * width, size), Matrix("down", width, hidden, size)]

    @cached_property
    def stages(self) -> list[range]:
        """Spare layers go to the stages before the last."""
        base, spare = divmod(self.model.layers, self.pipeline)
        edges = [
            base * at + max(at - (self.pipeline - 1 - spare), 0) for at in range(self.pipeline)
        ]
        return list(map(range, edges, [*edges[1:], self.model.layers]))

    def weight_bytes(self, stage: range) -> int:
        m = self.model
        common = sum(each.nbytes for each in self.attention) + 2 * m.hidden * self.itemsizes[0]
        dense, shared = (sum(x.nbytes for x in self.mlp(experts=kind)) for kind in (False, True))
        routed = self.held_experts * sum(each.nbytes for each in self.expert)
        layers = sum(common + (shared + routed if at in m.expert_layers else dense) for at in stage)
        ends = (stage.start == 0) + (stage.stop == m.layers)
        return int(layers + self.head.nbytes * (min(ends, 1) if m.tied else ends))

    @property
    def cache_parts(self) -> list[tuple[DType, int]]:
        """The dtype and width of what a token has in each of a layer's caches."""
        first = DType.INT8 if self.cache_mode == "int8_nzcache" else self.half
        if (c := self.model.latent) is None:
            return [(first, self.kv_heads * self.model.head_dim)] * 2
        parts = [(first, c.kv_lora_rank), (self.half, c.qk_rope_head_dim)]
        return parts + [(self.half, c.index_head_dim or 128)] * bool(c.index_topk)

    def cache_bytes(self, stage: range) -> int:
        """Of one sequence."""
        slots = share(self.context_len, self.block_size) * self.block_size
        return len(stage) * slots * sum(dtype.atb_size * width for dtype, width in self.cache_parts)

    @property
    def buffer_bytes(self) -> int:
        """HCCL's two, for each group of devices."""
        experts = self.stage_devices if self.model.experts and self.expert_parallel else 1
        groups = sum(size > 1 for size in (self.tensor, self.data, self.pipeline, experts))
        return 2 * groups * hccl_buffer_bytes()

    def workspace_bytes(self, batch: int) -> int:
        """ATB's pool, the logits, and the residual stream beside a layer's widest activations."""
        m = self.model
        widths = [sum(each.columns for each in self.attention)]
        widths.append(3 * share(m.intermediate, self.tensor) * (len(m.expert_layers) < m.layers))
        if m.expert_layers:
            dispatched = self.expert_parallel and self.data > 1  # Else all tokens are gathered.
            copies = share(m.top_k, self.tensor) if dispatched else m.top_k * self.data
            widths.append(copies * (2 * m.hidden + 3 * self.expert_width))
        activations = 2 * max(self.chunk, batch) * (4 * m.hidden + max(widths))
        return DEFAULT_POOL_BYTES + activations + 4 * _SAMPLING_COPIES * batch * m.vocabulary
