"""`--mesh`, and the flags that spread it over several processes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Self

from absl import app, flags

from sim_npu.cli.arguments import Arguments

_MOST_DEVICES = 256
_HOST_FLAGS = ("coordinator", "num_processes", "process_id")


def define_flags(values: flags.FlagValues) -> None:
    text = partial(flags.DEFINE_string, flag_values=values)
    count = partial(flags.DEFINE_integer, flag_values=values)
    text(
        "mesh", None, "Split paged MLA over devices by batch, context or heads: heads=2,context=2."
    )
    text("coordinator", None, "With --mesh on several hosts: the host:port of process 0.")
    count("num_processes", None, "With --coordinator: how many processes join.", lower_bound=1)
    count("process_id", None, "With --coordinator: which this one is, from 0.", lower_bound=0)
    limit = "With --coordinator: the most seconds that joining, or one launch, may take."
    count("timeout", 60, limit, lower_bound=1, upper_bound=86400)


@dataclass(frozen=True)
class MeshConfig:
    sizes: Mapping[str, int]
    coordinator: str | None
    num_processes: int
    process_id: int
    timeout: int

    @property
    def local_devices(self) -> int:
        return math.prod(self.sizes.values()) // self.num_processes

    @classmethod
    def from_arguments(cls, arguments: Arguments) -> Self | None:
        values = arguments.values
        hosts = [arguments.given(name) for name in _HOST_FLAGS]
        if arguments.given(*_HOST_FLAGS, "timeout") and not (all(hosts) and values.mesh):
            raise app.UsageError(
                "Several hosts need all of --mesh, --coordinator, --num_processes and --process_id."
            )
        if values.mesh is None:
            return None
        for name in ("dump", "trace"):
            if arguments.given(name):
                raise app.UsageError(f"--{name} records one device's launch; drop it or --mesh.")
        sizes, processes = _sizes(values.mesh), values.num_processes or 1
        if (devices := math.prod(sizes.values())) > _MOST_DEVICES:
            raise app.UsageError(
                f"--mesh: expected at most {_MOST_DEVICES} devices, got {devices}."
            )
        if devices % processes:
            raise app.UsageError(f"--num_processes={processes} does not divide {devices} devices.")
        return cls(sizes, values.coordinator, processes, values.process_id or 0, values.timeout)


def _sizes(text: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for item in text.split(","):
        axis, _, size = item.strip().partition("=")
        known = axis in ("batch", "context", "heads") and axis not in sizes
        if not (known and size.isdecimal() and len(size) < 10 and int(size)):
            raise app.UsageError(
                "--mesh: expected batch, context or heads, each at most once and with a size of 1 "
                f"or more, such as heads=2,context=2; got {item[:80]!r}."
            )
        sizes[axis] = int(size)
    return sizes
