"""The work of `sim-npu run`: launch, time, check and report."""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
from absl import app

from sim_npu import testing
from sim_npu._units import format_bytes
from sim_npu.cli import tracing
from sim_npu.cli.commands.run import workload
from sim_npu.cli.commands.run.config import RunConfig
from sim_npu.cli.commands.run.outcome import Outcome
from sim_npu.cli.device_flags import findings_unlogged
from sim_npu.cli.output import Console, Result
from sim_npu.device.tasks.activity import Observer
from sim_npu.errors import NpuError
from sim_npu.files.dumping import dump_launches
from sim_npu.files.tensors import check_savable
from sim_npu.gate import Signature, Slot
from sim_npu.ops import Operator
from sim_npu.ops.define.protocol import Arrays
from sim_npu.runtime import Operation
from sim_npu.tensor import DType, Tensor
from sim_npu.testing.quantised import quantisation_error


def run(config: RunConfig, observer: Observer | None = None) -> Result:
    check_destination(config)
    params = workload.params_of(config)
    op = _create(params, config)
    inputs = workload.build_inputs(config, params)
    watched = op.device.observe(observer) if observer else nullcontext()
    try:
        with findings_unlogged(), watched, tracing.traced(op.device, config.trace) as trace:
            outputs, seconds, report = _launch(op, inputs, config)
    except NpuError as error:
        for hint in _dtype_hints(op.signature, inputs):
            error.add_note(hint)
        raise
    outcome = Outcome(config, params, op.device, inputs, outputs, seconds)
    cost = _quantisation_error(params, config) if outcome.ok and config.check else None
    outcome.report |= report | {"quantisation_error": cost}
    result = Result(outcome.report, partial(_show, params, outcome), outcome.ok)
    return tracing.summarised(result, trace, config.trace)


def _quantisation_error(params: Operator, config: RunConfig) -> float | None:
    if config.inputs:
        return None
    sizes = workload.build_sizes(config.sizes, config.seed)
    device = replace(config.device, sanitize="off").create()
    return quantisation_error(params, device, dtype=config.dtype, seed=config.seed, **sizes)


def check_destination(config: RunConfig) -> None:
    if config.output is None:
        return
    check_savable(config.output, {})
    if config.inputs and config.output.exists() and config.output.samefile(config.inputs):
        raise app.UsageError(f"--output={config.output} is the input file. Choose another name.")


def _create(params: Operator, config: RunConfig) -> Operation:
    try:
        return Operation(params, config.device.create())
    except NpuError as error:
        if config.from_defaults:
            error.add_note(
                "Parameters that --param leaves out took the device's defaults. To start from a "
                f"working set, add --mode with one of: {', '.join(params.modes)}."
            )
        raise


def _launch(op: Operation, inputs: Arrays, config: RunConfig) -> tuple[Arrays, list[float], dict]:
    """The first launch's outputs, each launch's seconds, and the report's descriptors and cost."""
    tensors, slots = testing.to_device(op.params, inputs, op.device), op.signature.outputs
    if config.output:
        descs = zip(slots, op.infer_shape(tensor.desc for tensor in tensors), strict=True)
        dtypes = {slot.name: desc.dtype.numpy for slot, desc in descs if not desc.is_empty}
        check_savable(config.output, dtypes)

    def timed() -> tuple[float, tuple[Tensor, ...]]:
        start = time.perf_counter()
        results = op(*tensors)
        op.device.synchronize()
        return time.perf_counter() - start, results

    with dump_launches(op.device, config.dump) if config.dump else nullcontext() as dump:
        first, results = timed()
    # Copied now, since further launches would change an in-place output again.
    outputs = {
        slot.name: np.empty(0) if result.is_empty else result.numpy()
        for slot, result in zip(slots, results, strict=True)
    }
    later, cost = [timed()[0] for _ in range(config.repeats)], op.cost()
    report = {
        "inputs": _describe(op.signature.inputs, tensors),
        "outputs": _describe(slots, results),
        "dump": dump,
        "flops": cost.flops,
        "bytes": cost.bytes,
        "gflops_per_second": cost.flops / min(later) / 1e9,
    }
    return outputs, [first, *later], report


def _describe(slots: Sequence[Slot], tensors: Sequence[Tensor]) -> list[dict[str, Any]]:
    return [
        {
            "name": slot.name,
            "dtype": str(tensor.desc.dtype),
            "format": str(tensor.desc.format),
            "shape": list(tensor.shape),
            "memory": "host" if slot.host else "device",
            "bytes": tensor.desc.nbytes,
        }
        for slot, tensor in zip(slots, tensors, strict=True)
        if not tensor.is_empty
    ]


def _dtype_hints(signature: Signature, inputs: Arrays) -> Iterator[str]:
    """Advice on the wide dtypes that NumPy and torch choose unless told otherwise."""
    for name, array in inputs.items():
        slot = signature.slots[name]
        allowed = {slot.resolve(row)[0] for row in signature.table} if slot.dtype else set()
        wide = array.dtype in (np.int64, np.float64, np.float32)
        if wide and allowed and DType.of(array.dtype) not in allowed:
            wanted = " or ".join(sorted(dtype.numpy.name for dtype in allowed))
            yield f"{name} is {array.dtype} in the file. Convert it to {wanted} before saving."


def _show(params: Operator, outcome: Outcome, console: Console) -> None:
    report = outcome.report
    console.line(f"{params.name} on a simulated {report['chip']} ({report['platform']})", "bold")
    values = ((field.name, getattr(params, field.name)) for field in fields(params) if field.repr)
    console.line(" ".join(f"{name}={_spell(value)}" for name, value in values) + "\n")
    columns = ("name", "dtype", "format", "shape", "memory")
    console.table(
        ("", "slot", *columns[1:], "size"),
        (
            (side, *(row[column] for column in columns), format_bytes(row["bytes"]))
            for side in ("in", "out")
            for row in report[f"{side}puts"]
        ),
    )
    gigabytes = report["bytes"] / report["run_seconds"] / 1e9
    outcome.show(console, f": {report['gflops_per_second']:.1f} GFLOP/s, {gigabytes:.2f} GB/s")


def _spell(value: Any) -> str:
    """A parameter's value as `--param` takes it."""
    return value.name.lower() if hasattr(value, "name") else str(value)
