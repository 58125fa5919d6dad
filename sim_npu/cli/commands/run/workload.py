"""From flags to an operator's parameters and inputs."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from absl import app

from sim_npu import testing
from sim_npu.cli import host_memory
from sim_npu.cli.arguments import Setting
from sim_npu.cli.commands.run.config import RunConfig
from sim_npu.cli.options import parse_options
from sim_npu.errors import LaunchError
from sim_npu.files.model_config import ModelConfig
from sim_npu.files.tensors import load_tensors, loaded_bytes
from sim_npu.gate import Signature
from sim_npu.gate.signature import fold
from sim_npu.ops import Operator
from sim_npu.ops.define import registry
from sim_npu.ops.define.samples import UnknownSize
from sim_npu.ops.widths import LATENT, ROPE
from sim_npu.serving import DeepseekAttention
from sim_npu.testing.inputs import by_slot, signature_of

_BATCH, _CONTEXT_LEN = 4, 1024
"""Each stands in when only the other is given."""
_HEADS = {"head_num": "kv_head_num", "num_heads": "num_key_value_heads"}
"""The parameters that count query heads and key heads, in ATB and in aclnn."""
_LAYER_SIZES: tuple[str, ...] = ("hidden_size", "q_lora_rank", "qk_nope_head_dim", "v_head_dim")
_LAYER_SIZES += ("index_topk", "index_heads")
_SIZE_NAMES = {"q_len": "q_lengths", "blocks": "blocks", "table_width": "table_width"}
_SIZE_FLAGS = (
    "Give one as --size=NAME=VALUE. --batch, --context_len and --lengths set only `lengths`, "
    "and --q_len only `q_lengths`."
)


@contextlib.contextmanager
def usage_errors() -> Iterator[None]:
    """Makes a mistyped operator or parameter bad usage, rather than a failed launch."""
    try:
        yield
    except LaunchError as error:
        raise app.UsageError(error.message) from None


def params_of(config: RunConfig) -> Operator:
    return build_params(
        config.op, config.params, config.mode, config.from_defaults, config.tensor_parallel
    )


def build_params(
    op: str,
    settings: Iterable[Setting],
    mode: str | None,
    from_defaults: bool,
    tensor_parallel: int = 1,
) -> Operator:
    """A mode's parameters, changed by each `--model_config`, `--heads` and `--param` in turn."""
    with usage_errors():
        operator = registry.find(op)
        names = {fold(field.name): field.name for field in fields(operator)}
        values = {} if from_defaults else _mode(operator, mode)
        for name, value, _ in settings:
            if name == "param":
                options = parse_options(name, value)
                values |= {names.get(fold(key), key): item for key, item in options.items()}
            elif name == "heads":
                values |= _heads(operator, values, value, name)
            else:
                model = _load_model(value)
                values |= _heads(operator, values, model.num_attention_heads, name)
                if scale := names.get("qkscale") or names.get("scale") or names.get("scalevalue"):
                    values[scale] = model.softmax_scale
                if operator is DeepseekAttention:
                    layer = DeepseekAttention.from_config(model)
                    values |= {size: getattr(layer, size) for size in _LAYER_SIZES}
        params = registry.from_options(op, values)
        if tensor_parallel == 1:
            return params
        flag = "tensor_parallel"
        heads = getattr(params, _head_names(operator, flag)[0])
        if heads % tensor_parallel:
            raise app.UsageError(f"--{flag}={tensor_parallel} does not divide {heads} heads.")
        values |= _heads(operator, values, heads // tensor_parallel, flag)
        return registry.from_options(op, values)


def _mode(operator: type[Operator], name: str | None) -> dict[str, Any]:
    if name is None:
        return dict(next(iter(operator.modes.values()), {}))
    modes = {**operator.modes, **operator.refused_modes}
    if name not in modes:
        known = ", ".join(operator.modes)
        raise app.UsageError(f"{operator.__name__} has no mode {name!r}. Use one of: {known}.")
    return dict(modes[name])


def _heads(
    operator: type[Operator], values: dict[str, Any], heads: int, flag: str
) -> dict[str, int]:
    """Sets the query heads. Where every query head has a key head of its own, that stays so."""
    query, key = _head_names(operator, flag)
    paired = values.get(key, 1) == values.get(query) != 1
    return {query: heads} | ({key: heads} if paired else {})


def _head_names(operator: type[Operator], flag: str) -> tuple[str, str]:
    for field in fields(operator):
        if field.name in _HEADS:
            return field.name, _HEADS[field.name]
    raise app.UsageError(
        f"{operator.__name__} has no parameter for --{flag} to set. Drop it, or use --size if "
        f"`sim-npu explain {operator.__name__}` lists heads among the sizes."
    )


def _load_model(path: str) -> ModelConfig:
    model = ModelConfig.load(Path(path).expanduser())
    if (widths := (model.kv_lora_rank, model.qk_rope_head_dim)) != (LATENT, ROPE):
        raise app.UsageError(
            f"{path}: the device's latent attention takes a kv_lora_rank and qk_rope_head_dim of "
            f"{(LATENT, ROPE)}, got {widths}. To borrow only its heads, use --heads."
        )
    return model


def build_sizes(settings: Iterable[Setting], seed: int) -> dict[str, Any]:
    """Keywords for `testing.make_inputs`. What no flag sets is left to the operator."""
    sizes: dict[str, Any] = {}
    batch: dict[str, Any] = {}
    for name, value, _ in settings:
        if name in _SIZE_NAMES:
            sizes[_SIZE_NAMES[name]] = value
        elif name == "size":
            sizes |= parse_options(name, value)
        elif name == "lengths":
            sizes.pop("lengths", None)
            batch = {"lengths": value}
        else:
            if name != "batch":
                batch.pop("lengths", None)
            batch[name] = value
    if reserved := sorted(sizes.keys() & {"dtype", "seed", "params", "rng"}):
        raise app.UsageError(f"--size: {reserved[0]} is not a size. See --help for its flag.")
    return ({"lengths": _lengths(seed, **batch)} if batch else {}) | sizes


def _lengths(
    seed: int,
    *,
    lengths: list[str] | None = None,
    batch: int | None = None,
    context_len: int = _CONTEXT_LEN,
    ragged: float = 0,
    max_len: int = 2**31 - 1,
) -> list[int]:
    if lengths is not None:
        if not lengths or not all(item.isdecimal() and len(item) < 11 for item in lengths):
            got = ",".join(lengths)[:80]
            raise app.UsageError(f"--lengths: expected whole numbers such as 300,17, got {got!r}.")
        if batch and len(lengths) not in (1, batch):
            raise app.UsageError(f"--batch={batch} contradicts {len(lengths)} --lengths. Drop it.")
        return list(map(int, lengths)) * ((batch or 0) // len(lengths) or 1)
    if not ragged:
        return [context_len] * (batch or _BATCH)
    if np.isnan(ragged):
        raise app.UsageError("--ragged: expected a sigma such as 0.8, got nan.")
    drawn = np.random.default_rng(seed).lognormal(np.log(context_len), ragged, batch or _BATCH)
    return np.clip(drawn.round(), 1, max_len).astype(int).tolist()


def build_inputs(config: RunConfig, params: Operator) -> dict[str, np.ndarray]:
    """Loaded or generated, unless this machine lacks the memory to launch on them."""
    if config.inputs:
        return _load_inputs(config.inputs, signature_of(params))
    sizes = build_sizes(config.sizes, config.seed)
    generate = functools.partial(testing.make_inputs, params, dtype=config.dtype, seed=config.seed)
    if sizes:
        host_memory.require(host_memory.estimate_inputs(generate, sizes))
    try:
        inputs = generate(**sizes)
    except (TypeError, OverflowError) as error:
        raise app.UsageError(f"A size is not a whole number in range ({error}).") from error
    except UnknownSize as error:
        raise app.UsageError(f"{error} {_SIZE_FLAGS}") from None
    host_memory.require(sum(array.nbytes for array in inputs.values()))
    return inputs


def _load_inputs(path: Path, signature: Signature) -> dict[str, np.ndarray]:
    """A file's tensors under their slots' own names, in slot order."""
    host_memory.require(loaded_bytes(path))
    arrays = load_tensors(path)
    try:
        return by_slot(signature, arrays)
    except ValueError as error:
        raise ValueError(f"{path}: {error} Name each tensor after its slot.") from None
