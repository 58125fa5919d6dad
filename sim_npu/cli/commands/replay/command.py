"""Usage: sim-npu replay PATH [FLAGS]

Reruns each operator of a dump on its dumped inputs, compares with its dumped outputs, and reports
the first that diverges. PATH is any level of msProbe's dump of a PyTorch program, made with the
task "tensor", or of a dump of ATB's operations.

--host and --param are for ATB's. A SCOPE is a part of an operation's path, as this command prints
it: a run such as 3, a folder, an operator's name, or 3/0_RingMLAOperation.

Examples:
  sim-npu replay dump/step0/rank0
  sim-npu replay msit_dump_20250101_120000 --host contextLens=300,129 --plot=errors.png
  sim-npu replay dump --host 0:contextLens=300,129 --host 1:contextLens=301,130
"""

from functools import partial
from pathlib import Path

from absl import app, flags

from sim_npu.cli import accepting, device_flags, plots
from sim_npu.cli.arguments import Arguments
from sim_npu.cli.output import Result
from sim_npu.files.dump_layout import find_operations
from sim_npu.files.msprobe import find_dumps

_ACCEPTABLE = ("skipped",)


def define_flags(values: flags.FlagValues) -> None:
    text = partial(flags.DEFINE_string, default=None, flag_values=values)
    lengths = "[SCOPE:]SLOT=300,129, with / between rows"
    text("host", help=f"Host lengths, which dumps from hardware lack, as {lengths}; repeatable.")
    options = "[SCOPE:]JSON or [SCOPE:]key=value,..."
    text("param", help=f"Parameters where op_param.json is missing, as {options}; repeatable.")
    text("plot", help="Draw an error heat map in this .png, .svg or .pdf file.")
    accepting.define_flags(values, _ACCEPTABLE)
    device_flags.define_flags(values, sanitize="warn")


def main(arguments: Arguments) -> Result:
    if len(arguments.operands) != 1:
        raise app.UsageError(f"replay takes one dump folder, got {len(arguments.operands)}.")
    plot = plots.plot_path(arguments.values.plot)
    accept = accepting.from_flags(arguments.values, _ACCEPTABLE)
    path = Path(arguments.operands[0]).expanduser()
    dumps = find_dumps(path)
    folders = [] if dumps else find_operations(path)
    # These import JAX, which --help must not wait for.
    from sim_npu.cli.commands.replay import msprobe, replaying, report

    if dumps:
        replay = msprobe.Replay(dumps, arguments)
        return report.report(replay.outcomes, plot, accept, replay.notes, is_brief=True)
    return report.report(replaying.run(folders, arguments), plot, accept)
