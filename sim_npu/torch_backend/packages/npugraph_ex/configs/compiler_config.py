from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any


class CompilerConfig(SimpleNamespace):
    """Options choose between ways of running a graph that all give the same results here."""


def _process_kwargs_options(config: CompilerConfig, kwargs: Mapping[str, Any]) -> None:
    vars(config).update(kwargs.get("options", {}))
