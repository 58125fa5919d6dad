"""What a question is, and what questions are written with."""

from __future__ import annotations

import contextlib
import importlib
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Sequence


class Lazy:
    """A module that is imported when it is first used, which is in a question's own process."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._name), name)


torch, torch_npu, dist = Lazy("torch"), Lazy("torch_npu"), Lazy("torch.distributed")
NAN = float("nan")
CONTROL_FAILED = "its ordinary form failed"


@dataclass(frozen=True)
class Question:
    """Saved answers go by its name, so one whose code or meaning changes must get a new name."""

    ask: Callable[[], Any]
    """Gives numbers, fixed words, and lists and dictionaries of them."""
    rule: str
    """A name that `sim-npu explain` knows, or else a page of the manual and words on it."""
    within: float = 0
    """By how much two numbers may differ."""
    harmless: Any = None
    """Where sim-npu reports a hazard, the answer which would show that there is none."""
    refusable: bool = False
    """Whether a refusal is one of the ways in which that hazard shows."""
    risky: bool = False
    """Whether it may hang or fault a device."""
    devices: int = 1

    @property
    def claim(self) -> str:
        """What sim-npu takes to be so: the first paragraph of the function's docstring."""
        return " ".join((self.ask.__doc__ or "").partition("\n\n")[0].split())


QUESTIONS: dict[str, Question] = {}


def question(rule: str, **options: Any) -> Callable[[Callable[[], Any]], Callable[[], Any]]:
    def register(ask: Callable[[], Any]) -> Callable[[], Any]:
        QUESTIONS[ask.__name__] = Question(ask, rule, **options)
        return ask

    return register


class NotAsked(Exception):
    """The question cannot be put to this machine."""


@contextlib.contextmanager
def control() -> Iterator[None]:
    """The ordinary form of a call. If that fails, a refusal of the doubtful one proves nothing."""
    try:
        yield
        torch.npu.synchronize()
    except Exception as error:
        raise NotAsked(f"{CONTROL_FAILED}: {type(error).__name__}: {error}") from error


def tensor(values: Any, dtype: str = "float16") -> Any:
    return torch.tensor(values, dtype=getattr(torch, dtype)).npu()


def full(shape: Sequence[int], value: float, dtype: str = "float16") -> Any:
    return torch.full(shape, value, dtype=getattr(torch, dtype)).npu()


def zeros(*shape: int, dtype: str = "float16") -> Any:
    return full(shape, 0, dtype)


def ones(*shape: int, dtype: str = "float16") -> Any:
    return full(shape, 1, dtype)


def ramp(rows: int, width: int) -> Any:
    """`[rows, 1, width]`, in which row i holds i."""
    return torch.arange(rows).half().view(rows, 1, 1).repeat(1, 1, width).npu()


def first(results: Any) -> Any:
    """Some calls give one tensor in one release and several in the next."""
    return results[0] if isinstance(results, (tuple, list)) else results


def written_rows(call: Callable[[], Any]) -> list[Any]:
    """The first element of each row of the result, or "unwritten".

    The memory that the result and the workspace will get is first filled with NaN.
    """
    size = call().numel()
    stains = [torch.full((n,), NAN, dtype=torch.half, device="npu") for n in [size] * 64 + [2**24]]
    addresses = {each.data_ptr() for each in stains}
    torch.npu.synchronize()
    del stains
    result = call()
    rows = result.cpu().flatten(1)[:, 0]
    if result.data_ptr() not in addresses and not rows.isnan().any():
        raise NotAsked("the result did not get the memory that was prepared for it")
    return ["unwritten" if row.isnan() else row.item() for row in rows]
