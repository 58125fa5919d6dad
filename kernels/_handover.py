"""In a clone, this folder would hide the Hugging Face package that is also called `kernels`."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def hand_over() -> None:
    """Makes `import kernels` give that package, which `transformers` needs, if it is installed."""
    clone = Path(__file__).resolve().parents[1]
    elsewhere = [entry for entry in sys.path if Path(entry).resolve() != clone]
    spec = importlib.machinery.PathFinder.find_spec("kernels", elsewhere)
    if spec is None or spec.loader is None:
        return
    for name in [name for name in sys.modules if name.startswith("kernels.")]:
        del sys.modules[name]
    sys.modules["kernels"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
