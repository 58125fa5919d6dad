"""ATB's dumped tensors (`.bin`): `key=value` lines up to `$End=1`, then the raw bytes.

A header is checked against its file before anything is allocated, and before JAX is imported.
"""

import math
import os
import re
import reprlib
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NoReturn

import numpy as np

from sim_npu._atomic import write_atomically
from sim_npu.files.dump_layout import confine, dump_folder

if TYPE_CHECKING:
    from sim_npu.tensor import Tensor, TensorDesc


MAX_FILE_BYTES = 10 << 30
_MAX_ELEMENTS = 256 << 30
_MAX_RANK = 8
_MAX_LINES = 8000
_MAX_LINE_BYTES = 4200  # Room for a key and the longest path.
_MAX_REFERENCES = 8
_STATISTICS = ("max", "min", "mean", "l2norm")


@dataclass(frozen=True)
class Dump:
    """A checked dump file, whose values have not been read yet."""

    desc: "TensorDesc"
    statistics: Mapping[str, float | None]
    """What the dumping tool recorded, if anything; `None` where it wrote `N/A`."""
    source: Path | None
    """The file that holds the values: this one, the one that it refers to, or none."""
    offset: int

    def load(self) -> "Tensor":
        from sim_npu.tensor import Tensor

        if self.source is None:
            return Tensor(self.desc)
        data = np.fromfile(self.source, np.uint8, self.desc.nbytes, offset=self.offset)
        if data.size != self.desc.nbytes:
            _refuse(self.source, "was cut short while it was read. Wait for the dump to finish")
        try:
            return Tensor(self.desc, host=data.view(self.desc.dtype.numpy).reshape(self.desc.shape))
        except ValueError:  # NumPy has no such dtype, so the host array stays bytes.
            return Tensor(self.desc, host=data)


def load_dump(path: str | Path) -> "Tensor":
    """A `.bin` dump as a host tensor. NZ data stays tiled, as it lay on the device.

    A file that holds only a descriptor or statistics gives a tensor whose `has_data` is false.
    A de-duplicated file gives the values of the one that it names, within the same dump.
    """
    return open_dump(path).load()


def open_dump(path: str | Path, *, root: Path | None = None) -> Dump:
    """Checks a dump without reading its values. No link or reference may leave `root`."""
    path = Path(path)
    root = root or dump_folder(path)
    header = holder = _Header(confine(path, root))
    for _ in range(_MAX_REFERENCES):
        if holder.length or "data" not in holder.fields:
            break
        holder = _Header(_referent(holder, root))
    else:
        _refuse(path, f"its data= references go round in a circle, or over {_MAX_REFERENCES} deep")

    from sim_npu.tensor import TensorDesc

    desc = TensorDesc(header.integer("dtype"), header.dims, header.integer("format"))
    if holder.length not in (0, desc.nbytes):
        where = "" if holder is header else f" in {holder.path}"
        _refuse(path, f"expected {desc.nbytes:,} bytes for ({desc}), got {holder.length:,}{where}")
    statistics = {key: _number(header.fields[key]) for key in _STATISTICS if key in header.fields}
    return Dump(desc, statistics, holder.path if holder.length else None, holder.offset)


def save_dump(path: str | Path, tensor: "Tensor") -> None:
    """Writes a device or host tensor atomically. One without memory leaves its descriptor."""
    write_dump(path, tensor, wait=True)


def write_dump(path: str | Path, tensor: "Tensor", *, wait: bool) -> None:
    """`save_dump`. An observer, which runs inside a stream, must not `wait` for the streams."""
    from sim_npu.tensor import Tensor, TensorDesc

    if not isinstance(tensor, Tensor):
        got = type(tensor).__name__
        raise TypeError(f"Expected a Tensor, got {got}. Wrap an array with host_tensor.")
    desc = tensor.desc
    if not desc.shape:
        _refuse(path, "a tensor of rank 0 is empty and has no dump. Reshape a scalar to [1]")
    _dims(path, desc.dims_string)
    size = desc.nbytes if tensor.has_data else 0
    if tensor.has_data and desc.numel and not size:
        _refuse(path, f"ATB gives {desc.dtype} no size. Save its bytes as uint8")
    lines = [
        "$Version=1.0",
        f"$Object.Count={int(size > 0)}",
        f"$Object.Length={size}",
        f"format={desc.format.value}",
        f"dtype={desc.dtype.value}",
        f"dims={desc.dims_string}",
        *([f"$Object.data=0,{size}"] if size else []),
        "$End=1\n",
    ]
    header = "\n".join(lines).encode("ascii")
    if len(header) + size > MAX_FILE_BYTES:
        _refuse(path, f"a dump holds at most 10 GiB, got {size:,} bytes. Save it in parts")
    raw = Tensor(TensorDesc("uint8", (size,)), tensor.buffer, tensor.host)
    with write_atomically(path) as file:
        file.write(header)
        if size:
            file.write((raw.numpy() if wait else np.ascontiguousarray(raw.peek())).data)


