"""Running other people's code on the stand-in, as `pytest --sim-npu` and `sim-npu exec` do.

Back ends ask `npu-smi info` whether there is hardware, and mock `torch_npu` if there is none. So a
session answers that question, and notices if the stand-in is replaced all the same.
"""

import contextlib
import sys
from collections.abc import Iterator

from sim_npu._config import DeviceConfig
from sim_npu.device import Device
from sim_npu.errors import NpuError
from sim_npu.torch_backend import install, state
from sim_npu.torch_backend.processes.children import Children, children


class Session:
    def __init__(self, children: Children) -> None:
        self.children = children
        self._modules = {
            name: module
            for name, module in sys.modules.copy().items()
            if name.partition(".")[0] == "torch_npu"
        }

    @property
    def device(self) -> Device:
        """The device behind torch now; the code under test may have installed another."""
        return state.first()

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
def session(device: Device | DeviceConfig) -> Iterator[Session]:
    """Installs the stand-in for good. Processes started in the block get it too, and `npu-smi`."""
    config = DeviceConfig.of(device) if isinstance(device, Device) else device
    with children(config) as below:
        install(device if isinstance(device, Device) else config.create(), devices=config.devices)
        yield Session(below)
