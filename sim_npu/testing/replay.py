"""Rerunning a dumped launch on its own inputs, and comparing with its outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from sim_npu.errors import Finding, LaunchError, SanitizerError, UnsupportedError
from sim_npu.files.dump import Dump, open_dump
from sim_npu.files.dump_layout import OperationFolder
from sim_npu.gate import Signature, Slot
from sim_npu.ops.define.protocol import Tolerance
from sim_npu.runtime import Operation
from sim_npu.tensor import Tensor, host_tensor
from sim_npu.testing.comparison import Comparison, compare, errors

Verdict = Literal["match", "diverged", "undefined", "refused", "skipped", "ignored"]
"""What is `"ignored"` cannot be compared by its nature, and its `detail` says why."""

_UNTOUCHED = 0x80  # A shadow mark that the sanitizer does not use, and that any write clears.
_CHUNK = 1 << 20
_AXES = {
    **dict.fromkeys(("T", "tokens"), "token"),
    **dict.fromkeys(("H", "heads"), "head"),
    **dict.fromkeys(("N", "blocks"), "block"),
}


@dataclass(frozen=True)
class OutputCheck:
    """One output. In `comparison`, `got` is the dump's value and `expected` is ours."""

    comparison: Comparison
    axes: tuple[str, ...]
    unwritten: int
    heat: np.ndarray | None
    """The largest error at each index of the first two axes; NaN where nothing was written."""

    @property
    def where(self) -> dict[str, int]:
        return dict(zip(self.axes, self.comparison.index, strict=False))


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    detail: str = ""
    checks: list[OutputCheck] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    module: str | None = None
    line: str | None = None
    """Where the program made a call that failed, if the dump says."""

    @property
    def failed(self) -> bool:
        return self.verdict not in ("match", "skipped", "ignored")


