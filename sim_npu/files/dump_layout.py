"""The folders of a dump: `<device>_<process>/<run>/<n>_<operation>/{before,after}/*.bin`.

A graph's folder holds one such folder for each node, and an operator's one for each kernel.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

PARAM_FILE = "op_param.json"

_STAGES = ("before", "after")
_PROCESS = re.compile(r"[0-9]+_[0-9]+")
_NUMBERED = re.compile(r"[0-9]+_(?![0-9]+$)(.+)")
_TENSOR = re.compile(r"(in|out)tensor([0-9]{1,6})(_.*)?\.bin")
_MAX_DEPTH = 32


@dataclass(frozen=True)
class OperationFolder:
    """One launch of one operator. Tensor files go by slot index, which may have gaps."""

    path: Path
    label: str
    """The path from the process's folder down, or from as near to it as there is."""
    name: str
    root: Path
    """The folder that no link or reference may leave."""
    inputs_before: Mapping[int, Path]
    inputs_after: Mapping[int, Path]
    outputs: Mapping[int, Path]
    param_file: Path | None


def confine(path: Path, root: Path) -> Path:
    """`path`, unless a symbolic link takes it out of `root`."""
    if not Path(os.path.realpath(path)).is_relative_to(root):
        raise ValueError(
            f"{path}: a link leads out of the dump folder {root}. Put the file itself there."
        )
    return path


def dump_folder(file: Path) -> Path:
    """The dump that a tensor file belongs to, as far as the names of its folders tell."""
    stage = Path(os.path.realpath(file.parent))
    if stage.name not in _STAGES:
        return Path(os.path.realpath(file)).parent
    return _process_folder(stage.parent) or stage.parent


def _process_folder(folder: Path) -> Path | None:
    """The process's folder, if `folder` is that, one of its runs or an operation in one."""
    while _NUMBERED.fullmatch(folder.name):
        folder = folder.parent
    if folder.name.isdecimal():
        folder = folder.parent
    return folder if _PROCESS.fullmatch(folder.name) else None


def find_operations(folder: str | Path) -> list[OperationFolder]:
    """The operators at or below any level of a dump, in launch order, with graphs opened up."""
    top = Path(os.path.realpath(folder))
    if not top.is_dir():
        raise ValueError(f"{folder}: expected a dump's folder. `sim-npu inspect` shows one file.")
    top = top.parent if top.name in _STAGES else top
    process = _process_folder(top)
    root = process or top
    base = root.parent if process or _is_operation(top) else top
    found = [_describe(path, base, root) for path in _leaves(top, root, {top}, 0)]
    if not found:
        raise ValueError(
            f"{folder}: expected folders such as 0_MultiLatentAttentionOperation, each with "
            "before/ or after/, or msProbe's step0/rank0/dump.json, and found none."
        )
    return found


def _name(folder: Path) -> str:
    numbered = _NUMBERED.fullmatch(folder.name)
    return (numbered[1] if numbered else folder.name).partition("_")[0]


def _is_operation(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in (*_STAGES, PARAM_FILE))


def _is_kernel(folder: Path) -> bool:
    """Only names tell a kernel from a graph's node."""
    name = _name(folder)
    return name.endswith(("Kernel", "Tactic")) or (
        _name(folder.parent).endswith("Operation") and not name.endswith("Operation")
    )


def by_number(path: Path) -> list[str | int]:
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _leaves(folder: Path, root: Path, seen: set[Path], depth: int) -> Iterator[Path]:
    if depth > _MAX_DEPTH:
        raise ValueError(f"{folder}: expected folders at most {_MAX_DEPTH} deep.")
    nodes: list[Path] = []
    for child in sorted(folder.iterdir(), key=by_number):
        if child.name in _STAGES or child.name.startswith(".") or not child.is_dir():
            continue
        if (real := confine(child, root).resolve()) not in seen:
            seen.add(real)
            below = _leaves(child, root, seen, depth + 1)
            nodes += (leaf for leaf in below if leaf != child or not _is_kernel(child))
    yield from nodes or [folder] * _is_operation(folder)


def _describe(path: Path, base: Path, root: Path) -> OperationFolder:
    def tensors(stage: str, side: str) -> dict[int, Path]:
        folder = confine(path / stage, root)
        files: dict[int, Path] = {}
        for file in sorted(folder.iterdir()) if folder.is_dir() else ():
            if (match := _TENSOR.fullmatch(file.name)) and match[1] == side:
                if (other := files.setdefault(int(match[2]), file)) is not file:
                    raise ValueError(f"{file}: {other.name} has the same number. Remove one.")
                confine(file, root)
        return files

    param_file = confine(path / PARAM_FILE, root)
    return OperationFolder(
        path,
        path.relative_to(base).as_posix(),
        _name(path),
        root,
        tensors("before", "in"),
        tensors("after", "in"),
        tensors("after", "out"),
        param_file if param_file.is_file() else None,
    )
