"""Replaying msProbe's dumps: which entries can be compared, and how to dump what is lacking."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from absl import app

from sim_npu import torch_backend
from sim_npu.cli import device_flags
from sim_npu.cli.arguments import Arguments
from sim_npu.cli.commands.replay import modules
from sim_npu.cli.output import Console, track
from sim_npu.device import Device
from sim_npu.files.msprobe import Dump, Entry, Recorded
from sim_npu.files.torch_tensors import require_torch
from sim_npu.testing.replay import Outcome, OutputCheck

_RANDOM, _NO_RESULT = "random", "result not dumped"
_BY_NATURE = {
    _RANDOM: r"rand\w*|bernoulli|multinomial|normal|uniform|(sim_)?exponential|geometric|cauchy"
    r"|log_normal|poisson|binomial|gumbel_softmax|\w*random\w*|\w+_sample(?<!grid_sample)"
    r"(?<!sub_sample)",
    "collective": r"\w*(all_reduce|all_gather|reduce_scatter|all_?to_?all|moe_distribute)\w*"
    r"|dispatch_ffn_combine",
    "uninitialised": r"(new_)?empty\w*|resize(_as)?|\w*workspace|\w+_infer_output|\w+_metadata\w*",
    "layout": r"stride|as_strided\w*|numpy|\w*format\w*|prefetch|convert_weight_to_int4pack",
    "about the host": r"get_physical_device_id|supports_\w+|\w+_pinned_host_mmap",
    _NO_RESULT: r"setitem",
    "not unique": r"svd|qr|geqrf|(sym)?eigh?|lu(_factor\w*)?|ldl_factor\w*",
}
"""Calls whose outputs do not follow from what is dumped of their inputs, by the reason."""
_COMPUTING = (_RANDOM, "collective", _NO_RESULT, "not unique", "backward", modules.UNEXPLAINED)
"""The reasons for ignoring an entry that may all the same be wrong."""
_MAX_NAMED = 12
_CONFIG = {
    "task": "tensor",
    "level": "mix",
    "risk_level": "ALL",
    "dump_path": "./dump",
    "step": [0],
    "rank": [],
    "tensor": {"list": [], "data_mode": ["all"]},
}
_STATISTICS = "The dump has only statistics of its tensors."
_ONE_SIDE = "The dump lacks its inputs or its outputs."


class Replay:
    """Reads one `dump.json` at a time, and one call's tensors."""

    def __init__(self, dumps: Mapping[Path, str], arguments: Arguments) -> None:
        for flag in ("host", "param"):
            if arguments.values[flag].present:
                raise app.UsageError(f"--{flag} is for ATB's dumps; msProbe's hold all arguments.")
        self._config = device_flags.from_flags(arguments.values)
        self._device: Device | None = None
        self._heats = bool(arguments.values.plot)
        self._rank = -1.0
        self.outcomes: dict[str, Outcome] = {}
        self.notes: list[str] = []
        self._drawn, self._has_nan = "", False
        self._unchecked: Counter[str] = Counter()
        self._left_out: Counter[str] = Counter()
        with device_flags.findings_unlogged():
            for path, label in dumps.items():
                self._replay(Dump(path, label))
        self.notes += self._advice()

    def _replay(self, dump: Dump) -> None:
        has_calls = not all(entry.is_module for entry in dump.entries)
        self._left_out.update(_kind(x) for x in dump.left_out() if not _why_ignored(x))
        for entry in track(dump.entries, dump.label):
            outcome, label = self._outcome(dump, entry, has_calls), dump.label + entry.name
            if outcome.verdict == "ignored" and outcome.detail in _COMPUTING:
                self._unchecked[_kind(entry)] += 1
            if outcome.failed:
                outcome = replace(outcome, **dump.place(entry.name)._asdict())
            self.outcomes[label] = outcome
            self._keep_one_heat_map(label)
        for warning in dump.warnings:
            Console(stderr=True).line(f"sim-npu: warning: {warning}", "yellow")
        if not self._has_nan and (first := dump.first_with("nan")) and first[1] is False:
            self._has_nan = True
            name = dump.label + first[0].name
            self.notes.append(f"The first to give a NaN when its inputs have none is {name}.")

    def _outcome(self, dump: Dump, entry: Entry, has_calls: bool) -> Outcome:
        if entry.is_module and entry.is_forward and has_calls:
            return modules.check_module(dump, entry)
        if reason := _why_ignored(entry):
            return Outcome("ignored", reason)
        outcome = self._rerun(dump, entry)
        may_have_crashed = entry.outputs is None and outcome.verdict == "ignored"
        return Outcome("skipped", _ONE_SIDE) if may_have_crashed else outcome

    def _rerun(self, dump: Dump, entry: Entry) -> Outcome:
        if entry.args is None:
            return Outcome("skipped", _ONE_SIDE)
        lacking = [x for x in entry.tensors_in + entry.tensors_out if x.numel and not dump.file(x)]
        if lacking:
            return Outcome("skipped", _why_lacking(dump, lacking[0]))
        if self._device is None:
            require_torch(dump.path)
            self._device = torch_backend.install(self._config.create())
        from sim_npu.cli.commands.replay.rerunning import rerun  # It imports PyTorch.

        return rerun(dump, entry, self._device)

    def _keep_one_heat_map(self, label: str) -> None:
        """That of the first call to diverge, or else of the worst. Each is as large as a tensor."""
        if not (checks := self.outcomes[label].checks):
            return
        rank = max(map(_rank, checks))
        if self._heats and rank > self._rank:
            self._rank, self._drawn, label = rank, label, self._drawn
        if outcome := self.outcomes.get(label):
            checks = [replace(each, heat=None) for each in outcome.checks]
            self.outcomes[label] = replace(outcome, checks=checks)

    def _advice(self) -> Iterator[str]:
        details = {outcome.detail for outcome in self.outcomes.values()}
        has_only_modules = details <= {modules.REPEATS, "backward"}
        if has_only_modules:
            yield "The dump has no calls of operators. Level L0 records only modules."
        if self._unchecked and any(each.checks for each in self.outcomes.values()):
            yield f"Ignored, so a fault there would not show: {_named(self._unchecked)}."
        if self._left_out:
            yield (
                f"Made but not dumped: {_named(self._left_out)}. Dump with "
                '"risk_level": "ALL" and an empty "list" to have them.'
            )
        if has_only_modules or details & {_STATISTICS, _ONE_SIDE}:
            yield (
                "Replaying needs the values of each call. Dump again with this config.json, where "
                '"list" can name a few modules or operators to keep the dump small:\n'
                f"  {json.dumps(_CONFIG)}"
            )


