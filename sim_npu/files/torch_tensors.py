"""Tensors that `torch.save` wrote, here or on a device. No code in a file is ever run."""

import importlib
import re
import warnings
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import ml_dtypes  # noqa: F401 (it teaches NumPy the names of bfloat16 and float8)
import numpy as np

from sim_npu.files.tensors import refuse_special

if TYPE_CHECKING:
    import torch

_REBUILDER = "torch_npu.utils.storage._rebuild_npu_tensor"
"""What the file of a tensor that was on an NPU names."""
_MAX_PICKLE = 1 << 24
_SLACK = 1 << 24
"""How many bytes a file may stand for, beyond its own size."""


class Saved(NamedTuple):
    tensor: "torch.Tensor"
    """On the CPU."""
    was_on_host: bool


def require_torch(path: object) -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError:
        raise ValueError(
            f"{path}: reading PyTorch's tensors needs PyTorch. Run `pip install 'sim-npu[torch]'`."
        ) from None


def _check_archive(path: Path) -> None:
    """`torch.save` compresses nothing, so a file that would swell is not one of its own."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        raise ValueError(
            f"{path}: not a file of torch.save's. It is cut short or in another format; copy it "
            "again."
        ) from None
    pickled = sum(each.file_size for each in members if each.filename.endswith(".pkl"))
    total = sum(each.file_size for each in members)
    if pickled > _MAX_PICKLE or total > path.stat().st_size + _SLACK:
        raise ValueError(f"{path}: it unpacks to {total:,} bytes. Save it again with torch.save.")


def load_saved(path: Path) -> dict[str, Saved]:
    """A file's one tensor, under the name "", or its dictionary of tensors."""
    torch = require_torch(path)
    refuse_special(path)
    _check_archive(path)
    devices: set[str] = set()

    def keep(storage: Any, device: str) -> Any:
        devices.add(device)
        return storage

    def rebuild(storage: Any, offset: int, shape: Any, strides: Any, *_: Any) -> Any:
        devices.add("npu")
        whole = torch.empty(0, dtype=storage.dtype).set_(storage)
        return whole.as_strided(shape, strides, offset)

    try:
        with warnings.catch_warnings(), torch.serialization.safe_globals([(rebuild, _REBUILDER)]):
            warnings.simplefilter("ignore")
            loaded = torch.load(path, keep, weights_only=True)
    except Exception as error:  # A damaged pickle can raise anything.
        if named := re.search(r"GLOBAL ([\w.]{1,200})", str(error)):
            raise ValueError(
                f"{path}: loading it would run {named[1]}, and is refused. Save plain tensors."
            ) from None
        raise ValueError(f"{path}: not a readable file of tensors. Copy it again.") from None
    tensors = loaded if isinstance(loaded, dict) else {"": loaded}
    for name, each in tensors.items():
        is_plain = isinstance(name, str | int) and isinstance(each, torch.Tensor) and each.is_cpu
        if not is_plain or each.layout != torch.strided or each.is_quantized or each.is_nested:
            raise ValueError(f"{path}: expected a dense tensor, or a dictionary of them.")
        if each.nbytes > path.stat().st_size + _SLACK:
            raise ValueError(
                f"{path}: a tensor of shape {list(each.shape)} is far larger than its file. Save "
                "it contiguous."
            )
    return {str(name): Saved(x.detach(), devices <= {"cpu"}) for name, x in tensors.items()}


def load_one(path: Path) -> Saved:
    if (one := load_saved(path).get("")) is None:
        raise ValueError(f"{path}: expected one tensor, got a dictionary. Dump it again.")
    return one


def as_array(tensor: "torch.Tensor") -> np.ndarray:
    """A CPU tensor's values, or its bytes if NumPy has no such type."""
    import torch

    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
    try:
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    except TypeError:
        dtype = np.dtype(f"u{tensor.itemsize}")
    return data.view(dtype).reshape(tensor.shape)
