"""One call of msProbe's dump, made again on the simulated device and compared with its outputs."""

import itertools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from sim_npu.cli import host_memory
from sim_npu.cli.commands.replay import closeness, operators, ties
from sim_npu.cli.commands.replay.attempts import Attempt, Output, Unrecorded, attempts, dtype_named
from sim_npu.device import Device
from sim_npu.device.tasks.activity import Activity, Observer
from sim_npu.errors import LaunchError, SanitizerError, UnsupportedError
from sim_npu.files.msprobe import Dump, Entry, Named, Recorded, leaves
from sim_npu.files.torch_tensors import Saved, as_array, load_one
from sim_npu.ops.define.protocol import Tolerance
from sim_npu.runtime.launch import Launch
from sim_npu.testing.replay import Outcome, OutputCheck
from sim_npu.torch_backend.internals import private
from sim_npu.verdict.callers import caller

_SMALL = 1 << 24
"""A result may have this many elements, whatever the dump says."""
_HORIZON, _MAX_READERS = 64, 8
"""How many entries are searched for what a call wrote in place, and how many tensors are tried."""
_KEPT = re.compile("cache|state|var")
"""Arguments that are written for a later step, so that the next of their size is another's."""
_PREFERRED = ("match", "diverged", "ignored", "undefined", "refused", "skipped")


class _Tolerances(Observer):
    """Those that our operators declare for what they launch, by an output's dtype and size."""

    def __init__(self) -> None:
        self.found: dict[tuple[str, int], Tolerance] = {}

    def before(self, activity: Activity) -> None:
        if not isinstance(launch := activity.task, Launch):
            return
        call, signature = launch.call, launch.call.signature
        descs = {x.name: call.descs[x.name] for x in signature.inputs if x.name in call}
        for name in (slot.name for slot in signature.outputs if slot.name in call):
            own, desc = launch.operator.tolerance(descs, name), call.descs[name]
            key = desc.dtype.numpy.name, desc.numel
            self.found[key] = max(own, self.found.get(key, own))


def rerun(dump: Dump, entry: Entry, device: Device) -> Outcome:
    """`device` is the stand-in's. Each of the entry's tensors that has elements has its file."""
    if not (functions := operators.find(entry.family, entry.operator)):
        name = f"{entry.family}.{entry.operator}"[:200]
        return Outcome("skipped", f"{name} is not an operator that sim-npu models.")
    outcome = _best(dump, entry, functions, device)
    if entry.outputs == [None] and outcome.verdict == "ignored" and not entry.is_pytorchs:
        return _through_readers(dump, entry, functions[0], device) or outcome
    return outcome


def _through_readers(dump: Dump, entry: Entry, function: Any, device: Device) -> Outcome | None:
    """msProbe does not dump what a call writes in place, but the next to read it has it as input.

    Which call that is, the dump does not say. So a difference is no proof, and is `skipped`.
    """
    outcomes = []
    for at, argument in enumerate(private.schema_of(function.default).arguments):
        given = entry.kwargs.get(argument.name, *(entry.args or [])[at : at + 1] or [None])
        is_written = argument.alias_info and argument.alias_info.is_write
        if not is_written or _KEPT.search(argument.name) or not isinstance(given, Recorded):
            continue
        differing = []
        for reader, tensor in itertools.islice(_readers(dump, entry, given), _MAX_READERS):
            giving = partial(_written, function, at, argument.name, tensor.shape)
            outcome = _best(dump, replace(entry, outputs=[tensor]), [giving], device)
            if outcome.verdict == "match":
                outcomes.append(outcome)
                break
            differing.append(reader.name)
        else:
            if differing:
                detail = (
                    f"It may have diverged: it writes `{argument.name}` in place, and the next "
                    f"tensor of that size, in {differing[0]}, is not the rerun's."
                )
                return Outcome("skipped", detail)
    checks = [check for each in outcomes for check in each.checks]
    return replace(outcomes[0], checks=checks) if outcomes else None


