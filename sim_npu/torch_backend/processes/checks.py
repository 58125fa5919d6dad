"""What keeps a run from being judged. `explain` reads this, so it needs no torch."""

from sim_npu.errors import Check
from sim_npu.verdict import reporter

LOST = Check(
    "run.lost-records",
    "error",
    "A process could not write to the run's temporary folder, or that was removed.",
    "Make room there, or set TMPDIR to another folder.",
)
NO_STAND_IN = Check(
    "run.no-stand-in",
    "error",
    "A process has imported PyTorch, and the stand-in could not be installed in it.",
    "Mend that cause, or start the process with python -E if it needs no device.",
)


def not_installed(error: Exception) -> None:
    problem = f"The stand-in could not be installed: {type(error).__name__}: {error}"
    reporter.tell(NO_STAND_IN.finding(problem.rstrip(".")), raised=True)
