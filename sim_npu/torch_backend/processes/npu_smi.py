"""An `npu-smi` that lists the simulated devices.

It refuses `info -m` and `info -t topo`, and lists no processes. Clients need those to bind CPUs
and interrupts, which would do a development machine no good.
"""

import shlex

from sim_npu._config import visible_ids
from sim_npu.device import Chip


def script(chip: Chip, devices: int | None) -> str:
    """The text of the program."""
    name, ids = chip.name.removeprefix("Ascend"), range(devices) if devices else visible_ids(None)
    rows = [("NPU", "Name", "Health", "HBM (MB)")]
    rows += [(str(id), name, "OK", str(chip.memory_bytes >> 20)) for id in ids]
    table = ("| {:<4}{:<12}| {:<7}| {:<9}|".format(*row) for row in rows)
    listed = (_fields({"NPU ID": id, "Chip Count": 1}) for id in ids)
    answers = {
        "info": "\n".join(["npu-smi: devices simulated by sim-npu", *table]),
        "info -l": "\n".join([_fields({"Total Count": len(ids)}), *listed]),
    }
    for id in ids:
        board = _fields({"NPU ID": id, "Chip ID": 0, **_names(name)})
        answers |= {f"info -t board -i {id}{which}": board for which in ("", " -c 0")}
    refusal = "npu-smi: the simulated device answers only: info; info -l; info -t board -i ID."
    cases = (f"'{query}') printf '%s\\n' {shlex.quote(text)};;" for query, text in answers.items())
    lines = ["#!/bin/sh", 'case "$*" in', *cases, f"*) echo '{refusal}' >&2; exit 1;;", "esac", ""]
    return "\n".join(lines)


def _names(name: str) -> dict[str, str]:
    """A3 and later chips give a family and a model number, and earlier ones a type and a name."""
    family, _, model = name.partition("_")
    if model:
        return {"Chip Name": f"Ascend{family}", "NPU Name": model}
    return {"Chip Type": "Ascend", "Chip Name": name}


def _fields(fields: dict[str, object]) -> str:
    return "\n".join(f"\t{key:<31}: {value}" for key, value in fields.items())