def _readers(dump: Dump, entry: Entry, written: Recorded) -> Iterator[tuple[Entry, Recorded]]:
    """The next tensors that may be `written`, or a view of it."""
    for each in dump.after(entry, _HORIZON):
        for tensor in each.tensors_out if each.is_module else each.tensors_in:
            if (tensor.dtype, tensor.numel) == (written.dtype, written.numel) and dump.file(tensor):
                yield each, tensor


def _written(
    function: Any, at: int, name: str, shape: tuple[int, ...], /, *args: Any, **kwargs: Any
) -> Any:
    function(*args, **kwargs)
    return (args[at] if at < len(args) else kwargs[name]).reshape(shape)


def _best(dump: Dump, entry: Entry, functions: Sequence[Any], device: Device) -> Outcome:
    tensors = entry.tensors_in + entry.tensors_out
    if unknown := next((x.dtype for x in tensors if not dtype_named(x.dtype)), None):
        return Outcome("skipped", f"PyTorch has no dtype {unknown[:80]}.")
    saved = _load(dump, tensors)
    for each in (x for x in tensors if x.file in saved):
        if (held := _describe(saved[each.file].tensor)) != str(each):
            detail = f"{each.file} holds {held}, and dump.json says {each}."
            return Outcome("diverged" if each in entry.tensors_out else "skipped", detail)
    outcomes: list[Outcome] = []
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for attempt in attempts(entry, saved, functions):
            # Widening follows the plain attempt, and must not excuse a wrong dtype.
            if attempt.widens and outcomes[-1].verdict == "diverged" and not outcomes[-1].checks:
                continue
            outcomes.append(_try(attempt, device))
            if outcomes[-1].verdict in ("match", "ignored"):
                break
    return min(outcomes, key=lambda x: (_PREFERRED.index(x.verdict), not x.checks))


def _load(dump: Dump, tensors: list[Recorded]) -> dict[str | None, Saved]:
    files = {each.file: path for each in tensors if (path := dump.file(each))}
    host_memory.require(sum(path.stat().st_size for path in files.values()))
    return {name: load_one(path) for name, path in files.items()}


def _try(attempt: Attempt, device: Device) -> Outcome:
    tolerances, state = _Tolerances(), _random_state()
    most = max(_SMALL, sum(each.tensor.numel() for each in attempt.saved.values()))
    try:
        if (size := attempt.elements()) > most:
            problem = f"Its arguments ask for {size:,.0f} elements, far more than the dump has."
            return Outcome("diverged", problem)
        with device.observe(tolerances):
            results = attempt.run()
    except LaunchError as error:
        return Outcome("refused", _unplaced(error))
    except SanitizerError as error:
        return Outcome("undefined", "The sanitizer stopped it.", findings=list(error.findings))
    except (UnsupportedError, Unrecorded) as error:
        return Outcome("skipped", _unplaced(error))
    except Exception as error:  # The call ran where it was dumped, so the dump lacks something.
        reason = str(error).strip().partition("\n")[0][:300]
        return Outcome("skipped", f"PyTorch does not take the call as it was dumped: {reason}")
    finally:
        findings = [
            replace(each, message=_unplaced(each.message), file=None, line=None)
            for each in device.findings
        ]
        device.sanitizer.forget()
    if any(finding.severity == "error" for finding in findings):
        return Outcome("undefined", "These inputs have no defined result.", findings=findings)
    if _random_state() != state:
        return Outcome("ignored", "random")
    return replace(_compare(attempt, results, tolerances.found), findings=findings)


def _unplaced(message: object) -> str:
    """The line that started this command is not where the call was made."""
    return str(message).replace(f" at {caller()}", "")


def _random_state() -> list[bytes]:
    states = torch.get_rng_state(), torch.get_device_module("npu").get_rng_state()
    return [each.numpy().tobytes() for each in states]


