"""Notices if something takes the stand-in's place.

Back ends ask `npu-smi info` whether there is hardware, and mock `torch_npu` if there is none. A run
answers that question, but some mock it all the same.
"""

import sys

from sim_npu.errors import NpuError


class Watch:
    """Made once the stand-in is installed."""

    def __init__(self) -> None:
        self._modules = {
            name: module
            for name, module in sys.modules.copy().items()
            if name.partition(".")[0] == "torch_npu"
        }

    def check(self) -> None:
        places = [(name, sys.modules.get(name), ours) for name, ours in self._modules.items()]
        in_torch = getattr(sys.modules.get("torch"), "npu", None)
        for name, found, ours in [*places, ("torch.npu", in_torch, self._modules["torch_npu.npu"])]:
            if found is not ours:
                raise NpuError(
                    f"{name} was replaced by {found!r}, so its calls do not reach the simulated "
                    "device. Mock it only where `npu-smi info` fails."
                )
