"""msProbe's dumps of PyTorch programs: `step<N>/<rank or process>/dump.json` and its neighbours.

Reading one needs no PyTorch, and opens no tensor.
"""

import contextlib
import functools
import math
import os
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sim_npu.files.dump_layout import by_number, confine
from sim_npu.files.text import read_json

MAX_BYTES = 1 << 30
"""Of each JSON file."""

_INDEX, _TENSORS = "dump.json", "dump_tensor_data"
_FOLDER = re.compile(r"(step|rank|proc)[0-9]*")
_CALL = re.compile(r"(.+)\.([^.]+)\.[0-9]+\.(forward|backward)")
_FRAME = re.compile(r"File (.+), line ([0-9]+), in .*?, *\n *(.*)", re.DOTALL)
_LIBRARY = re.compile(r"(site|dist)-packages[/\\](torch|torch_npu|msprobe)[/\\]")
_REORDERED = (
    "{}: a tool has reordered its keys, which gave the order of the calls. What is called the "
    "first may not be; use the file as msProbe wrote it."
)
_STATISTICS = ("Max", "Min", "Mean", "Norm", "md5")
_MAX_DEPTH, _MAX_RANK, _MAX_ELEMENTS = 16, 64, 1 << 56


@dataclass(frozen=True)
class Recorded:
    """A tensor, as `dump.json` describes it."""

    dtype: str
    shape: tuple[int, ...]
    statistics: Mapping[str, Any]
    file: str | None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def holds(self, kind: str) -> bool:
        """Whether its extremes show a "nan", or an "inf"."""
        extremes = (self.statistics.get(key) for key in ("Max", "Min"))
        test = math.isnan if kind == "nan" else math.isinf
        return any(isinstance(each, float) and test(each) for each in extremes)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Named:
    """An argument that is no plain value, such as a dtype. `kind` is "" if msProbe left it out."""

    kind: str
    value: str = ""


@dataclass(frozen=True)
class Entry:
    """A call or a module. A side that was not dumped is `None`."""

    name: str
    family: str
    """Such as "Tensor", "Functional", "NPU", "_C_ascend" or "Module"."""
    operator: str
    is_forward: bool
    args: list[Any] | None
    kwargs: dict[str, Any]
    outputs: list[Any] | None

    @property
    def is_module(self) -> bool:
        return self.family == "Module"

    @property
    def is_pytorchs(self) -> bool:
        return self.family in ("Tensor", "Torch", "Functional", "VF", "Aten")

    @property
    def tensors_in(self) -> list[Recorded]:
        return [x for x in leaves([self.args, self.kwargs]) if isinstance(x, Recorded)]

    @property
    def tensors_out(self) -> list[Recorded]:
        return [x for x in leaves(self.outputs) if isinstance(x, Recorded)]


class Place(NamedTuple):
    module: str | None
    line: str | None
    """The innermost outside PyTorch, as `file:number: code`."""


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from leaves(each)
    else:
        yield value


def is_dump(document: Any) -> bool:
    return isinstance(document, dict) and "data" in document and "task" in document


def find_dumps(path: Path) -> dict[Path, str]:
    """Each `dump.json` at or below any level of a dump, by step and rank, with its label."""
    top = Path(os.path.realpath(path))
    if top.is_file() and path.suffix.lower() == ".json":
        return {top: _label(top.parent, top.parent)}
    top = top.parent if top.name == _TENSORS else top
    found = (file for depth in range(4) for file in top.glob("*/" * depth + _INDEX))
    ordered = sorted(found, key=lambda file: [by_number(Path(part)) for part in file.parts])
    return {confine(file, top): _label(file.parent, top) for file in ordered if file.is_file()}


def _label(folder: Path, top: Path) -> str:
    """From the step down, at whichever level the dump was given."""
    while _FOLDER.fullmatch(top.name) and not top.name.startswith("step"):
        top = top.parent
    top = top.parent if _FOLDER.fullmatch(top.name) else top
    return "".join(f"{part}/" for part in folder.relative_to(top).parts)


