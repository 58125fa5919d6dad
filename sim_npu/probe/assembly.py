"""Joins the modules of `script/` into the one file that a device's owner runs."""

import ast
import inspect
from pathlib import Path
from types import ModuleType

from sim_npu import __version__
from sim_npu.probe.script import asking, outcomes, privacy, processes, questions, runner

PARTS = asking, privacy, outcomes, processes, runner, *questions.FAMILIES
_START = "#!/usr/bin/env python3\n# A probe for a real device, written by sim-npu"


def is_script(path: Path) -> bool:
    """Whether some release wrote this file, or it is empty, so that it may be replaced."""
    with path.open("rb") as file:
        return file.read(len(_START)) in (_START.encode(), b"")


def _split(module: ModuleType) -> tuple[list[ast.Import | ast.ImportFrom], str]:
    """Its imports, and the code that follows them."""
    source = inspect.getsource(module)
    imports = [x for x in ast.parse(source).body if isinstance(x, ast.Import | ast.ImportFrom)]
    return imports, "\n".join(source.splitlines()[imports[-1].end_lineno :]).strip()


def script() -> str:
    whole: set[str] = set()
    named: dict[str, set[str]] = {}
    sections = []
    for module in PARTS:
        imports, code = _split(module)
        for each in imports:
            if isinstance(each, ast.Import):
                whole.add(ast.unparse(each))
            elif each.module and not each.module.startswith("sim_npu."):
                named.setdefault(each.module, set()).update(map(ast.unparse, each.names))
        title = "The command line." if module is runner else module.__doc__
        sections.append(f"# {'-' * 98}\n# {title}\n\n{code}")
    lines = [f"from {x} import {', '.join(sorted(names))}" for x, names in sorted(named.items())]
    future, *rest = lines
    head = f'{_START} {__version__}.\n"""{runner.__doc__}"""'
    head = "\n".join([head, "", future, "", *sorted(whole), *rest])
    return "\n\n\n".join([head, *sections, 'if __name__ == "__main__":\n    sys.exit(main())\n'])
