"""The flags of every command that needs a device."""

import contextlib
from collections.abc import Iterator
from functools import partial
from logging import LogRecord

from absl import flags, logging

from sim_npu._config import MEMORY_HELP, DeviceConfig, parse_memory
from sim_npu.errors import Finding


def define_flags(values: flags.FlagValues, *, sanitize: str = "raise") -> None:
    text = partial(flags.DEFINE_string, flag_values=values)
    choice = partial(flags.DEFINE_enum, flag_values=values)
    text("chip", "Ascend910B2", "The chip to simulate.")
    text("memory", None, MEMORY_HELP)
    text("platform", None, "Where JAX computes, such as cpu or gpu.")
    modes = "Stop at errors, stop at warnings too, only report, or keep silent."
    choice("sanitize", sanitize, ["raise", "strict", "warn", "off"], modes)
    kernels = ["auto", "loop", "xla", "pallas", "pallas-interpret"]
    choice("backend", "auto", kernels, "The kernel for paged attention.")
    limits = "The chip's limits to lift, such as mla.heads,mla.block-size."
    flags.DEFINE_list("relax", [], limits, flag_values=values)


def from_flags(values: flags.FlagValues) -> DeviceConfig:
    return DeviceConfig(
        chip=values.chip,
        platform=values.platform,
        sanitize=values.sanitize,
        relax=tuple(values.relax),
        backend=values.backend,
        memory_bytes=None if values.memory is None else parse_memory(values.memory),
    )


@contextlib.contextmanager
def findings_unlogged() -> Iterator[None]:
    """Keeps findings out of the log, for a command that prints `device.findings` itself."""

    def keep(record: LogRecord) -> bool:
        return not any(isinstance(arg, Finding) for arg in record.args or ())

    logging.get_absl_logger().addFilter(keep)
    try:
        yield
    finally:
        logging.get_absl_logger().removeFilter(keep)
