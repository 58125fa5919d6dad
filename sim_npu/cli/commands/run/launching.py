"""The work of `sim-npu run`: launch, time, check and report."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any

import numpy as np
from absl import app

from sim_npu import testing
from sim_npu._units import format_bytes
from sim_npu.cli import tracing
from sim_npu.cli.commands.run import workload
from sim_npu.cli.commands.run.config import RunConfig
from sim_npu.cli.device_flags import findings_unlogged
from sim_npu.cli.output import Console, Result
from sim_npu.errors import Finding, NpuError
from sim_npu.files.dumping import dump_launches
from sim_npu.files.tensors import check_savable, save_tensors
from sim_npu.gate import Signature, Slot
from sim_npu.ops import Operator
from sim_npu.runtime import Operation
from sim_npu.tensor import DType, Tensor
from sim_npu.testing.quantised import quantisation_error

Arrays = Mapping[str, np.ndarray]


def run(config: RunConfig) -> Result:
    check_destination(config)
    params = workload.params_of(config)
    op = _create(params, config)
    inputs = workload.build_inputs(config, params)
    try:
        with findings_unlogged(), tracing.traced(op.device, config.trace) as trace:
            outputs, report = _launch(op, inputs, config)
    except NpuError as error:
        for hint in _dtype_hints(op.signature, inputs):
            error.add_note(hint)
        raise
    if config.output:
        save_tensors(config.output, outputs)
    findings = op.device.findings
    undefined = any(finding.severity == "error" for finding in findings)
    comparisons = compare(params, inputs, outputs) if config.check and not undefined else []
    ok = not undefined and all(comparison.passed for comparison in comparisons)
    report = {
        "ok": ok,
        "op": params.name,
        "params": params.to_json(),
        "chip": op.device.chip.name,
        "platform": op.device.jax_device.platform,
        **report,
        "findings": [asdict(finding) for finding in findings],
        "checks": [asdict(each) | {"passed": each.passed} for each in comparisons],
        "quantisation_error": _quantisation_error(params, config) if ok and config.check else None,
        "output_file": config.output,
    }
    result = Result(report, partial(_show, params, report, findings, comparisons), ok)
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


def _launch(op: Operation, inputs: Arrays, config: RunConfig) -> tuple[Arrays, dict[str, Any]]:
    """The first launch's outputs, and the report's descriptors and timing."""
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
    seconds, cost = min(timed()[0] for _ in range(config.repeats)), op.cost()
    return outputs, {
        "inputs": _describe(op.signature.inputs, tensors),
        "outputs": _describe(slots, results),
        "dump": dump,
        "compile_seconds": max(first - seconds, 0),
        "run_seconds": seconds,
        "flops": cost.flops,
        "bytes": cost.bytes,
        "gflops_per_second": cost.flops / seconds / 1e9,
    }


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


def compare(params: Operator, inputs: Arrays, outputs: Arrays) -> list[testing.Comparison]:
    try:
        with np.errstate(all="ignore"):
            expected = testing.reference(params, inputs)
    except (IndexError, ValueError) as error:
        raise NpuError(
            f"These inputs have no defined result to compare with ({error}). "
            "--sanitize=raise says why, and --nocheck skips the comparison."
        ) from error
    return testing.compare_outputs(params, inputs, list(outputs.values()), expected)


def _show(
    params: Operator,
    report: Mapping[str, Any],
    findings: Sequence[Finding],
    comparisons: Sequence[testing.Comparison],
    console: Console,
) -> None:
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
    console.line()
    show_verdict(report["ok"], findings, comparisons, console)
    if (cost := report["quantisation_error"]) is not None:
        console.line(f"int8     costs {cost:.2%} (root mean square) against unquantised inputs")
    seconds = report["run_seconds"]
    rate = f"{report['gflops_per_second']:.1f} GFLOP/s, {report['bytes'] / seconds / 1e9:.2f} GB/s"
    console.line(f"Compile  {report['compile_seconds']:.2f} s")
    console.line(f"Run      {seconds * 1e3:.2f} ms on this machine: {rate}")
    if report["output_file"]:
        console.line(f"Wrote    {report['output_file']}")
    if report["dump"]:
        console.line(f"Dumped   {report['dump']}")


def show_verdict(
    ok: bool,
    findings: Sequence[Finding],
    comparisons: Sequence[testing.Comparison],
    console: Console,
) -> None:
    for finding in findings:
        console.line(f"Finding  {finding}", "red" if finding.severity == "error" else "yellow")
    if not findings:
        console.line("Findings none")
    for each in comparisons:
        if each.passed:
            error = f"error {each.error:.3g} against float64, tolerance {each.tolerance:.3g}"
            console.line(f"Check    passed. {each.name}: {error}", "green")
        else:
            console.line(f"Check    FAILED. {each}", "red")
    if not comparisons:
        console.line(f"Check    {'skipped' if ok else 'FAILED. The result is undefined'}")


def _spell(value: Any) -> str:
    """A parameter's value as `--param` takes it."""
    return value.name.lower() if hasattr(value, "name") else str(value)