def _refuse(path: str | Path, problem: str) -> NoReturn:
    raise ValueError(f"{path}: {problem}.")


class _Header:
    """Read from a file, and checked against its size."""

    def __init__(self, path: Path) -> None:
        self.path, self.offset, self.length, status = path, 0, 0, os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            _refuse(path, "expected a regular file")
        if status.st_size > MAX_FILE_BYTES:
            _refuse(path, f"expected at most 10 GiB, got {status.st_size:,} bytes")
        with open(path, "rb") as file:
            self.fields, start = _read_fields(path, file), file.tell()
        self.dims = _dims(path, self.text("dims"))
        total, present = self.integer("$Object.Length"), status.st_size - start
        if not 0 <= total <= present:
            problem = f"the header promises {total:,} bytes, and {present:,} follow it"
            _refuse(path, f"{problem}. The file is cut short or damaged; copy it again")
        if total or "$Object.data" in self.fields:
            span = re.fullmatch(r"([0-9]{1,19}),([0-9]{1,19})", text := self.text("$Object.data"))
            if not span or int(span[1]) + int(span[2]) > total:
                wanted = f"$Object.data=offset,length within {total:,} bytes"
                _refuse(path, f"expected {wanted}, got {reprlib.repr(text)}")
            self.offset, self.length = start + int(span[1]), int(span[2])

    def text(self, key: str) -> str:
        if key not in self.fields:
            _refuse(self.path, f"the header lacks {key}. It is damaged, or not a tensor dump")
        return self.fields[key]

    def integer(self, key: str) -> int:
        if not re.fullmatch(r"-1|[0-9]{1,19}", text := self.text(key)):
            _refuse(self.path, f"expected {key} to be a whole number, got {reprlib.repr(text)}")
        return int(text)


def _read_fields(path: Path, file: BinaryIO) -> dict[str, str]:
    fields: dict[str, str] = {}
    for number in range(1, _MAX_LINES + 1):
        line = file.readline(_MAX_LINE_BYTES)
        if line.endswith(b"\r\n"):
            _refuse(path, "has CRLF line ends, so it was copied as text. Copy it again as binary")
        if not line.endswith(b"\n") and len(line) < _MAX_LINE_BYTES:
            _refuse(path, "ends before the header's $End. It is cut short, or not a tensor dump")
        if not (pair := re.fullmatch(r"([^=]+)=([^=]+)\n", line.decode(errors="replace"))):
            _refuse(path, f"expected key=value in line {number}, got {line[:40]!r}")
        if pair[1] == "$End":
            return fields
        if pair[1] in fields:
            _refuse(path, f"the header has {reprlib.repr(pair[1])} twice")
        fields[pair[1]] = pair[2]
    _refuse(path, f"expected $End within {_MAX_LINES:,} lines")


def _dims(path: str | Path, text: str) -> tuple[int, ...]:
    parts = text.split(",")
    if len(parts) <= _MAX_RANK and all(re.fullmatch(r"[0-9]{1,12}", part) for part in parts):
        dims = tuple(map(int, parts))
        if math.prod(filter(None, dims)) <= _MAX_ELEMENTS:
            return dims
    limits = f"1 to {_MAX_RANK} whole dims of at most {_MAX_ELEMENTS:,} elements in all"
    _refuse(path, f"expected {limits}, got {reprlib.repr(text)}")


def _referent(header: _Header, root: Path) -> Path:
    """The file that `data=` names: from this file's folder, or else from one above it."""
    name, folder = header.fields["data"], Path(os.path.realpath(header.path)).parent
    if "\0" not in name:
        for base in (folder, *(each for each in folder.parents if each.is_relative_to(root))):
            target = Path(os.path.realpath(base / name))
            if target.is_relative_to(root) and os.path.isfile(target):
                return target
    _refuse(
        header.path,
        f"refers to {name[:200]!r}, which is not a file inside the dump folder {root}. Copy the "
        "whole dump, or dump without de-duplication",
    )


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
