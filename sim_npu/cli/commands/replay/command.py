"""Usage: sim-npu replay DIR [FLAGS]

Reruns each operator of a dump on its dumped inputs, compares with its dumped outputs, and reports
the first that diverges. DIR is any level of the dump. A SCOPE is a part of an operation's path, as
this command prints it: a run such as 3, a folder, an operator's name, or 3/0_RingMLAOperation.

Examples:
  sim-npu replay msit_dump_20250101_120000 --host contextLens=300,129 --plot=errors.png
  sim-npu replay dump --host 0:contextLens=300,129 --host 1:contextLens=301,130
"""

from pathlib import Path

from absl import app

from sim_npu.cli.arguments import Arguments
from sim_npu.cli.commands.replay.config import ReplayConfig, define_flags
from sim_npu.cli.output import Result
from sim_npu.files.dump_layout import find_operations

__all__ = ["define_flags", "main"]


def main(arguments: Arguments) -> Result:
    if len(arguments.operands) != 1:
        raise app.UsageError(f"replay takes one dump folder, got {len(arguments.operands)}.")
    config = ReplayConfig.from_arguments(arguments)
    folders = find_operations(Path(arguments.operands[0]).expanduser())
    # This imports JAX, which --help must not wait for.
    from sim_npu.cli.commands.replay.replaying import run

    return run(folders, config)
