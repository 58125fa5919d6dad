"""Named arrays in `.safetensors` and `.npz` files, and `.npy` files. Nothing is ever unpickled."""

import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # It also teaches NumPy, and so safetensors, the name "bfloat16".
import numpy as np
import safetensors.numpy

from sim_npu._atomic import check_writable, write_atomically

_DAMAGE = (
    safetensors.SafetensorError,
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    RuntimeError,  # An encrypted archive, or an unknown compression.
)


def refuse_special(path: str | Path) -> None:
    """A folder or a pipe. A missing file is left to whatever opens it."""
    if Path(path).exists() and not Path(path).is_file():
        raise ValueError(f"{path}: expected a regular file of tensors.")


def _is_npz(path: str | Path) -> bool:
    suffix = Path(path).suffix.lower()
    if suffix not in (".npz", ".safetensors"):
        raise ValueError(f"{path}: expected a name that ends in .safetensors or .npz.")
    return suffix == ".npz"


def _damaged(path: str | Path, error: Exception) -> ValueError:
    problem = f"{path}: not a readable {Path(path).suffix} file ({error})"
    return ValueError(f"{problem}. It is cut short or in another format; save it again.")


def loaded_bytes(path: str | Path) -> int:
    """About how much memory `load_tensors` needs, found without reading any array."""
    npz = _is_npz(path)
    size = Path(path).stat().st_size
    refuse_special(path)
    if not npz:
        return size
    try:
        with zipfile.ZipFile(path) as archive:
            return sum(member.file_size for member in archive.infolist())
    except _DAMAGE as error:
        raise _damaged(path, error) from None


def load_tensors(path: str | Path) -> dict[str, np.ndarray]:
    """Every array of the file by name, in its stored dtype."""
    loaded_bytes(path)  # Refuses what is not a file of the kind that its name says.
    try:
        return _load_npz(path) if _is_npz(path) else _load_safetensors(path)
    except _DAMAGE as error:
        raise _damaged(path, error) from None


def _load_safetensors(path: str | Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except (AttributeError, TypeError) as error:
        raise ValueError(f"{path}: holds a dtype that NumPy cannot read ({error}).") from None


def _load_npz(path: str | Path) -> dict[str, np.ndarray]:
    arrays = {}
    with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        for name in archive.files:
            try:
                array = archive[name]
            except ValueError as error:
                raise ValueError(
                    f"{path}: cannot read {name!r} ({error}). Save plain numeric arrays."
                ) from None
            if not isinstance(array, np.ndarray) or array.dtype.kind not in "biufcV":
                raise ValueError(f"{path}: {name!r} is not a numeric array. Leave it out.")
            if array.dtype.kind == "V":
                raise ValueError(
                    f"{path}: {name!r} holds untyped {array.dtype.itemsize}-byte items, which is "
                    "what .npz makes of bfloat16. Save with safetensors.numpy.save_file instead."
                )
            arrays[name] = array
    return arrays


def load_npy(path: str | Path) -> np.ndarray:
    """In C's order and this machine's. Untyped 2-byte items are what NumPy makes of bfloat16."""
    refuse_special(path)
    try:
        with np.errstate(over="ignore"):  # A map, since that checks the size before reading.
            array = np.lib.format.open_memmap(path, "r")
    except (ValueError, OverflowError, TypeError, SyntaxError, tokenize.TokenError) as error:
        if "Python objects" in str(error):
            raise ValueError(f"{path}: holds pickled objects. Save a numeric array.") from None
        raise _damaged(path, error) from None
    if array.dtype == np.dtype("V2"):
        return np.array(array, order="C").view(ml_dtypes.bfloat16)
    if array.dtype.kind not in "biufc":
        raise ValueError(
            f"{path}: expected numbers, got items of type {str(array.dtype)[:80]}. Convert them "
            "to float32, or save them with safetensors."
        )
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def check_savable(path: str | Path, dtypes: Mapping[str, np.dtype]) -> None:
    """Refuses now what `save_tensors` would refuse later."""
    if _is_npz(path):
        for name, dtype in dtypes.items():
            if dtype.type.__module__ != "numpy":
                raise ValueError(
                    f"{path}: {name} is {dtype}, which .npz would store as untyped bytes. "
                    f"Write {Path(path).with_suffix('.safetensors')} instead."
                )
    check_writable(path)


def save_tensors(path: str | Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes the arrays atomically, in the format that the suffix names."""
    check_savable(path, {name: array.dtype for name, array in arrays.items()})
    dense: dict[str, Any] = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with write_atomically(path) as file:
        if _is_npz(path):
            np.savez(file, **dense)
        else:
            file.write(safetensors.numpy.save(dense))
