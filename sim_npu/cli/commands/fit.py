"""Usage: sim-npu fit [CONFIG] [FLAGS]

Tabulates which tensor-parallel sizes, batches and context lengths of a model's decode step the
chip accepts, the rule that refuses the others, and the cache memory that each device needs. It
uses descriptors alone. CONFIG is a Hugging Face config.json, or its folder.

Example:
  sim-npu fit config.json --tensor_parallel=1,8,32 --batch=8,64 --context_len=4096,131072
"""

import itertools
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Self

from absl import app, flags

from sim_npu.cli import device_flags
from sim_npu.cli.arguments import Arguments
from sim_npu.cli.device_flags import DeviceConfig
from sim_npu.cli.output import Console, Result, format_bytes

_AXES = ("tensor_parallel", "batch", "context_len")
_MOST_COMBINATIONS = 10_000


def define_flags(values: flags.FlagValues) -> None:
    listed = partial(flags.DEFINE_list, flag_values=values)
    choice = partial(flags.DEFINE_enum, flag_values=values)
    flags.DEFINE_string("model_config", None, "The same as CONFIG.", flag_values=values)
    listed("tensor_parallel", "1,2,4,8,16,32", "Devices to split the heads over.")
    listed("batch", "1,16,128", "Sequences.")
    listed("context_len", "4096,32768", "Tokens in each sequence.")
    choice("dtype", "bfloat16", ["float16", "bfloat16", "bf16"], "Of the queries and the cache.")
    modes = ["krope_ctkv", "nzcache", "int8_nzcache"]
    choice("cache_mode", "krope_ctkv", modes, "The cache's layout: ND, NZ, or NZ in int8.")
    flags.DEFINE_integer("block_size", 128, "Tokens in a block.", 1, 1 << 20, flag_values=values)
    text = "Memory on each device that is not for the cache, such as weights."
    flags.DEFINE_float("reserved_gib", 0, text, 0, 1 << 20, flag_values=values)
    device_flags.define_flags(values)


@dataclass(frozen=True)
class FitConfig:
    model: str
    axes: tuple[tuple[int, ...], ...]
    options: dict[str, Any]
    device: DeviceConfig

    @classmethod
    def from_arguments(cls, arguments: Arguments) -> Self:
        values = arguments.values
        models = [*arguments.operands, *filter(None, [values.model_config])]
        if len(models) != 1:
            raise app.UsageError(f"Expected one config.json, got {len(models)}.")
        axes = tuple(_counts(name, values[name].value) for name in _AXES)
        if (count := len(axes[0]) * len(axes[1]) * len(axes[2])) > _MOST_COMBINATIONS:
            raise app.UsageError(
                f"Expected at most {_MOST_COMBINATIONS} combinations, got {count}."
            )
        options = {name: values[name].value for name in ("dtype", "cache_mode", "block_size")}
        options["reserved_bytes"] = int(values.reserved_gib * 2**30)
        return cls(models[0], axes, options, device_flags.from_flags(values))


def _counts(flag: str, words: list[str]) -> tuple[int, ...]:
    if not words or not all(word.isdecimal() and 0 < int(word) < 2**31 for word in words):
        raise app.UsageError(f"--{flag} takes positive integers such as 1,8, got {words}.")
    return tuple(dict.fromkeys(map(int, words)))


def main(arguments: Arguments) -> Result:
    config = FitConfig.from_arguments(arguments)
    from sim_npu.serving import ModelConfig, fit

    model, device = ModelConfig.load(config.model), config.device.create()
    fits = [
        fit(model, device, tensor_parallel=devices, batch=batch, context_len=n, **config.options)
        for devices, batch, n in itertools.product(*config.axes)
    ]
    report = {
        "chip": device.chip.name,
        "layers": model.num_hidden_layers or 1,
        "rows": [asdict(each) | {"accepted": each.accepted} for each in fits],
    }
    return Result(report, partial(_show, report))


def _show(report: dict[str, Any], console: Console) -> None:
    rows = report["rows"]
    console.line(f"Decode on {report['chip']}; the cache is that of {report['layers']} layers.\n")
    console.table(
        ["tensor parallel", "heads", "batch", "context", "cache a device", "verdict"],
        [
            [
                *(row["tensor_parallel"], row["heads"] or "-", row["batch"], row["context_len"]),
                *(format_bytes(row["cache_bytes"]), row["rule"] or "accepted"),
            ]
            for row in rows
        ],
    )
    for rule, reason in {
        row["rule"]: row["reason"] for row in reversed(rows) if row["rule"]
    }.items():
        console.line(f"\n{rule}: {reason}")
