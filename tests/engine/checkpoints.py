"""Checkpoints that `transformers` cannot save: quantised, with a draft layer, or as published."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.engine.models import VOCABULARY

_STATIC = ("q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "o_proj")
_DYNAMIC = ("gate_proj", "up_proj", "down_proj")


def _save(weights, kinds, folder):
    save_file(weights, folder / "model.safetensors")
    (folder / "quant_model_description.json").write_text(json.dumps(kinds))


def _input_peaks(model):
    peaks, hooks = {}, []
    for name, module in model.named_modules():
        if name.endswith(_STATIC):
            hooks.append(
                module.register_forward_pre_hook(
                    lambda _, x, name=name: peaks.update({name: x[0].abs().max()})
                )
            )
    with torch.no_grad():
        model(torch.randint(VOCABULARY, (4, 64)))
    for hook in hooks:
        hook.remove()
    return peaks


def quantise(model, folder, dynamic=_DYNAMIC):
    """W8A8 as ModelSlim saves it: calibrated activations in attention, dynamic ones elsewhere."""
    weights, peaks = load_file(folder / "model.safetensors"), _input_peaks(model)
    kinds = dict.fromkeys(weights, "FLOAT")
    for name in [name.removesuffix(".weight") for name in weights]:
        if not name.endswith(_STATIC + dynamic):
            continue
        weight = weights[f"{name}.weight"].float()
        scale = (weight.abs().amax(1, keepdim=True) / 127).bfloat16()
        levels = (weight / scale).round().clamp(-128, 127)
        parts = {"weight": levels.to(torch.int8), "weight_scale": scale, "weight_offset": 0 * scale}
        if name in peaks:
            step, offset = (peaks[name] / 120).bfloat16().view(1), 3
            parts["input_scale"], parts["input_offset"] = (
                step,
                torch.tensor([offset]).to(torch.int8),
            )
            parts["deq_scale"] = scale.float().flatten() * step.float()
            parts["quant_bias"] = (-offset * levels.sum(1)).int()
        for part, value in parts.items():
            weights[f"{name}.{part}"] = value
            kinds[f"{name}.{part}"] = "W8A8" if name in peaks else "W8A8_DYNAMIC"
    _save(weights, kinds, folder)


def quantise_feed_forward(folder, bits):
    """W4A8 or W8A8 in those layers, as ModelSlim saves it. Shared experts are W8A8, as usual.

    Returns the model in float32, with the weights that the codes stand for.
    """
    weights = load_file(folder / "model.safetensors")
    kinds, meant = dict.fromkeys(weights, "FLOAT"), {n: x.float() for n, x in weights.items()}
    for name in [name.removesuffix(".weight") for name in weights]:
        if not name.endswith(_DYNAMIC):
            continue
        weight = meant[f"{name}.weight"]
        is_int8 = bits == 8 or "shared_experts" in name
        kind, most = ("W8A8_DYNAMIC", 127) if is_int8 else ("W4A8_DYNAMIC", 7)
        scale = (weight.abs().amax(1, keepdim=True) / (most + 0.5)).bfloat16().float()
        levels = (weight / scale).round().clamp(-most - 1, most).to(torch.int8)
        weight.copy_(levels * scale)
        parts = {"weight": levels, "weight_scale": scale, "weight_offset": 0 * scale}
        if kind == "W4A8_DYNAMIC":
            shards = 16 if name.endswith("down_proj") else 1  # Each device sums its own.
            parts["weight"] = levels[1::2] << 4 | levels[::2] & 15
            parts["scale_bias"] = 8 * weight.unflatten(1, (shards, -1)).sum(2)
        for part, value in parts.items():
            weights[f"{name}.{part}"], kinds[f"{name}.{part}"] = value, kind
    save_file(meant, folder / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    model = copy.deepcopy(model)  # It may have mapped the file, which is now replaced.
    _save(weights, kinds, folder)
    return model


def quantise_cache(model, folder):
    """Calibrated scales for an int8 cache, as ModelSlim saves them.

    Returns each layer's pair for keys and values, as `[heads, 1, width]`.
    """
    weights = load_file(folder / "model.safetensors")
    kinds, steps = dict.fromkeys(weights, "FLOAT") | {"kv_cache_type": "C8"}, []
    with torch.no_grad():
        cache = model(torch.randint(VOCABULARY, (4, 512))).past_key_values
    for at, layer in enumerate(cache.layers):
        peaks = (x.abs().amax((0, 2))[:, None] for x in (layer.keys, layer.values))
        steps.append([(peak / 127).bfloat16() for peak in peaks])
        for side, step in zip("kv", steps[-1], strict=True):
            for part, value in {"scale": step, "offset": 0 * step}.items():
                name = f"model.layers.{at}.self_attn.{side}_proj.kv_cache_{part}"
                weights[name], kinds[name] = value.flatten(), "C8"
    _save(weights, kinds, folder)
    return steps


def published(weights, names, experts):
    """From the weights of `transformers`, which stacks the experts, to those of a checkpoint.

    `names` are replaced in order. `experts` names the gate, up and down projections.
    """
    parts = {}
    for name, weight in weights.items():
        stem, stacked, kind = name.partition(".experts.")
        if not stacked:
            parts[name] = weight
            continue
        own = {"gate_up_proj": experts[:2], "down_proj": experts[2:]}[kind]
        keys = [f"{stem}{stacked}{at}.{each}.weight" for at in range(len(weight)) for each in own]
        parts |= zip(keys, weight.flatten(0, 1).chunk(len(keys)), strict=True)
    for old, new in names.items():
        parts = {name.replace(old, new): weight for name, weight in parts.items()}
    return {name: weight.clone() for name, weight in parts.items()}


def split(weights, joined, parts):
    """Cuts each weight that has `joined` in its name into those that have `parts` instead."""
    for name in [name for name in weights if joined in name]:
        for part, weight in zip(parts, weights.pop(name).chunk(len(parts)), strict=True):
            weights[name.replace(joined, part)] = weight.clone()
    return weights


def add_draft_layer(folder):
    """DeepSeek's multi-token prediction layer, which here is a copy of the last layer."""
    weights, config = load_file(folder / "model.safetensors"), (folder / "config.json")
    values = json.loads(config.read_text())
    last, draft = (f"model.layers.{values['num_hidden_layers'] + step}." for step in (-1, 0))
    added = {name.removeprefix(last): x for name, x in weights.items() if name.startswith(last)}
    norm, same = weights["model.norm.weight"], torch.eye(values["hidden_size"]).bfloat16()
    added |= dict.fromkeys(("enorm.weight", "hnorm.weight", "shared_head.norm.weight"), norm)
    added["eh_proj.weight"] = torch.cat([same, same / 8], 1)
    added["embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    added["shared_head.head.weight"] = weights["lm_head.weight"]
    weights |= {draft + name: x.clone() for name, x in added.items()}
    save_file(weights, folder / "model.safetensors")
    config.write_text(json.dumps(values | {"num_nextn_predict_layers": 1}))
