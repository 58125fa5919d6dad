"""One call of msProbe's dump, made again on the simulated device and compared with its outputs."""

import contextlib
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from sim_npu import torch_backend
from sim_npu.cli import host_memory
from sim_npu.cli.commands.replay import closeness, ties
from sim_npu.device import Device
from sim_npu.device.tasks.activity import Activity, Observer
from sim_npu.errors import LaunchError, SanitizerError, UnsupportedError
from sim_npu.files.msprobe import Dump, Entry, Named, Recorded, leaves
from sim_npu.files.torch_tensors import Saved, as_array, load_saved
from sim_npu.ops.define.protocol import Tolerance
from sim_npu.runtime.launch import Launch
from sim_npu.testing.replay import Outcome, OutputCheck

_PYTORCH = ("Tensor", "Torch", "Functional", "VF", "Aten")
_DEVICE = re.compile(r"(npu|cuda)(:[0-9]+)?")
_SIZED_BY_VALUES = ("one_hot", "bincount", "repeat_interleave")
_SMALL = 1 << 24
"""A result may have this many elements, whatever the dump says."""
_HALVES = torch.bfloat16, torch.float16
_PREFERRED = ("match", "ignored", "diverged", "undefined", "refused", "skipped")


class _Unrecorded(Exception):
    """An argument that cannot be made again from what the dump says of it."""


class _Result(NamedTuple):
    tensor: torch.Tensor
    """On the CPU."""
    unwritten: np.ndarray | None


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


class Rerunner:
    def __init__(self, device: Device) -> None:
        self._device = torch_backend.install(device)

    def outcome(self, dump: Dump, entry: Entry) -> Outcome:
        from sim_npu.cli.commands.replay import operators  # Only once `install` has tried PyTorch.

        if not (functions := operators.find(entry.family, entry.operator)):
            name = f"{entry.family}.{entry.operator}"[:200]
            return Outcome("skipped", f"{name} is not an operator that sim-npu models.")
        files = {
            x.file: path for x in entry.tensors_in + entry.tensors_out if (path := dump.file(x))
        }
        host_memory.require(sum(path.stat().st_size for path in files.values()))
        saved = {}
        for name, path in files.items():
            if (one := load_saved(path).get("")) is None:
                raise ValueError(f"{path}: expected one tensor, got a dictionary. Dump it again.")
            saved[name] = one
        for verdict, side in (("skipped", entry.tensors_in), ("diverged", entry.tensors_out)):
            for each in (x for x in side if x.file in saved and _dtype(x.dtype)):
                if (held := _describe(saved[each.file].tensor)) != str(each):
                    return Outcome(verdict, f"{each.file} holds {held}, and dump.json says {each}.")
        outcomes = []
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for attempt in _attempts(_Attempt(self._device, entry, saved, functions[0]), functions):
                outcomes.append(attempt.outcome())
                if not outcomes[-1].failed and outcomes[-1].verdict != "skipped":
                    break
        return min(outcomes, key=lambda x: (_PREFERRED.index(x.verdict), not x.checks))


def _attempts(first: "_Attempt", functions: Sequence[Any]) -> Iterator["_Attempt"]:
    """Each way in which the call may have been made. A dump does not say if autocast was on."""
    inputs = [first.saved[x.file] for x in first.entry.tensors_in if x.file in first.saved]
    given = {each.tensor.dtype for each in inputs}
    lows: list[torch.dtype | None] = [None]
    for made in (getattr(x, "dtype", "") for x in first.entry.tensors_out[:1]):
        floats = {each for each in given if each.is_floating_point}
        if floats - {_dtype(made)}:
            lows += [low for low in _HALVES if low == _dtype(made) or low in floats]
    moves = [False, True] if any(each.was_on_host for each in inputs) else [False]
    sequences = [tuple, list] if first.entry.operator == "__getitem__" else [tuple]
    for function, moved, low, sequence in itertools.product(functions, moves, lows, sequences):
        yield replace(first, function=function, moved=moved, autocast=low, sequence=sequence)


def _dtype(name: str) -> torch.dtype | None:
    return dtype if isinstance(dtype := vars(torch).get(name), torch.dtype) else None


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]


