"""The lists of modules in a compressed-tensors config: names, and expressions after `re:`."""

import math
import re
import reprlib
import time
from collections.abc import Sequence
from typing import Any

import regex

from sim_npu.files.model_config import blaming

_SECONDS = 10
"""Of processor time, for all that one list is ever asked. One match has a tenth of that."""
_LONGEST, _MOST_REPEATS = 1 << 16, 10_000


class Patterns:
    """`regex` is what vLLM matches with, and unlike `re` it can give up."""

    def __init__(self, patterns: Sequence[str], source: str) -> None:
        self._source, self._spent = source, 0.0
        self._names = {text: at for at, text in enumerate(patterns) if not text.startswith("re:")}
        self._compiled = {
            at: self._compile(text[3:]) for at, text in enumerate(patterns) if text[:3] == "re:"
        }

    def first(self, spellings: Sequence[str]) -> int | None:
        """The place in the list of the first pattern that matches one of a module's spellings."""
        named = min((self._names[x] for x in spellings if x in self._names), default=None)
        start = time.thread_time()
        try:
            for at, pattern in self._compiled.items():
                if named is not None and named < at:
                    break
                try:
                    if self._spent + time.thread_time() - start > _SECONDS:
                        raise TimeoutError
                    for spelling in _meant(pattern.pattern, spellings):
                        if pattern.match(spelling, timeout=_SECONDS / 10):
                            return at
                except (TimeoutError, MemoryError):
                    with blaming(self._source):
                        raise _error(pattern.pattern, "takes too long to match") from None
            return named
        finally:
            self._spent += time.thread_time() - start

    def _compile(self, text: str) -> Any:
        """Compiling has no time limit, and writes counted repeats out."""
        counts = (max(int(digits[:9]), 1) for digits in re.findall(r"\{\s*0*(\d+)", text))
        if len(text) > _LONGEST or math.prod(counts) > _MOST_REPEATS:
            raise _error(text, "is too large")
        try:
            return regex.compile(text)
        except (regex.error, RecursionError, OverflowError, ValueError) as error:
            raise _error(text, f"is not valid ({error})") from None


def _error(text: str, problem: str) -> ValueError:
    return ValueError(
        f"the regular expression {reprlib.repr(text)} {problem}. "
        "Write a simpler one, or pass --quantization."
    )


def _meant(pattern: str, spellings: Sequence[str]) -> Sequence[str]:
    """One that says "all but these" would match every spelling that its author never saw.

    So it is asked only about the spelling that has most of its words.
    """
    if "(?!" not in pattern and "(?<!" not in pattern:
        return spellings
    words = set(re.findall(r"[a-z_]\w+", pattern))
    return [max(spellings, key=lambda spelling: len(words.intersection(spelling.split("."))))]