class Dump:
    """One step of one rank. Its tensors are looked for beside it, wherever it was first written."""

    def __init__(self, path: Path, label: str = "", document: Any = None) -> None:
        self.path, self.label, self._root = path, label, Path(os.path.realpath(path)).parent
        document = read_json(path, limit=MAX_BYTES) if document is None else document
        if not is_dump(document) or not isinstance(document["data"], dict):
            raise ValueError(f'{path}: expected msProbe\'s {_INDEX}, which has "task" and "data".')
        if (framework := document.get("framework") or "pytorch") != "pytorch":
            raise ValueError(f"{path}: expected a dump of PyTorch, got {reprlib.repr(framework)}.")
        self.task, self.level = str(document["task"]), str(document.get("level"))
        keys = list(document)
        self.warnings = [_REORDERED.format(path)] * (keys.index("data") < keys.index("task"))
        """More come as the neighbours are read."""
        self.entries: list[Entry] = []
        for name, record in document["data"].items():
            try:
                self.entries.append(_entry(name, record))
            except ValueError as error:
                raise ValueError(f"{path}, {name[:200]}: {error} Dump it again.") from None

    def file(self, tensor: Recorded) -> Path | None:
        """Where its values are, if the dump has them."""
        if tensor.file is None:
            return None
        path = confine(self._root / _TENSORS / tensor.file, self._root)
        return path if os.path.isfile(path) else None

    def first_with(self, kind: str) -> tuple[Entry, bool | None] | None:
        """The first entry to give a "nan" or an "inf", and whether its dumped inputs had one.

        One whose inputs had none comes before any other, since unwritten memory may hold either.
        """
        found = [
            (entry, None if entry.args is None else any(x.holds(kind) for x in entry.tensors_in))
            for entry in self.entries
            if any(each.holds(kind) for each in entry.tensors_out)
        ]
        return min(found, key=lambda each: bool(each[1]), default=None)

    def after(self, entry: Entry, count: int) -> list[Entry]:
        start = self._positions[entry.name] + 1
        return self.entries[start : start + count]

    def inside(self, module: str) -> list[Entry]:
        """The dumped calls and modules that it called."""
        found = map(self._positions.get, self._children.get(module, ()))
        return [self.entries[at] for at in found if at is not None]

    def left_out(self) -> list[Entry]:
        """The calls that were made, and that the dump's settings kept out of it."""
        absent = (x for x in self._parents if x not in self._positions)
        return [_entry(x, {}) for x in absent if _CALL.fullmatch(x)]

    def place(self, name: str) -> Place:
        frames = self._stacks.get(name)
        texts = [x for x in frames if isinstance(x, str)] if isinstance(frames, list) else []
        matches = (_FRAME.fullmatch(text[:2000]) for text in texts)
        lines = (f"{x[1]}:{x[2]}: {x[3]}" for x in matches if x and not _LIBRARY.search(x[1]))
        return Place(self._parents.get(name), next(lines, None))

    def _beside(self, name: str) -> dict[str, Any]:
        """These files only say where a call was, so one that a crash cut short is done without."""
        if not confine(path := self._root / name, self._root).is_file():
            return {}
        with contextlib.suppress(ValueError):
            if isinstance(document := read_json(path, limit=MAX_BYTES), dict):
                return document
        self.warnings.append(f"{path}: not a JSON object, so where calls were made is not known.")
        return {}

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {entry.name: at for at, entry in enumerate(self.entries)}

    @functools.cached_property
    def _parents(self) -> dict[str, str | None]:
        parents = {}
        for name, value in self._beside("construct.json").items():
            parent = value[0] if value and isinstance(value, list) else value
            parents[name] = parent if isinstance(parent, str) else None
        return parents

    @functools.cached_property
    def _children(self) -> dict[str | None, list[str]]:
        children: dict[str | None, list[str]] = {}
        for name, parent in self._parents.items():
            children.setdefault(parent, []).append(name)
        return children

    @functools.cached_property
    def _stacks(self) -> dict[str, Any]:
        """Older versions give each name its frames, and later ones list the names of each stack."""
        stacks: dict[str, Any] = {}
        for key, value in self._beside("stack.json").items():
            match value:
                case [list(names), list(frames)]:
                    stacks |= dict.fromkeys(map(str, names), frames)
                case _:
                    stacks[key] = value
        return stacks