class DumpedLaunch:
    """An operation's folder, matched to its slots. Building one reads only the files' headers."""

    def __init__(self, folder: OperationFolder, signature: Signature) -> None:
        self._folder, self._signature = folder, signature
        self._inputs: dict[str, Dump] = {}
        self._outputs: dict[str, Dump] = {}
        self._late: set[str] = set()
        files = {**folder.inputs_after, **folder.inputs_before}
        for side, found, slots in (
            ("input", files, signature.inputs),
            ("output", folder.outputs, signature.outputs),
        ):
            if found and max(found) >= len(slots):
                raise ValueError(
                    f"{found[max(found)]}: with these parameters {signature.name} has no {side} "
                    f"{max(found)}, only {', '.join(slot.name for slot in slots)}. Check them."
                )
        updated = {}
        for index, slot in enumerate(signature.inputs):
            updated[slot.name] = folder.inputs_after.get(index)
            if index in files:
                self._inputs[slot.name] = open_dump(files[index], root=folder.root)
                self._late |= {slot.name} if index not in folder.inputs_before else set()
        for index, slot in enumerate(signature.outputs):
            file = folder.outputs.get(index) or updated.get(slot.in_place or "")
            if file and (dump := open_dump(file, root=folder.root)).source:
                self._outputs[slot.name] = dump

    @property
    def nbytes(self) -> int:
        dumps = (*self._inputs.values(), *self._outputs.values())
        return sum(dump.desc.nbytes for dump in dumps if dump.source)

    def lacking(self, *, host: bool) -> list[Slot]:
        """The host or device inputs that the launch had, and whose values the dump has not."""

        def lacks(slot: Slot) -> bool:
            dump = self._inputs.get(slot.name)
            return not (dump.source or dump.desc.is_empty) if dump else not slot.optional

        return [slot for slot in self._signature.inputs if slot.host == host and lacks(slot)]

    def replay(self, op: Operation, host: Mapping[str, np.ndarray], *, heat: bool) -> Outcome:
        """`host` has values for host slots, which replace the dump's. Use a fresh device."""
        if lost := self._overwritten():
            detail = f"{lost} was saved only after the launch overwrote it. Dump before/ too."
            return Outcome("skipped", detail)
        try:
            inputs = {slot.name: self._input(op, slot, host) for slot in self._signature.inputs}
            outputs = self._launch(op, inputs)
        except UnsupportedError as error:
            return Outcome("skipped", str(error))
        except LaunchError as error:
            return Outcome("refused", str(error))
        except SanitizerError as error:
            return Outcome("undefined", "The sanitizer stopped it.", findings=list(error.findings))
        findings = op.device.findings
        if any(finding.severity == "error" for finding in findings):
            return Outcome("undefined", "These inputs have no defined result.", findings=findings)
        descs = {name: tensor.desc for name, tensor in inputs.items() if not tensor.is_empty}
        checks = []
        for slot, ours in zip(self._signature.outputs, outputs, strict=True):
            if slot.name in self._outputs:
                dumped, tolerance = self._outputs[slot.name].load(), op.params.tolerance
                checks.append(_check(slot, dumped, ours, tolerance(descs, slot.name), heat))
        absent = [
            slot.name
            for slot, ours in zip(self._signature.outputs, outputs, strict=True)
            if not (ours.is_empty or slot.name in self._outputs)
        ]
        detail = f"after/ has no values for {', '.join(absent)}." if absent else ""
        if not checks:
            return Outcome("skipped", detail, findings=findings)
        passed = all(check.comparison.passed for check in checks)
        return Outcome("match" if passed else "diverged", detail, checks, findings)

    def _overwritten(self) -> str | None:
        """An input that an output was computed from and then replaced. Caches are not such."""
        for slot in self._signature.outputs:
            if slot.in_place in self._late and slot.in_place in slot.rows_from:
                return slot.in_place
            for name in self._late.intersection(slot.may_alias):
                pair = self._inputs[name], self._outputs.get(slot.name)
                values = [each.load().peek().tobytes() for each in pair if each and each.source]
                if len(values) == 2 and values[0] == values[1]:
                    return name
        return None

    def _input(self, op: Operation, slot: Slot, host: Mapping[str, np.ndarray]) -> Tensor:
        if slot.name in host:
            return host_tensor(host[slot.name]) if host[slot.name].size else Tensor()
        tensor = self._inputs[slot.name].load() if slot.name in self._inputs else Tensor()
        if slot.host or not tensor.has_data:
            return tensor
        return op.device.tensor(tensor.peek(), format=tensor.desc.format)

    def _launch(self, op: Operation, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        outputs = []
        for slot, desc in zip(
            self._signature.outputs,
            op.infer_shape(tensor.desc for tensor in inputs.values()),
            strict=True,
        ):
            desc = self._outputs[slot.name].desc if slot.name in self._outputs else desc
            shared = inputs.get(slot.in_place or "")
            output = shared if shared and shared.desc == desc else op.device.zeros(desc)
            if output.buffer is not None:
                output.buffer.shadow.fill(_UNTOUCHED)
            outputs.append(output)
        results = op(*inputs.values(), out=outputs)
        op.device.synchronize()
        return results


def _written(tensor: Tensor) -> np.ndarray:
    """Which elements the launch wrote, flat."""
    assert tensor.buffer is not None
    size, unit = tensor.desc.numel, tensor.desc.dtype.atb_size
    written = np.empty(size, bool)
    for start in range(0, size, _CHUNK):
        marks = tensor.buffer.shadow.read(unit, np.arange(start, min(start + _CHUNK, size)))
        written[start : start + _CHUNK] = (marks & _UNTOUCHED) == 0
    return written


def _check(
    slot: Slot, dumped: Tensor, ours: Tensor, tolerance: Tolerance, heat: bool
) -> OutputCheck:
    shape, at = ours.shape, np.flatnonzero(_written(ours))
    pair = dumped.peek().reshape(-1)[at], ours.peek().reshape(-1)[at]
    result = compare(*pair, tolerance=tolerance, name=slot.name, equal_nan=True)
    if at.size:
        result = replace(result, index=tuple(map(int, np.unravel_index(at[result.index], shape))))
    plane = None
    if heat:
        plane = np.full((*shape, 1)[:2], np.nan)
        error = errors(*pair, equal_nan=True, relative=tolerance.measure == "band")
        np.fmax.at(plane.reshape(-1), at // (ours.desc.numel // plane.size), error)
    return OutputCheck(result, _axes(slot, len(shape)), ours.desc.numel - at.size, plane)


def _axes(slot: Slot, rank: int) -> tuple[str, ...]:
    """Names for the axes, from how the slot describes its shape."""
    sizes = slot.shape.partition("[")[2].partition("]")[0].split(", ")
    sizes = sizes if len(sizes) == rank else [""] * rank
    return tuple(
        _AXES.get(size, "channel" if 0 < axis == rank - 1 else f"axis {axis}")
        for axis, size in enumerate(sizes)
    )
