"""What `sim-npu run` does with a launch's outputs, on one device or on a mesh."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from sim_npu import testing
from sim_npu.cli.commands.run.config import RunConfig
from sim_npu.cli.output import Console
from sim_npu.device import Device
from sim_npu.errors import NpuError
from sim_npu.files.tensors import save_tensors
from sim_npu.ops import Operator
from sim_npu.ops.define.protocol import Arrays


class Outcome:
    """Saves the outputs and judges them. `seconds` are those of each launch; the first compiled."""

    def __init__(
        self,
        config: RunConfig,
        params: Operator,
        device: Device,
        inputs: Arrays,
        outputs: Arrays,
        seconds: Sequence[float],
    ) -> None:
        if config.output:
            save_tensors(config.output, outputs)
        self._findings = device.findings
        defined = not any(finding.severity == "error" for finding in self._findings)
        self._comparisons = _compare(params, inputs, outputs) if config.check and defined else []
        self.ok = defined and all(each.passed for each in self._comparisons)
        self.report: dict[str, Any] = {
            "ok": self.ok,
            "op": params.name,
            "params": params.to_json(),
            "chip": device.chip.name,
            "platform": device.jax_device.platform,
            "compile_seconds": max(seconds[0] - min(seconds[1:]), 0),
            "run_seconds": min(seconds[1:]),
            "findings": [asdict(finding) for finding in self._findings],
            "checks": [asdict(each) | {"passed": each.passed} for each in self._comparisons],
            "output_file": config.output,
        }

    def show(self, console: Console, rate: str = "") -> None:
        report = self.report
        console.line()
        for finding in self._findings:
            console.line(f"Finding  {finding}", "red" if finding.severity == "error" else "yellow")
        if not self._findings:
            console.line("Findings none")
        for each in self._comparisons:
            if each.passed:
                error = f"error {each.error:.3g} against float64, tolerance {each.tolerance:.3g}"
                console.line(f"Check    passed. {each.name}: {error}", "green")
            else:
                console.line(f"Check    FAILED. {each}", "red")
        if not self._comparisons:
            console.line(f"Check    {'skipped' if self.ok else 'FAILED. The result is undefined'}")
        if (cost := report.get("quantisation_error")) is not None:
            console.line(f"int8     costs {cost:.2%} (root mean square) against unquantised inputs")
        console.line(f"Compile  {report['compile_seconds']:.2f} s")
        console.line(f"Run      {report['run_seconds'] * 1e3:.2f} ms on this machine{rate}")
        for label, key in (("Wrote", "output_file"), ("Dumped", "dump")):
            if report.get(key):
                console.line(f"{label:<9}{report[key]}")


def _compare(params: Operator, inputs: Arrays, outputs: Arrays) -> list[testing.Comparison]:
    try:
        with np.errstate(all="ignore"):
            expected = testing.reference(params, inputs)
    except (IndexError, ValueError) as error:
        raise NpuError(
            f"These inputs have no defined result to compare with ({error}). "
            "--sanitize=raise says why, and --nocheck skips the comparison."
        ) from error
    return testing.compare_outputs(params, inputs, list(outputs.values()), expected)
