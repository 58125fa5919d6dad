"""`--accept`, for the commands that give each of many items a verdict."""

from collections.abc import Sequence

from absl import app, flags


def define_flags(values: flags.FlagValues, verdicts: Sequence[str]) -> None:
    text = f"Verdicts that do not fail the run, out of: {', '.join(verdicts)}."
    flags.DEFINE_list("accept", [], text, flag_values=values)


def from_flags(values: flags.FlagValues, verdicts: Sequence[str]) -> frozenset[str]:
    if unknown := [word for word in values.accept if word not in verdicts]:
        raise app.UsageError(f"--accept takes {', '.join(verdicts)}, got {unknown[0][:80]!r}.")
    return frozenset(values.accept)
