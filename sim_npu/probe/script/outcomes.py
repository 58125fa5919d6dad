"""What happens in a question's own process, and the answer that is made of it."""

from __future__ import annotations

import contextlib
import glob
import importlib
import math
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any, Callable, Dict

from sim_npu.probe.script.asking import NotAsked, dist, ones, torch, torch_npu
from sim_npu.probe.script.privacy import scrubbed, without_names

Answer = Dict[str, Any]
"""A `kind`, with a `value` or else a `text`."""
KINDS = "value", "error", "fault", "hang", "crash", "not asked", "undefined", "not modelled"
"""Only sim-npu gives the last two."""
VALUE, ERROR, FAULT, HANG, CRASH, NOT_ASKED, UNDEFINED, NOT_MODELLED = KINDS

MISSING_TYPES = AttributeError, ImportError, TypeError, OSError, MemoryError
MISSING_WORDS = re.compile(
    r"unknown keyword argument|declaration: |match any schema|not in \S*libopapi"
    r"|cannot open shared object|out of memory",
    re.IGNORECASE,
)
"""A release that lacks a call, a keyword or a library, or a device that others have filled."""
FAULT_WORDS = re.compile(
    r"(?<!PID:)(?<!PID: )\b507\d{3}\b|(?:ai|vector) ?core (?:exception|error)", re.IGNORECASE
)
"""The runtime's codes for a kernel that went wrong. Errors also state their process's id."""


def told(kind: str, text: str) -> Answer:
    return {"kind": kind, "text": scrubbed(text)}


def is_simulated() -> bool:
    return "__sim_npu__" in getattr(sys.modules.get("torch_npu"), "__dict__", ())


def failure(error: Exception) -> Answer:
    if isinstance(error, NotAsked):
        return told(NOT_ASKED, str(error))
    text = f"{type(error).__name__}: {error}"
    if is_simulated():
        ours = sys.modules["sim_npu"]
        if isinstance(error, ours.SanitizerError):
            return {"kind": UNDEFINED, "text": error.findings[0].rule}
        if isinstance(error, ours.LaunchError):
            return {"kind": ERROR, "text": error.rule}
        if isinstance(error, ours.UnsupportedError):
            return told(NOT_MODELLED, re.sub(r" at .+?\.py:\d+", "", str(error)))
    if isinstance(error, MISSING_TYPES) or MISSING_WORDS.search(text):
        return told(NOT_ASKED, f"this machine lacks something: {text}")
    return told(FAULT if FAULT_WORDS.search(text) else ERROR, text)


def plain(value: Any) -> Any:
    """As strict JSON holds it, which has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def answer(ask: Callable[[], Any]) -> Answer:
    try:
        return {"kind": VALUE, "value": plain(ask())}
    except Exception as error:
        return failure(error)
    finally:
        if is_simulated():  # Its findings are answers here, and must not fail `sim-npu exec`.
            sys.modules["sim_npu"].torch_backend.install().sanitizer.clear()


def start_device(rank: int, ranks: int, folder: Path) -> None:
    """Shows that the device works. Ranks meet through a file, so that needs no port."""
    importlib.import_module("torch")
    importlib.import_module("torch_npu")
    torch.npu.set_device(rank)
    x = ones(1) + 1
    if ranks > 1:
        meeting = f"file://{folder / 'meeting'}"
        dist.init_process_group("hccl", init_method=meeting, rank=rank, world_size=ranks)
        dist.all_reduce(x)
    if x.item() != 2 * ranks:
        raise RuntimeError("a sum came out wrong")


def version_in(*patterns: str) -> str:
    """From the first of the installation's files that states one."""
    for path in (path for pattern in patterns for path in sorted(glob.glob(pattern))):
        found = re.search(r"(?im)^version=(\S+)", Path(path).read_text(errors="replace"))
        if found:
            return found.group(1)
    raise LookupError


def machine() -> dict[str, Any]:
    """The chip and the versions. One that cannot be had is left out."""
    toolkit = os.environ.get("ASCEND_HOME_PATH", "/usr/local/Ascend/ascend-toolkit/latest")
    sources: list[tuple[str, Callable[[], Any]]] = [
        ("python", platform.python_version),
        ("torch", lambda: torch.__version__),
        ("torch_npu", lambda: torch_npu.__version__),
        ("cann", lambda: torch_npu.utils.get_cann_version()),
        ("cann", lambda: version_in(f"{toolkit}/*/ascend_toolkit_install.info")),
        ("driver", lambda: version_in("/usr/local/Ascend/driver/version.info")),
        ("triton", lambda: importlib.import_module("triton").__version__),
        ("sim_npu", lambda: is_simulated() and sys.modules["sim_npu"].__version__),
    ]
    versions: dict[str, str] = {}
    for name, source in sources:
        with contextlib.suppress(Exception):
            version = source()
            if re.fullmatch(r"[\w.+-]{1,60}", version):
                release, plus, label = version.partition("+")  # A local build may name its maker.
                versions.setdefault(name, release + plus + without_names(label))
    chip, devices = torch.npu.get_device_name(0), torch.npu.device_count()
    return {"chip": chip, "devices": devices, "versions": versions}
