"""`--plot`, for every command that draws: checked before the work, and written atomically."""

import importlib.util
from pathlib import Path
from typing import Any

from absl import app

from sim_npu._atomic import check_writable, write_atomically

_FORMATS = (".png", ".svg", ".pdf")


def plot_path(value: str | None) -> Path | None:
    """The flag's path, once it is clear that a plot can be written there."""
    if value is None:
        return None
    path = Path(value).expanduser()
    if path.suffix.lower() not in _FORMATS:
        raise app.UsageError(f"--plot takes a file ending in {', '.join(_FORMATS)}, got {value!r}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise app.UsageError("--plot needs matplotlib: pip install matplotlib, or the plot extra.")
    check_writable(path)
    return path


def new_figure(width: float, height: float) -> Any:
    """A figure that needs no display, in inches."""
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=110, layout="constrained")


def save(figure: Any, path: Path) -> None:
    with write_atomically(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())
