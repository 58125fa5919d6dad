"""`--plugin`: modules that register operators of their own, for any sub-command."""

import importlib
import sys
from pathlib import Path

from absl import app, flags


def define_flags(values: flags.FlagValues) -> None:
    text = "A module, or a .py file, that registers operators; repeatable."
    flags.DEFINE_multi_string("plugin", [], text, flag_values=values)


def load(plugin: str) -> None:
    """A module is also looked for in the current directory, as `python -m` would."""
    folder, name = Path.cwd(), plugin
    if plugin.endswith(".py"):
        path = Path(plugin).expanduser().resolve(strict=True)
        folder, name = path.parent, path.stem
    sys.path.insert(0, str(folder))
    try:
        importlib.import_module(name)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise app.UsageError(f"--plugin={plugin} failed to load: {problem}") from error
    finally:
        sys.path.remove(str(folder))
