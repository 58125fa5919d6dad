"""An `npu-smi` that lists the simulated device.

It refuses `info -m` and `info -t topo`, and lists no processes. Clients need those to bind CPUs
and interrupts, which would do a development machine no good.
"""

import shlex

from sim_npu.device import Chip


def script(chip: Chip) -> str:
    """The text of the program."""
    name = chip.name.removeprefix("Ascend")
    rows = [("NPU", "Name", "Health", "HBM (MB)"), ("0", name, "OK", str(chip.memory_bytes >> 20))]
    table = ("| {:<4}{:<12}| {:<7}| {:<9}|".format(*row) for row in rows)
    board = _fields({"NPU ID": 0, "Chip ID": 0, **_names(name)})
    answers = {
        "info": "\n".join(["npu-smi: a device simulated by sim-npu", *table]),
        "info -l": _fields({"Total Count": 1, "NPU ID": 0, "Chip Count": 1}),
        "info -t board -i 0": board,
        "info -t board -i 0 -c 0": board,
    }
    refusal = f"npu-smi: the simulated device answers only: {'; '.join(answers)}."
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
