"""What today's models are made of, as sizes. A part that is absent has size 0, or is `None`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Chooses the keys that a query attends to."""

    heads: int
    width: int
    top_k: int
    """In tokens, but for `Compressed`, where it counts entries."""
    pool: int = 1
    """The tokens that are scored, and chosen, as one."""
    borrowed: bool = False
    """Whether the layer takes an earlier layer's choice, and has no indexer of its own."""
    cached: bool = True
    """Whether vLLM keeps keys for it."""


@dataclass(frozen=True, kw_only=True)
class Grouped:
    """Grouped-query attention. With an indexer it is block-sparse."""

    heads: int
    kv_heads: int
    width: int
    window: int = 0
    gated: bool = False
    indexer: Indexer | None = None


@dataclass(frozen=True, kw_only=True)
class Latent:
    """Multi-head latent attention."""

    heads: int
    query_rank: int
    rank: int
    nope: int
    rope: int
    value: int
    gated: bool = False
    indexer: Indexer | None = None

    @property
    def int8_row(self) -> int:
        """A token's bytes in an int8 cache. With an indexer, 128 channels have a float32 scale."""
        return self.rank + 2 * self.rope + 4 * (self.rank // 128) * bool(self.indexer)


@dataclass(frozen=True, kw_only=True)
class Compressed:
    """DeepSeek-V4's attention: to a window, and to entries that each pool `ratio` tokens."""

    heads: int
    width: int
    query_rank: int
    output_rank: int
    groups: int
    window: int
    ratio: int
    indexer: Indexer | None = None

    @property
    def overlap(self) -> int:
        """How many entries each token is pooled into."""
        return 2 if self.ratio == 4 else 1


@dataclass(frozen=True, kw_only=True)
class Delta:
    """Linear attention by the gated delta rule, after a convolution of `taps` tokens."""

    key_heads: int
    heads: int
    key_width: int
    width: int
    taps: int
    float32: bool = True
    """Whether the state is, or has the model's dtype."""
    by_channel: bool = False
    """Whether each channel of the state decays at its own rate, as in Kimi's."""
    narrow_gate: bool = False
    """Whether the output's gate has the rank of one head."""

    @property
    def channels(self) -> int:
        """Of the convolution."""
        return 2 * self.key_heads * self.key_width + self.heads * self.width


Mixer = Grouped | Latent | Compressed | Delta


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    top_k: int
    width: int
    hidden: int
    """The width of an expert's input and output, which may be less than the model's."""


@dataclass(frozen=True, kw_only=True)
class Layer:
    mixer: Mixer
    mlp: int
    """The width of the MLP that every token takes. Beside experts, that is the shared one."""
    experts: Experts | None = None
    is_draft: bool = False
    """Whether it is the one that predicts further tokens."""


@dataclass(frozen=True, kw_only=True)
class Tower:
    """A transformer that encodes images."""

    layers: int
    hidden: int
    heads: int
    attention: int
    """The width of all heads together."""
    mlp: int
    gated: bool = False
    patch: int
    """The values in a patch of pixels."""
    others: int
    """The weights that embed patches and positions, and merge the result into the text."""
    names: tuple[str, ...] = ()
    """What checkpoints call a block's four matrices, if they are ever quantised."""