def _entry(name: str, record: Any) -> Entry:
    if not isinstance(record, dict):
        raise ValueError(f"expected inputs and outputs, got {reprlib.repr(record)}.")
    family, operator, is_forward = name.partition(".")[0], "", "input" not in record
    if family != "Module" and (match := _CALL.fullmatch(name)):
        family, operator = match[1].removeprefix("torch.ops."), match[2]
        is_forward = match[3] == "forward"
    if ".parameters_grad" in name:
        record, is_forward = {"output": [*record.values()]}, False
    args, outputs = record.get("input_args", record.get("input")), record.get("output")
    kwargs = record.get("input_kwargs") or {}
    if not all(isinstance(x, list | None) for x in (args, outputs)) or not isinstance(kwargs, dict):
        raise ValueError("expected lists of arguments and outputs, and a map of keywords.")
    named = {key: _value(each) for key, each in kwargs.items()}
    return Entry(name, family, operator, is_forward, _value(args), named, _value(outputs))


def _value(record: Any, depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        return Named("")
    match record:
        case None:
            return None
        case list():
            return [_value(each, depth + 1) for each in record]
        case {"type": str(), "dtype": str(), "shape": list()}:
            return _tensor(record)
        case {"type": "slice", "value": [int() | None, int() | None, int() | None] as parts}:
            return slice(*parts)
        case {"type": "ellipsis"}:
            return ...
        case {"type": "torch.Size", "value": list(sizes)} if _are_sizes(sizes):
            return sizes
        case {"type": str(kind)} if kind.startswith("torch."):
            value = str(record.get("value", record.get("format")))
            return Named(kind.removeprefix("torch."), value.removeprefix("torch."))
        case {"type": str(kind), "value": bool() | int() | float() | str() as value}:
            return _number(value) if kind.startswith("float") else value
        case {"type": str()} | {"class_type": str()}:
            return Named("")
        case dict() if record:
            return {key: _value(each, depth + 1) for key, each in record.items()}
    return Named("")


def _number(value: Any) -> Any:
    """Tools that rewrite JSON spell NaN and the infinities as text, and 2.0 as 2."""
    with contextlib.suppress(ValueError, OverflowError):
        return float(value)
    raise ValueError(f"expected a number, got {reprlib.repr(value)}.")


def _are_sizes(sizes: Sequence[Any]) -> bool:
    return len(sizes) <= _MAX_RANK and all(type(x) is int and 0 <= x < 2**63 for x in sizes)


def _tensor(record: Mapping[str, Any]) -> Recorded:
    if not _are_sizes(record["shape"]) or math.prod(filter(None, record["shape"])) > _MAX_ELEMENTS:
        raise ValueError(f"expected a shape, got {reprlib.repr(record['shape'])}.")
    if (file := record.get("data_name")) == "-1":  # How older versions say that there is none.
        file = None
    if file is not None and not (isinstance(file, str) and re.fullmatch(r"[^/\\\0]+", file)):
        raise ValueError(f"expected the name of a file in {_TENSORS}, got {reprlib.repr(file)}.")
    statistics = {
        key: _number(value) if isinstance(value, str) and key != "md5" else value
        for key in _STATISTICS
        if isinstance(value := record.get(key), str | int | float)
    }
    dtype = record["dtype"].removeprefix("torch.")
    return Recorded(dtype, tuple(record["shape"]), statistics, file)
