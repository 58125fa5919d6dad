"""Launches a generated kernel, and holds all of its memory against the model's.

Run as a module, with `TRITON_INTERPRET=1` and a folder for the sources, it does so for upstream's
interpreter on the CPU.
"""

import importlib.util
import re
import sys
from pathlib import Path

import torch

from . import kernels
from .builder import INPUT


def launch(kernel, folder, device):
    """The memory that the kernel leaves, laid out as the model's is."""
    path = Path(folder, re.sub(r"\W+", "_", kernel.title) + "kernel.py")
    path.write_text(kernel.source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    tensors = {
        name: kernel.memory[dtype][part].to(dtype.stored, copy=True).to(device)
        for name, (dtype, part) in kernel.buffers.items()
    }
    module.kernel[kernel.grid](**tensors, **kernel.scalars)
    memory = {dtype: each.clone() for dtype, each in kernel.memory.items()}
    for name, (dtype, part) in kernel.buffers.items():
        tensor = tensors[name].cpu()
        memory[dtype][part] = tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor
    return memory


def differences(kernel, observed):
    """A line for each wrong output. NaNs are all alike, but the two zeros are not."""
    expected, _ = kernel.model(observed)
    for dtype, want in expected.items():
        got = observed[dtype]
        same = ((got == want) & (got.signbit() == want.signbit())) | (got.isnan() & want.isnan())
        if len(wrong := (~same).nonzero().flatten()):
            at = wrong[:6]
            yield (
                f"{len(wrong)} elements are wrong. At {(at - 2 * INPUT).tolist()}, "
                f"out_{dtype.name} has {got[at].tolist()} and not {want[at].tolist()}."
            )


def compare(kernel, folder, device="npu"):
    try:
        wrong = list(differences(kernel, launch(kernel, folder, device)))
        assert not wrong, "\n".join(wrong)
    except Exception as error:
        error.add_note(kernel.source)
        raise


if __name__ == "__main__":
    for each in kernels.portable():
        compare(each, sys.argv[1], "cpu")
        print(each.title)
    assert "sim_npu" not in sys.modules, "The interpreter must be upstream's own."
