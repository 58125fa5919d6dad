"""Running other people's code on the stand-in, as `pytest --sim-npu` and `sim-npu exec` do.

Back ends ask `npu-smi info` whether there is hardware, and mock `torch_npu` if there is none. So a
session answers that question, and notices if the stand-in is replaced all the same.
"""

import contextlib
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sim_npu.device import Chip, Device
from sim_npu.errors import NpuError
from sim_npu.torch_backend import install, state

__all__ = ["Session", "session"]

_NPU_SMI = """\
#!/bin/sh
if [ "$*" != info ]; then
    echo 'npu-smi: the simulated device answers only "npu-smi info".' >&2
    exit 1
fi
printf '%s\\n' {listing}
"""


class Session:
    def __init__(self) -> None:
        self._modules = {
            name: module
            for name, module in sys.modules.copy().items()
            if name.partition(".")[0] == "torch_npu"
        }

    @property
    def device(self) -> Device:
        """The device behind torch now; the code under test may have installed another."""
        return state.device()

    def check(self) -> None:
        """Raises if something has taken the stand-in's place."""
        places = [(name, sys.modules.get(name), ours) for name, ours in self._modules.items()]
        in_torch = getattr(sys.modules.get("torch"), "npu", None)
        for name, found, ours in [*places, ("torch.npu", in_torch, self._modules["torch_npu.npu"])]:
            if found is not ours:
                raise NpuError(
                    f"{name} was replaced by {found!r}, so its calls do not reach the simulated "
                    "device. Mock it only where `npu-smi info` fails."
                )


@contextlib.contextmanager
def session(device: Device) -> Iterator[Session]:
    """Installs the stand-in for good, and puts an `npu-smi` on the PATH for the block."""
    install(device)
    with tempfile.TemporaryDirectory(prefix="sim-npu-") as folder:
        program = Path(folder, "npu-smi")
        program.write_text(_NPU_SMI.format(listing=shlex.quote(_listing(device.chip))))
        program.chmod(0o700)
        before = os.environ.get("PATH")
        os.environ["PATH"] = os.pathsep.join([folder, before or os.defpath])
        try:
            yield Session()
        finally:
            if before is None:
                os.environ.pop("PATH", None)
            else:
                os.environ["PATH"] = before


def _listing(chip: Chip) -> str:
    rows = [
        ("NPU", "Name", "Health", "HBM (MB)"),
        ("0", chip.name.removeprefix("Ascend"), "OK", str(chip.memory_bytes >> 20)),
    ]
    table = ("| {:<4}{:<12}| {:<7}| {:<9}|".format(*row) for row in rows)
    return "\n".join(["npu-smi: a device simulated by sim-npu", *table])
