"""How each family's `config.json` describes the MLPs and experts of its layers."""

from collections.abc import Callable, Iterable
from functools import partial

from sim_npu.files.config_keys import Keys
from sim_npu.serving.sizing.parts import Experts

Mlp = tuple[int, Experts | None]
"""The width of the MLP that every token takes, and the experts beside it."""
_EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts")


def dense(keys: Keys, layers: range) -> list[Mlp]:
    return [(keys.size("intermediate_size"), None)] * len(layers)


def _experts(keys: Keys, width: int) -> Experts:
    return Experts(
        count=keys.size(*_EXPERTS),
        top_k=keys.size("num_experts_per_tok", "num_experts_per_token"),
        width=width,
        hidden=keys.optional("routed_expert_hidden_size") or keys.size("hidden_size"),
    )


def _mixed(keys: Keys, sparse: Iterable[object], mlp: Callable[[], Mlp], key: str) -> list[Mlp]:
    """A width is needed only if some layer has it."""
    return [mlp() if each else (keys.size(key), None) for each in sparse]


def _listed_sparse(keys: Keys, layers: range) -> list[bool] | None:
    kinds = keys.listed("mlp_layer_types", str, len(layers))
    return [kind != "dense" for kind in kinds] if kinds else None


def _with_shared(keys: Keys) -> Mlp:
    width = keys.size("moe_intermediate_size")
    return width * keys.stated("n_shared_experts", "num_shared_experts"), _experts(keys, width)


def dense_then_experts(keys: Keys, layers: range) -> list[Mlp]:
    if not keys.stated(*_EXPERTS):
        return dense(keys, layers)
    if not (sparse := _listed_sparse(keys, layers)):
        first, period = keys.stated("first_k_dense_replace"), keys.optional("moe_layer_freq") or 1
        sparse = [at >= first and at % period == 0 for at in layers]
    return _mixed(keys, sparse, partial(_with_shared, keys), "intermediate_size")


def all_with_shared(keys: Keys, layers: range) -> list[Mlp]:
    return [_with_shared(keys)] * len(layers)


def qwen_experts(keys: Keys, layers: range, *, shared: bool = True) -> list[Mlp]:
    def mlp() -> Mlp:
        experts = _experts(keys, keys.size("moe_intermediate_size"))
        return keys.stated("shared_expert_intermediate_size") if shared else 0, experts

    period, plain = keys.optional("decoder_sparse_step") or 1, keys.listed("mlp_only_layers", int)
    sparse = ((at + 1) % period == 0 and at not in (plain or ()) for at in layers)
    return _mixed(keys, sparse, mlp, "intermediate_size")


def experts_alone(keys: Keys, layers: range) -> list[Mlp]:
    return [(0, _experts(keys, keys.size("intermediate_size")))] * len(layers)


def minimax_experts(keys: Keys, layers: range) -> list[Mlp]:
    def mlp() -> Mlp:
        experts = _experts(keys, keys.size("intermediate_size"))
        return keys.stated("shared_intermediate_size"), experts

    sparse = _listed_sparse(keys, layers) or keys.listed("moe_layer_freq", int, len(layers))
    return _mixed(keys, sparse or [True] * len(layers), mlp, "dense_intermediate_size")
