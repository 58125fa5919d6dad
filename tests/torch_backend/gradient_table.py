"""The gradients that docs/calls.md promises, and what `backward()` really does."""

import functools
import re
from pathlib import Path

import torch

import sim_npu as npu
from tests.torch_backend.every_call import sample

tree = torch.utils._pytree

_TITLES = {"torch_npu": "npu", "torch_npu.atb": "atb", "torch.ops._C_ascend": "_C_ascend"}
_TITLES |= {"fla_npu.ops.ascendc": "fla_npu"}
_COPYING = "npu::npu_format_cast_"
"""The overload that takes `src`. The page says that it has no gradient."""


@functools.cache
def table():
    """The arguments in the last column, by call."""
    rows, page = {}, Path(__file__).parents[2] / "docs/calls.md"
    for section in page.read_text().split("\n## ")[1:]:
        title = section.split("`")[1]
        for call, cell in re.findall(r"^\| `(\w+)` \|.*\|(.*)\|$", section, re.MULTILINE):
            rows[f"{_TITLES.get(title, title)}::{call}"] = re.findall(r"`(\w+)`", cell)
    return rows


def listed(name):
    """For an overload."""
    return [] if name == _COPYING else table()[name.partition(".")[0]]


def floats(values):
    return [x for x in tree.tree_leaves(values) if torch.is_tensor(x) and x.is_floating_point()]


def _bytes(x):
    return x.detach().cpu().flatten().view(torch.uint8).numpy().tobytes()


def _reached(output, sources):
    if not output.requires_grad:
        return "constant"
    for _, x in sources:
        x.grad = None
    try:
        output.backward(torch.ones_like(output))
    except npu.UnsupportedError as error:
        return "refused" if "no gradient" in str(error) else str(error)
    return sorted({name for name, x in sources if x.grad is not None})


def outcomes(name):
    """What a backward pass does from each floating-point result, and each argument that changes."""
    op, arguments = sample(name)
    sources = [(key, x) for key, value in arguments.items() for x in floats(value) if x.is_npu]
    if not sources:
        return []
    before = [_bytes(x.requires_grad_()) for _, x in sources]
    count = len(floats(op(**arguments)))
    changed = [x for (_, x), old in zip(sources, before, strict=True) if _bytes(x) != old]
    # Each gets a call of its own, so that one refusal cannot stand in for another.
    return [
        _reached([*floats(op(**arguments)), *changed][at], sources)
        for at in range(count + len(changed))
    ]


def untrue(name):
    """Where the page is wrong about an overload, or nothing."""
    got = outcomes(name)
    if promised := sorted(listed(name)):
        expected = [promised, *["constant"] * (len(got) - 1)]
    else:
        expected = ["refused"] * len(got)
    return {} if got == expected else {"backward": f"expected {expected}, got {got}"}
