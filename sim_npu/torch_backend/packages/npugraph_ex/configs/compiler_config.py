from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from sim_npu.torch_backend import absent


class CompilerConfig(SimpleNamespace):
    """Options choose between ways of running a graph that all give the same results here."""


def _process_kwargs_options(config: CompilerConfig, kwargs: Mapping[str, Any]) -> None:
    vars(config).update(kwargs.get("options", {}))


__getattr__ = absent.getter(__name__)