def _describe(tensor: torch.Tensor | None) -> str:
    if tensor is None:
        return "no tensor"
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _is_dtype_open(entry: Entry, dumped: torch.dtype, ours: torch.dtype) -> bool:
    """A dump records neither the default dtype, nor one that was given as `float` or `int`."""
    given = entry.kwargs.get("dtype", "")
    if given is None and dumped in (torch.float64, torch.int64, torch.bool):
        return True
    is_given = entry.operator == "float" or Named in map(type, leaves([entry.args, given]))
    is_default = not is_given and not any("float" in each.dtype for each in entry.tensors_in)
    return is_default and ours == torch.float32 and dumped.is_floating_point


def _compare(
    attempt: Attempt, results: list[Any], tolerances: Mapping[tuple[str, int], Tolerance]
) -> Outcome:
    entry = attempt.entry
    dumped: list[Any] = []
    ours: list[Any] = []
    left: Any
    right: Any
    for theirs, mine in itertools.zip_longest(leaves(entry.outputs or []), results):
        if isinstance(theirs, bool) and isinstance(mine, bool):
            left, right = map(torch.tensor, (theirs, mine))
        else:
            left = attempt.tensor(theirs).tensor if isinstance(theirs, Recorded) else None
            right = mine.tensor if isinstance(mine, Output) else None
        has_values = [each is not None and each.numel() > 0 for each in (left, right)]
        if all(has_values) and _is_dtype_open(entry, left.dtype, right.dtype):
            right = right.to(left.dtype)
        # The device's own calls fill the places of outputs that were not asked for.
        is_compared = entry.outputs and (any if entry.is_pytorchs else all)(has_values)
        if is_compared and _describe(left) != _describe(right):
            shown = f"the dump has {_describe(left)}, and the rerun {_describe(right)}"
            return Outcome("diverged", f"output {len(ours)}: {shown}.")
        dumped.append(as_array(left) if is_compared else None)
        ours.append(as_array(right) if is_compared else None)
    if all(each is None for each in ours):
        if any(each.numel for each in entry.tensors_out):
            return Outcome("skipped", "The rerun gives none of the outputs that the dump has.")
        return Outcome("ignored", "no elements" if entry.tensors_out else "result not dumped")
    args, kwargs = attempt.arguments(lambda each: as_array(each.tensor))
    ties.settle(entry.operator, args, kwargs, dumped, ours)
    operands, checks = [*leaves([args, kwargs])], []
    for at, (left, right) in enumerate(zip(dumped, ours, strict=True)):
        unwritten = None if right is None else getattr(results[at], "unwritten", None)
        if right is not None and (unwritten is None or not unwritten.all()):
            own = tolerances.get((right.dtype.name, right.size))
            allowed = closeness.allowance(entry.operator, right.dtype, operands, own)
            checks.append(_check(attempt, at, left, right, allowed, unwritten))
    if not checks:
        return Outcome("ignored", "uninitialised")
    passed = all(check.comparison.passed for check in checks)
    return Outcome("match" if passed else "diverged", checks=checks)


def _check(
    attempt: Attempt,
    at: int,
    dumped: np.ndarray,
    ours: np.ndarray,
    allowed: closeness.Allowance,
    unwritten: np.ndarray | None,
) -> OutputCheck:
    """A sum that seems wrong is made once more, to see how large its terms are."""
    name, operator = f"output {at}", attempt.entry.operator
    check = closeness.check(name, dumped, ours, allowed, unwritten)
    if check.comparison.passed or not closeness.may_cancel(operator):
        return check
    terms = attempt.run(lambda x: x.abs() if x.is_floating_point() and x.itemsize > 1 else x)[at]
    allowed = closeness.with_terms(allowed, operator, as_array(terms.tensor))
    return closeness.check(name, dumped, ours, allowed, unwritten)
