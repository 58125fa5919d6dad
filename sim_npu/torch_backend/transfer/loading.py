"""Puts the layer over Mooncake's compiled modules, whenever they are imported."""

import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from sim_npu.torch_backend.transfer import engine, libraries, store

_LAYERS = {"mooncake.engine": engine.cover, "mooncake.store": store.cover}


class _Loader(ExtensionFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        try:
            return super().create_module(spec)
        except ImportError as error:
            if advice := libraries.advice():
                raise ImportError(advice, name=spec.name) from error
            raise

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _LAYERS[self.name](module)


class _Finder:
    def find_spec(self, name: str, path: Any = None, *_: Any, **__: Any) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _LAYERS else None
        if spec is None or not isinstance(spec.loader, ExtensionFileLoader):
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


def install() -> None:
    for name in _LAYERS.keys() & sys.modules.keys():
        if isinstance(getattr(sys.modules[name], "__loader__", None), ExtensionFileLoader):
            _LAYERS[name](sys.modules[name])
    sys.meta_path.insert(0, _Finder())
