"""Command lines, flag files and presets, parsed into a sub-command's `FlagValues`.

Flag files are absl's: one flag a line, and `#` or `//` before a comment line. They are read here
because absl assumes the locale's encoding, cannot name the line at fault and forgets the order.
"""

import difflib
import itertools
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from absl import app, flags

from sim_npu.files.text import read_text


class Setting(NamedTuple):
    """One use of a flag."""

    name: str
    value: Any
    file: Path | None
    """The flag file that it came from, if any."""


@dataclass(frozen=True)
class Arguments:
    values: flags.FlagValues
    """Each flag's last value."""
    operands: tuple[str, ...]
    settings: tuple[Setting, ...]
    """Every use of a flag, in order, with flag files expanded in place."""

    def given(self, *names: str) -> bool:
        return any(setting.name in names for setting in self.settings)

    def by_precedence(self, *names: str) -> Iterator[Setting]:
        """The uses of flags that set the same thing, weakest first.

        Later flags beat an earlier flag file. Among neighbours, the order of `names` decides.
        """
        for _, neighbours in itertools.groupby(self.settings, lambda setting: setting.file):
            wanted = (setting for setting in neighbours if setting.name in names)
            yield from sorted(wanted, key=lambda setting: names.index(setting.name))


def presets() -> dict[str, Path]:
    """The flag files that ship with the package, by name."""
    folder = Path(str(resources.files("sim_npu.configs")))
    return {path.stem: path for path in sorted(folder.glob("*.flags"))}


def parse(values: flags.FlagValues, argv: Sequence[str], *, flags_first: bool = False) -> Arguments:
    """Parses `argv` into `values`. If they define `--preset`, it names a shipped flag file.

    With `flags_first`, every word after the first operand is an operand too, and `-m` is one.
    """
    values.mark_as_parsed()
    parser = _Parser(values, flags_first)
    parser.read((("", word) for word in argv), ())
    return Arguments(values, tuple(parser.operands), tuple(parser.settings))


class _Parser:
    def __init__(self, values: flags.FlagValues, flags_first: bool) -> None:
        self.values = values
        self.flags_first = flags_first
        self.operands: list[str] = []
        self.settings: list[Setting] = []

    def read(self, words: Iterable[tuple[str, str]], files: tuple[Path, ...]) -> None:
        """Takes `(place, word)` pairs. `files` are the flag files being read, outermost first."""
        words = iter(words)
        for place, word in words:
            is_flag = word.startswith("-") and word.strip("-")
            if self.flags_first and word == "-m":
                is_flag = False
            if files and not is_flag:
                raise app.UsageError(f"{place}expected --flag=value, got {word[:80]!r}.")
            if word == "--":
                self.operands += (operand for _, operand in words)
            elif not is_flag:
                self.operands.append(word)
                if self.flags_first:
                    self.operands += (operand for _, operand in words)
            else:
                try:
                    self._flag(word, words, files)
                except (flags.Error, app.UsageError) as error:
                    raise app.UsageError(f"{place}{error}") from None

    def _flag(self, word: str, rest: Iterator[tuple[str, str]], files: tuple[Path, ...]) -> None:
        spelling, has_value, text = word.lstrip("-").partition("=")
        name = spelling.replace("-", "_")
        if not has_value and name.startswith("no") and self._is_boolean(name[2:]):
            name, has_value, text = name[2:], "=", "false"
        if name != "flagfile" and name not in self.values:
            raise app.UsageError(self._unknown(spelling))
        if not has_value:
            text = "true" if self._is_boolean(name) else next(rest, ("", "--"))[1]
            if text.startswith("--"):
                raise app.UsageError(f"--{name} needs a value, as in --{name}=VALUE.")
        if name == "flagfile":
            self._include(Path(text).expanduser(), files)
            return
        flag = self.values[name]
        flag.parse(text)
        self.settings.append(Setting(flag.name, flag.value, files[-1] if files else None))
        if name == "preset":
            if text not in presets():
                known = ", ".join(presets())
                raise app.UsageError(f"Unknown preset {text!r}. Use one of: {known}.")
            self._include(presets()[text], files)

    def _is_boolean(self, name: str) -> bool:
        return name in self.values and self.values[name].boolean

    def _unknown(self, name: str) -> str:
        if len(name.split()) > 1:
            return f"Expected --flag=value with no spaces round the =, got {'--' + name[:80]!r}."
        close = difflib.get_close_matches(name, [*self.values, "flagfile"], n=1)
        hint = f"Did you mean --{close[0]}?" if close else "--help lists the flags."
        return f"Unknown flag --{name[:80]}. {hint}"

    def _include(self, path: Path, files: tuple[Path, ...]) -> None:
        lines = enumerate(map(str.strip, read_text(path).split("\n")), start=1)
        if path.resolve() in files:
            raise app.UsageError(f"{path} includes itself.")
        words = (
            (f"{path}, line {number}: ", line)
            for number, line in lines
            if line and not line.startswith(("#", "//"))
        )
        self.read(words, (*files, path.resolve()))


def describe(values: flags.FlagValues) -> str:
    """The flags as `--help` lists them: the command's own first, in the order of definition."""
    unique = list({values[name].name: values[name] for name in values}.values())
    rows = []
    for flag in sorted(unique, key=lambda flag: flag.name in ("json", "debug", "help")):
        name = f"[no]{flag.name}" if flag.boolean and flag.default else flag.name
        text = flag.help.partition(";\n    repeat this option")[0]  # absl appends that to ours.
        default = ",".join(flag.default) if isinstance(flag.default, list) else flag.default
        shown = default not in (None, "") and not flag.boolean
        rows.append((name, f"{text} (default: {default})" if shown else text))
    rows.append(("flagfile", "Read more flags from this file, one a line."))
    column = max(len(name) for name, _ in rows) + len("  --  ")
    wrap = partial(textwrap.fill, width=100, subsequent_indent=" " * column)
    return "Flags:\n" + "\n".join(
        wrap(text, initial_indent=f"  --{name}".ljust(column)) for name, text in rows
    )
