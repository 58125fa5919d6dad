"""What is different in the process of a script or a module. It runs before the program does."""

import atexit
import json
import logging
import os
import sys
from typing import Any

from absl.logging import get_absl_handler

from sim_npu.cli import failures, plugins
from sim_npu.cli.commands.exec import signals
from sim_npu.errors import NpuError
from sim_npu.torch_backend import install, replaced
from sim_npu.torch_backend.processes.children import forwarding
from sim_npu.verdict import reporter


def start(plugin_list: str) -> None:
    signals.die_with_parent()
    try:
        install()
        for plugin in json.loads(plugin_list):
            plugins.load(plugin)
    except (Exception, KeyboardInterrupt) as error:
        os._exit(failures.report(error, as_json=False))
    logging.root.removeHandler(get_absl_handler())  # Logging is the program's to configure.
    signals.unwind_on_sigterm()
    run, pid, show, watch = reporter.current, os.getpid(), sys.excepthook, replaced.Watch()
    assert run is not None, "Only a run starts this."
    run.quiet = True

    def died(error: BaseException) -> None:
        if os.getpid() == pid:
            described = {"type": type(error).__name__, "message": str(error)}
            fields = failures.as_dict(error) if isinstance(error, NpuError) else described
            run.journal.write("died", reporter.NOBODY, fields)
            if forwarding.forwarder:
                forwarding.forwarder.failed(error)

    def uncaught(kind: Any, error: BaseException, frames: Any) -> None:
        died(error)
        show(kind, error, frames)

    @atexit.register
    def at_exit() -> None:
        try:
            watch.check()
        except NpuError as error:
            failures.report(error, as_json=False)
            died(error)

    sys.excepthook = uncaught
