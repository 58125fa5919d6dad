"""Usage: sim-npu fit MODEL [FLAGS]

Says whether a model's decode step fits the chip's memory and passes its checks, for each
combination of sizes, with the largest batch that vLLM would hold, and estimates of the step's time
and of the time to a first token. It uses descriptors alone. MODEL is a Hugging Face config.json,
its folder, or a name such as deepseek-v3, deepseek-v4-flash, qwen3-32b or llama-3.1-8b.

Example:
  sim-npu fit deepseek-v3 --quantization=w8a8 --tensor_parallel=16,32 --batch=8,64 --context_len=32k
"""

import itertools
import math
import re
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from absl import app, flags

from sim_npu._config import DeviceConfig, parse_memory
from sim_npu._units import format_bytes
from sim_npu.cli import device_flags, plots
from sim_npu.cli.arguments import Arguments
from sim_npu.cli.output import Console, Result

_AXES = ("tensor_parallel", "data_parallel", "pipeline_parallel", "batch", "context_len")
_OPTIONS = (
    *("dtype", "cache_mode", "block_size", "expert_parallel", "quantization"),
    *("max_batched_tokens", "draft_tokens", "language_model_only"),
)
_MOST_COMBINATIONS = 10_000


def define_flags(values: flags.FlagValues) -> None:
    listed = partial(flags.DEFINE_list, flag_values=values)
    choice = partial(flags.DEFINE_enum, flag_values=values)
    count = partial(flags.DEFINE_integer, upper_bound=1 << 20, flag_values=values)
    listed("tensor_parallel", "1,2,4,8,16,32", "Devices to split the heads over.")
    listed("data_parallel", "1", "Replicas, which share only the experts.")
    listed("pipeline_parallel", "1", "Stages to split the layers over.")
    text = "Give each device whole experts, not a slice of each."
    flags.DEFINE_bool("expert_parallel", False, text, flag_values=values)
    listed("batch", "1,16,128", "Sequences in each replica.")
    listed("context_len", "4096,32768", "Tokens in each sequence, such as 500 or 32k.")
    text = "By default float16 if the config says so, and otherwise bfloat16."
    choice("dtype", None, ["float16", "bfloat16", "bf16"], text)
    text = "By default the checkpoint's. w4a8 has 4 bits in experts alone."
    choice("quantization", None, ["none", "w8a8", "w4a8"], text)
    text = "Leave out the part that sees images, as vLLM's flag of this name does."
    flags.DEFINE_bool("language_model_only", False, text, flag_values=values)
    text = "The share of the memory that vLLM takes: its --gpu-memory-utilization, and its default."
    flags.DEFINE_float("memory_utilization", None, text, flag_values=values)
    modes = ["krope_ctkv", "nzcache", "int8_nzcache"]
    choice("cache_mode", "krope_ctkv", modes, "A latent cache's layout: ND, NZ, or NZ in int8.")
    count("block_size", None, "Tokens in a block. By default 128, but 64 for DeepSeek-V4.", 1)
    count("max_batched_tokens", 2048, "The longest prefill chunk.", 1)
    count("draft_tokens", 0, "Speculative tokens that a step verifies for each sequence.", 0)
    flags.DEFINE_string("plot", None, "Draw throughput against latency here.", flag_values=values)
    device_flags.define_flags(shared := flags.FlagValues())
    for name in ("chip", "memory", "relax"):  # The others concern launches, and this makes none.
        values[name] = shared[name]


def _counts(flag: str, words: list[str]) -> tuple[int, ...]:
    found = [re.fullmatch(r"([0-9]{1,10})([km]?)", word.lower()) for word in words]
    counts = [int(x[1]) << {"": 0, "k": 10, "m": 20}[x[2]] if x else 0 for x in found]
    if not counts or not all(0 < count < 2**31 for count in counts):
        raise app.UsageError(f"--{flag} takes positive integers such as 1,8 or 32k, got {words}.")
    return tuple(dict.fromkeys(counts))