def _kind(entry: Entry) -> str:
    """Its operator, or a module's class."""
    if not entry.is_forward:
        return "the backward pass"
    name = entry.name.rsplit(".", 2)[0]
    return name.rpartition(".")[2] if entry.is_module else name


def _named(counts: Counter[str]) -> str:
    names = [f"{name[:200]} ({count:,})" for name, count in counts.most_common(_MAX_NAMED)]
    more = len(counts) - len(names)
    return ", ".join(names) + f" and {more:,} others" * bool(more)


def _rank(check: OutputCheck) -> float:
    return check.comparison.error if check.comparison.passed else float("inf")


def _why_ignored(entry: Entry) -> str | None:
    if not entry.is_forward:
        return "backward"
    if entry.is_module:
        return modules.REPEATS
    if entry.family == "Distributed":
        return "collective"
    name = entry.operator.strip("_").removeprefix("npu_")
    if entry.family == "NPU" and ("dropout" in name or _keep_prob(entry) != 1):
        return _RANDOM
    return next((why for why, names in _BY_NATURE.items() if re.fullmatch(names, name)), None)


def _keep_prob(entry: Entry) -> object:
    """Attention with dropout is not modelled, and could not be compared if it were."""
    by_position = (entry.args or [])[9:10] if entry.operator == "npu_fusion_attention" else []
    return entry.kwargs.get("keep_prob", *by_position or [1])


def _why_lacking(dump: Dump, tensor: Recorded) -> str:
    if tensor.file is None:
        return "msProbe saved no values for a tensor." if dump.task == "tensor" else _STATISTICS
    if not tensor.statistics:
        return "msProbe saved no values for a tensor, as it does not for one in the NZ format."
    return "A file of its values is not in dump_tensor_data, beside dump.json."