@dataclass(frozen=True)
class _Attempt:
    device: Device
    entry: Entry
    saved: dict[str | None, Saved]
    function: Callable[..., Any]
    moved: bool = False
    """Whether tensors that were saved from the host go to the device too."""
    autocast: torch.dtype | None = None
    sequence: type = tuple
    """A dump does not tell a list from a tuple, and an index does."""

    def outcome(self) -> Outcome:
        tolerances, sanitizer = _Tolerances(), self.device.sanitizer
        try:
            if problem := self._oversized():
                return Outcome("diverged", problem)
            before = _random_state()
            with self.device.observe(tolerances):
                results = self._run(lambda tensor: tensor)
        except LaunchError as error:
            return Outcome("refused", str(error))
        except SanitizerError as error:
            return Outcome("undefined", "The sanitizer stopped it.", findings=list(error.findings))
        except (UnsupportedError, _Unrecorded) as error:
            return Outcome("skipped", str(error))
        except Exception as error:  # The call ran where it was dumped, so the dump lacks something.
            return Outcome("skipped", f"PyTorch does not take it as dumped: {_first_line(error)}")
        finally:
            findings = [replace(each, file=None, line=None) for each in sanitizer.findings]
            sanitizer.forget()
        if any(finding.severity == "error" for finding in findings):
            return Outcome("undefined", "These inputs have no defined result.", findings=findings)
        if _random_state() != before:
            return Outcome("ignored", "random")
        return replace(self._compare(results, tolerances), findings=findings)

    # Making the call.

    def _tensor(self, recorded: Recorded) -> Saved:
        if recorded.file in self.saved:
            return self.saved[recorded.file]
        if (dtype := _dtype(recorded.dtype)) is None:
            raise _Unrecorded(f"PyTorch has no dtype {recorded.dtype[:80]}.")
        is_on_host = bool(self.saved) and all(x.was_on_host for x in self.saved.values())
        return Saved(torch.empty(recorded.shape, dtype=dtype), is_on_host)

    def _arguments(
        self, make: Callable[[Saved], Any], npu: str
    ) -> tuple[list[Any], dict[str, Any]]:
        entry = self.entry
        made_as = next((_dtype(each.dtype) for each in entry.tensors_out), None)

        def made(value: Any) -> Any:
            match value:
                case Recorded():
                    return make(self._tensor(value))
                case list():
                    return self.sequence(map(made, value))
                case str() if _DEVICE.fullmatch(value):
                    return npu
                case Named("device", name):
                    return "cpu" if name.startswith("cpu") and npu != "meta" else npu
                case Named("dtype", name) if name.isdecimal():
                    return int(name)
                case Named("dtype" | "memory_format", name) if isinstance(
                    known := vars(torch).get(name), torch.dtype | torch.memory_format
                ):
                    return known
                case Named("") if made_as:  # msProbe leaves out a dtype that has no keyword.
                    return made_as
                case Named() | dict():
                    raise _Unrecorded("The dump does not say what one of its arguments was.")
            return value

        args = list(entry.args or ())
        if entry.operator == "to" and len(args) > 1:  # It leaves out a device too.
            has_dtype = Named("") in args[2:] or None in args[2:3] or "dtype" in entry.kwargs
            if type(args[1]) is int or (args[1] == Named("") and has_dtype):
                args[1] = "npu"
        return [*map(made, args)], {key: made(each) for key, each in entry.kwargs.items()}

    def _oversized(self) -> str | None:
        """A call is rehearsed without data, so that no dump can make it fill the host's memory."""
        most = max(_SMALL, sum(each.tensor.numel() for each in self.saved.values()))
        size = 0.0
        if self.entry.operator in _SIZED_BY_VALUES:
            tensors = [self._tensor(each).tensor for each in self.entry.tensors_in if each.numel]
            if self.entry.operator != "repeat_interleave":
                size = float(tensors[0].max()) * (
                    self.entry.operator != "one_hot" or tensors[0].numel()
                )
            elif len(tensors) > 1 or len(self.entry.args or ()) + len(self.entry.kwargs) == 1:
                size = float(tensors[-1].sum(dtype=torch.float64))
        if self.entry.family in _PYTORCH:
            with contextlib.suppress(Exception), torch.device("meta"):  # Some calls need data.
                args, kwargs = self._arguments(lambda each: each.tensor.to("meta"), "meta")
                results = leaves(self.function(*args, **kwargs))
                size = max(size, sum(x.numel() for x in results if isinstance(x, torch.Tensor)))
        if size > most:
            return (
                f"Its arguments ask for {size:,.0f} elements, which is far more than the dump has."
            )
        return None

    def _run(self, change: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
        from sim_npu.torch_backend.tensors import memory, poison

        def placed(each: Saved) -> torch.Tensor:
            is_on_host = each.was_on_host and not self.moved
            return change(each.tensor).to("cpu" if is_on_host else "npu", copy=True)

        def fetched(result: Any) -> Any:
            if not isinstance(result, torch.Tensor):
                return result
            if not memory.on_npu(result):
                return _Result(result, None)
            mask = poison.of(values := memory.alias(result))
            return _Result(
                values.clone(), None if mask is None else mask.expand(values.shape).numpy()
            )

        args, kwargs = self._arguments(placed, "npu")
        with contextlib.ExitStack() as stack:
            for kind in ("npu", "cpu") if self.autocast else ():
                stack.enter_context(torch.autocast(kind, self.autocast))
            results = self.function(*args, **kwargs)
        self.device.synchronize()
        return [*map(fetched, leaves(results))]

    # Comparing.

    def _compare(self, results: list[Any], tolerances: _Tolerances) -> Outcome:
        entry, is_pytorchs = self.entry, self.entry.family in _PYTORCH
        dumped: list[Any] = []
        ours: list[Any] = []
        for at, pair in enumerate(itertools.zip_longest(leaves(entry.outputs or []), results)):
            theirs, mine = pair
            if isinstance(theirs, bool) and isinstance(mine, bool):
                dumped, ours = [*dumped, np.array(theirs)], [*ours, np.array(mine)]
                continue
            left = self._tensor(theirs).tensor if isinstance(theirs, Recorded) else None
            right = mine.tensor if isinstance(mine, _Result) else None
            if left is not None and right is not None and self._is_dtype_open(left, right):
                right = right.to(left.dtype)
            has_values = [each is not None and each.numel() > 0 for each in (left, right)]
            # The device's own calls fill the places of outputs that were not asked for.
            is_compared = any(has_values) and entry.outputs if is_pytorchs else all(has_values)
            if is_compared and _describe(left) != _describe(right):
                shown = f"the dump has {_describe(left)}, and the rerun {_describe(right)}"
                return Outcome("diverged", f"output {at}: {shown}.")
            dumped.append(as_array(left) if is_compared and left is not None else None)
            ours.append(as_array(right) if is_compared and right is not None else None)
        if all(each is None for each in ours):
            return Outcome("ignored", "no elements" if entry.tensors_out else "result not dumped")
        args, kwargs = self._arguments(lambda each: as_array(each.tensor), "npu")
        ties.settle(entry.operator, args, kwargs, dumped, ours)
        operands, checks = [*leaves([args, kwargs])], list[OutputCheck]()
        for at, (left, right) in enumerate(zip(dumped, ours, strict=True)):
            if right is None:
                continue
            own = tolerances.found.get((right.dtype.name, right.size))
            allowed = closeness.allowance(entry.operator, right.dtype, operands, own)
            unwritten = getattr(results[at], "unwritten", None)
            if unwritten is not None and unwritten.all():
                continue
            check = closeness.check(f"output {at}", left, right, allowed, unwritten)
            if not check.comparison.passed and closeness.may_cancel(entry.operator):
                terms = self._run(lambda x: x.abs() if x.dtype.is_floating_point else x)[at]
                allowed = closeness.with_terms(allowed, entry.operator, as_array(terms.tensor))
                check = closeness.check(f"output {at}", left, right, allowed, unwritten)
            checks.append(check)
        if not checks:
            return Outcome("ignored", "uninitialised")
        passed = all(check.comparison.passed for check in checks)
        return Outcome("match" if passed else "diverged", checks=checks)

    def _is_dtype_open(self, dumped: torch.Tensor, ours: torch.Tensor) -> bool:
        """A dump records neither the default dtype, nor one that was given as `float` or `int`."""
        if self.entry.kwargs.get("dtype", "") is None:
            return dumped.dtype in (torch.float64, torch.int64, torch.bool) or (
                dumped.is_floating_point() and not self.entry.tensors_in
            )
        inputs = (self._tensor(each).tensor for each in self.entry.tensors_in)
        is_given = Named in map(type, leaves([self.entry.args, self.entry.kwargs.get("dtype")]))
        is_default = not is_given and not any(each.is_floating_point() for each in inputs)
        return is_default and ours.dtype == torch.float32 and dumped.is_floating_point()


def _describe(tensor: torch.Tensor | None) -> str:
    if tensor is None:
        return "no tensor"
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _random_state() -> list[bytes]:
    states = torch.get_rng_state(), torch.get_device_module("npu").get_rng_state()
    return [each.numpy().tobytes() for each in states]
