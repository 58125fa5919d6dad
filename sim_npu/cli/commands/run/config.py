"""The flags of `sim-npu run`, and the configuration that they make."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from absl import app, flags

from sim_npu.cli import device_flags, tracing
from sim_npu.cli.arguments import Arguments, Setting, parse, presets
from sim_npu.cli.commands.run import mesh_flags
from sim_npu.cli.device_flags import DeviceConfig

DEFAULT_PRESET = "deepseek-v3"

_PARAM_FLAGS = ("model_config", "heads", "param")
_SIZE_FLAGS = (
    *("context_len", "ragged", "max_len", "lengths", "batch"),
    *("q_len", "blocks", "table_width", "size"),
)


def define_flags(values: flags.FlagValues) -> None:
    text = partial(flags.DEFINE_string, flag_values=values)
    count = partial(flags.DEFINE_integer, lower_bound=1, upper_bound=2**31 - 1, flag_values=values)
    text("preset", None, f"A shipped flag file: {', '.join(presets())}. Later flags override it.")
    text("op", "MultiLatentAttention", "The operator.")
    text("mode", None, "One of the operator's named parameter sets; its first by default.")
    text(
        "param",
        None,
        "Parameters, as a JSON object or key=value,key=value; repeatable. With --op or --inputs "
        "and no --mode, those not given take the device's own defaults.",
    )
    text("model_config", None, "A Hugging Face config.json, for heads, softmax scale and widths.")
    count("heads", None, "Query heads.")
    count("tensor_parallel", 1, "Split the heads over this many devices, and run one of them.")
    text("dtype", "bfloat16", "Of generated inputs: float16 or bfloat16.")
    count("seed", 0, "Of generated inputs.", lower_bound=0, upper_bound=None)
    count("batch", None, "Sequences.", upper_bound=1 << 20)
    count("context_len", None, "Tokens in each sequence; with --ragged, their median.")
    sigma = "Draw log-normal lengths with this sigma, such as 0.8."
    flags.DEFINE_float("ragged", None, sigma, lower_bound=0, upper_bound=10, flag_values=values)
    count("max_len", None, "The longest length that --ragged draws.")
    flags.DEFINE_list("lengths", None, "Tokens in each sequence: 300,129,17.", flag_values=values)
    count("q_len", None, "Query tokens in each sequence.")
    count("blocks", None, "Blocks in the cache pool; by default, just enough.")
    count("table_width", None, "Columns of the block table; by default, just enough.")
    text("size", None, "Any other size of the operator's inputs, as key=value; repeatable.")
    text("inputs", None, "Your tensors, named by slot, in a .safetensors or .npz file.")
    text("output", None, "Write the outputs to this .safetensors or .npz file.")
    text("dump", None, "Dump the first launch under this folder, for `sim-npu replay`.")
    flags.DEFINE_bool("check", True, "Compare with the float64 reference.", flag_values=values)
    count("repeats", 3, "Timed launches after the first; the quickest is reported.")
    device_flags.define_flags(values)
    mesh_flags.define_flags(values)
    tracing.define_flags(values)


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    device: DeviceConfig
    op: str
    mode: str | None
    from_defaults: bool
    """Whether parameters start from the operator's defaults, as in ATB, and not from a mode."""
    params: tuple[Setting, ...]
    """The flags that set parameters, weakest first; likewise `sizes`."""
    sizes: tuple[Setting, ...]
    tensor_parallel: int
    dtype: str
    seed: int
    inputs: Path | None
    output: Path | None
    dump: Path | None
    check: bool
    repeats: int
    trace: Path | None

    @classmethod
    def from_arguments(cls, arguments: Arguments) -> Self:
        if arguments.operands:
            raise app.UsageError(
                f"run takes only flags, got {arguments.operands[0]!r}. Name a preset with "
                "--preset, a flag file with --flagfile and tensors with --inputs."
            )
        values, layers = arguments.values, [arguments]
        if arguments.given("inputs"):
            for name, _, file in arguments.settings:
                if file is None and name in (*_SIZE_FLAGS, "dtype", "seed"):
                    raise app.UsageError(f"--{name} shapes generated inputs; drop it or --inputs.")
        elif not arguments.given("preset", "op", "mode"):
            blank = flags.FlagValues()
            define_flags(blank)
            layers.insert(0, parse(blank, [f"--preset={DEFAULT_PRESET}"]))
        explicit = arguments.given("op", "inputs") and arguments.given("param")
        inputs, output, dump = (
            None if path is None else Path(path).expanduser()
            for path in (values.inputs, values.output, values.dump or None)
        )
        return cls(
            device=device_flags.from_flags(values),
            op=values.op,
            mode=values.mode,
            from_defaults=explicit and not values.mode,
            params=tuple(s for layer in layers for s in layer.by_precedence(*_PARAM_FLAGS)),
            sizes=tuple(s for layer in layers for s in layer.by_precedence(*_SIZE_FLAGS)),
            tensor_parallel=values.tensor_parallel,
            dtype=values.dtype,
            seed=values.seed,
            inputs=inputs,
            output=output,
            dump=dump,
            check=values.check,
            repeats=values.repeats,
            trace=tracing.destination(arguments),
        )
