"""The `sim-npu` command.

A sub-command is a row of `COMMANDS` and `commands/NAME.py` or `commands/NAME/command.py`. That
module is imported only when it is chosen, and has:

- a docstring, which is its help: a usage line, what it does, and an example;
- `define_flags(values)`, which adds its flags to its own `FlagValues`;
- `main(arguments)`, which checks the flags before any long work, and returns a `Result`;
- optionally `FLAGS_FIRST = True`, if the words after its first operand are not its own.

`--help`, `--json`, `--debug`, `--flagfile`, printing and exit statuses are handled here. A
sub-command imports JAX inside its `main`, so that its help stays quick.
"""

import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial

from absl import app, flags, logging

from sim_npu import __version__, _compile_cache
from sim_npu.cli import arguments, failures, plugins
from sim_npu.cli.output import Result, emit
from sim_npu.verdict import reporter

COMMANDS = {
    "run": "Launch an operator, check its result and time it.",
    "sweep": "Run over lists of flag values, into a table.",
    "cases": "Run ATB's case tables and judge each row.",
    "explain": "Describe an operator, a rule or a finding.",
    "replay": "Rerun a dump and find the first divergence.",
    "inspect": "Show a dump, a tensor file or a saved graph.",
    "exec": "Run a program with the torch_npu stand-in installed.",
    "fit": "Say what a model needs, and how fast it would run.",
    "timings": "Set the timing model beside measurements.",
    "probe": "Ask a real device what our rules infer, and compare.",
    "bench": "Time this machine against its own limits.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `argv`, which leaves out the program's name, and returns the exit status.

    Without `argv` this is the process's entry point: it turns on the compilation cache, lets absl
    set up logging, and exits.
    """
    if argv is None:
        _compile_cache.enable()
        app.run(_main, flags_parser=_defer_parsing)
    assert argv is not None
    return _main(argv)


def _main(argv: Sequence[str]) -> int:
    try:
        status = _dispatch(argv)
        sys.stdout.flush()
    except BrokenPipeError:
        return failures.broken_pipe()
    except OSError as error:
        return failures.unwritable_output(error)
    return status


def _defer_parsing(argv: list[str]) -> list[str]:
    """Leaves absl's global flags at their defaults, since each sub-command has its own."""
    flags.FLAGS.mark_as_parsed()
    flags.FLAGS.verbosity = logging.WARNING
    return argv[1:]


def _dispatch(argv: Sequence[str]) -> int:
    values = flags.FlagValues()
    values.mark_as_parsed()  # So that a failure can be reported however early it comes.
    flags.DEFINE_bool("json", False, "Print one JSON value and nothing else.", flag_values=values)
    flags.DEFINE_bool("debug", False, "Show the traceback of a failure.", flag_values=values)
    flags.DEFINE_bool("help", False, "Show this help.", flag_values=values, short_name="h")
    try:
        command = _parse(argv, values)
        argv = ()  # What is left of it may be a script's flags.
        with reporter.reporting_to(None):
            result = command()
        emit(result, as_json=values.json)
    except BrokenPipeError:
        raise
    except (Exception, KeyboardInterrupt) as error:
        # Parsing may have stopped before it reached these flags.
        as_json = values.json or not {"--json", "--json=true"}.isdisjoint(argv)
        return failures.report(error, as_json=as_json, debug=values.debug or "--debug" in argv)
    return result.status if result.ok else failures.FAILED


def _parse(argv: Sequence[str], values: flags.FlagValues) -> Callable[[], Result]:
    words = list(argv)
    while words and words[0] == "--json":
        values.json = bool(words.pop(0))
    name, *rest = words or ["--help"]
    if name == "help":
        name, rest = rest[0] if rest else "--help", ["--help"]
    if name in ("--help", "-h", "--version"):
        values.json = values.json or "--json" in rest
        if name == "--version":
            return partial(Result.text, f"sim-npu {__version__}", {"version": __version__})
        return partial(Result.text, _overview(), {"commands": COMMANDS})
    if name not in COMMANDS:
        raise app.UsageError(f"Expected a command ({', '.join(COMMANDS)}) first, got {name!r}.")
    module = importlib.import_module(f"{__name__}.commands.{name}")
    if hasattr(module, "__path__"):
        module = importlib.import_module(f"{module.__name__}.command")
    module.define_flags(values)
    plugins.define_flags(values)
    parsed = arguments.parse(values, rest, flags_first=getattr(module, "FLAGS_FIRST", False))
    if values.help:
        text = f"{inspect.getdoc(module)}\n\n{arguments.describe(values)}"
        return partial(Result.text, text, {"help": text})
    for plugin in values.plugin:
        plugins.load(plugin)
    return partial(module.main, parsed)


def _overview() -> str:
    rows = "\n".join(f"  {name:<9}{summary}" for name, summary in COMMANDS.items())
    return (
        "Usage: sim-npu COMMAND [FLAGS]\n\nA simulated Ascend NPU on JAX.\n\n"
        f"Commands:\n{rows}\n\n"
        "`sim-npu COMMAND --help` lists a command's flags; `sim-npu --version` prints the version."
    )
