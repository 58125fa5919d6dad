"""What a run allows: from its flags, and from `[tool.sim-npu]` in `pyproject.toml`."""

import difflib
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path

from sim_npu.files.text import read_text
from sim_npu.verdict.allow import ANY_UNSUPPORTED, CALL, Allowance

ALLOW_HELP = (
    "Accept a known finding or unsupported name, everywhere or in the files that match; repeatable."
)


def gather(given: Iterable[str], folder: Path) -> list[Allowance]:
    """`given` on a command line in `folder`. Raises `ValueError` for what is not `RULE[@GLOB]`."""
    return [*(_parse(each, Path.cwd()) for each in given), *_configured(folder)]


def _parse(text: str, folder: Path) -> Allowance:
    rule, at, glob = (part.strip() for part in text.partition("@"))
    if not rule or (at and not glob):
        raise ValueError(f"Expected RULE or RULE@GLOB to allow, got {text[:80]!r}.")
    return Allowance(rule, glob, str(folder))


def _configured(start: Path) -> Iterator[Allowance]:
    """From the nearest file, upwards, that has the table."""
    for path in (folder / "pyproject.toml" for folder in (start, *start.parents)):
        text = read_text(path) if path.is_file() else ""
        try:
            table = tomllib.loads(text).get("tool", {}).get("sim-npu")
            if table is None:
                continue
            allow = table.get("allow", []) if isinstance(table, dict) else None
            is_list = isinstance(allow, list) and all(isinstance(x, str) for x in allow)
            if not is_list or table.keys() - {"allow"}:
                raise ValueError('[tool.sim-npu] takes only allow = ["RULE", "RULE@GLOB", ...].')
            yield from (_parse(each, path.parent) for each in allow or ())
            return
        except (ValueError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path}: {error}") from None


def check(allowances: Iterable[Allowance]) -> None:
    """Raises `ValueError` for a rule that no finding has. Call it once operators are registered."""
    if not (rules := {each.rule for each in allowances} - {ANY_UNSUPPORTED}):
        return
    from sim_npu.catalogue import by_rule_name  # It is slow, and imports JAX.

    known = by_rule_name()
    findings = [name for name, forms in known.items() if forms["checks"]]
    for rule in sorted(rules.difference(findings)):
        if rule in known:
            raise ValueError(f"Cannot allow {rule}: the device itself refuses that. Mend the call.")
        if CALL.fullmatch(rule) and rule.replace("_", ".", 1).replace("_", "-") not in known:
            continue
        close = difflib.get_close_matches(rule[:80], findings, n=1)
        hint = f"Did you mean {close[0]}?" if close else "Give the name that ends its message."
        raise ValueError(f"Cannot allow {rule[:80]!r}: no finding has that name. {hint}")