def main(arguments: Arguments) -> Result:
    values, models = arguments.values, arguments.operands
    if len(models) != 1:
        raise app.UsageError(f"Expected one config.json or name of a model, got {len(models)}.")
    axes = [_counts(name, values[name].value) for name in _AXES]
    if (count := math.prod(map(len, axes))) > _MOST_COMBINATIONS:
        raise app.UsageError(f"Expected at most {_MOST_COMBINATIONS} combinations, got {count}.")
    options = {name: values[name].value for name in _OPTIONS}
    if values.memory_utilization is not None:
        options["memory_utilization"] = values.memory_utilization
    memory = None if values.memory is None else parse_memory(values.memory)
    config = DeviceConfig(values.chip, relax=tuple(values.relax), memory_bytes=memory)
    plot = plots.plot_path(values.plot)
    from sim_npu.serving import Architecture, fit

    model, device = Architecture.load(models[0]), config.create()
    fits = [
        fit(model, device, **options | dict[str, Any](zip(_AXES, sizes, strict=True)))
        for sizes in itertools.product(*axes)
    ]
    rows = [asdict(each) | {"accepted": each.accepted} for each in fits]
    held = None if values.quantization else model.quantization
    report = {
        "chip": device.chip.name,
        "layers": len(model.layers),
        "dtype": values.dtype or model.dtype,
        "quantization": held.name if held else values.quantization,
        "note": (held and held.note) or None,
        "rows": rows,
    }
    if plot:
        _draw(rows, device.chip.name, plot)
    return Result(report, partial(_show, report))


def _split(row: dict[str, Any]) -> str:
    ways = zip(("TP", "DP", "PP"), (row[axis] for axis in _AXES), strict=False)
    return " ".join(f"{name}{size}" for name, size in ways if size > 1 or name == "TP")


def _runs(row: dict[str, Any]) -> bool:
    return row["batch"] <= row["max_batch"]


def _case(row: dict[str, Any]) -> list[object]:
    return [_split(row), row["batch"], row["context_len"]]


def _memory(row: dict[str, Any]) -> list[object]:
    verdict = (row["rule"] or "accepted") + " *" * bool(row["note"])
    sizes = (format_bytes(row[key]) for key in ("weight_bytes", "cache_bytes"))
    return [*_case(row), *sizes, row["max_batch"], verdict]


def _speed(row: dict[str, Any]) -> list[object]:
    low, high = (1e3 * each for each in row["step_range"])
    return [
        *_case(row),
        f"{1e3 * row['step_seconds']:.1f} ({low:.0f}-{high:.0f})",
        f"{row['step_basis'].get('measured', 0):.0%}",
        f"{row['tokens_per_second']:.0f}",
        f"{row['prefill_seconds']:.2f}",
    ]


def _show(report: dict[str, Any], console: Console) -> None:
    """In two tables, so that each fits 80 columns."""
    rows, case = report["rows"], ["split", "batch", "context"]
    kind = report["dtype"] if report["quantization"] == "none" else report["quantization"]
    console.line(
        f"{report['layers']} layers in {kind}, on {report['chip']}. Sizes are one device's.\n"
    )
    console.table([*case, "weights", "cache", "max batch", "verdict"], map(_memory, rows))
    for rule, reason in {x["rule"]: x["reason"] for x in reversed(rows) if x["rule"]}.items():
        console.line(f"\n{rule}: {reason}")
    for note in dict.fromkeys(row["note"] for row in rows if row["note"]):
        console.line(f"\n* {note}")
    if report["note"]:
        console.line(f"\n{report['note']}")
    if timed := [_speed(row) for row in rows if _runs(row)]:
        console.line()
        console.table([*case, "step, ms", "measured", "tokens/s", "prefill, s"], timed)
        console.line(
            "\nTimes are estimates; `measured` is the share of a step that has data behind it."
            "\nPrefill is of one prompt that fills the context."
        )


def _draw(rows: list[dict[str, Any]], chip: str, path: Path) -> None:
    figure = plots.new_figure(7, 4.5)
    axes, lines = figure.subplots(), dict[str, list[Any]]()
    for row in rows:
        if _runs(row):
            lines.setdefault(f"{_split(row)}, {row['context_len']} tokens", []).append(row)
    for label, points in lines.items():
        points.sort(key=lambda row: row["batch"])
        x, y = [1e3 * p["step_seconds"] for p in points], [p["tokens_per_second"] for p in points]
        axes.plot(x, y, "o-", label=label)
        for point, *at in zip(points, x, y, strict=True):
            axes.annotate(point["batch"], at, (4, -10), textcoords="offset points", fontsize=7)
    title = f"Estimated decode on {chip}, by batch" if lines else "Nothing fits"
    axes.set(xlabel="step, ms", ylabel="tokens a second", title=title)
    if lines:
        axes.legend(fontsize=8)
    plots.save(figure, path)
