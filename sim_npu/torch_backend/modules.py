"""Builds `torch_npu` and `torch.npu` in memory, and registers the device with PyTorch."""

import functools
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

import torch

from sim_npu.errors import NpuError, UnsupportedError
from sim_npu.torch_backend import aten, graphs, patches, queries, streams


class UnknownCall(UnsupportedError, AttributeError):
    """An `AttributeError` too, since clients probe with `hasattr`."""


class _Module(ModuleType):
    def __getattr__(self, name: str) -> Any:
        raise UnknownCall(f"{self.__name__}.{name} is not modelled by sim-npu's stand-in.")


def _module(name: str, **members: Any) -> ModuleType:
    module = _Module(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
    vars(module).update(members, __path__=[])
    return module


def _public(module: ModuleType) -> dict[str, Any]:
    """The functions and classes that a module defines."""
    return {
        name: value
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__
    }


def _npu() -> ModuleType:
    members = _public(queries) | _public(streams) | _public(graphs)
    hidden = ("inner", "dispatch", "_Updatable")
    members = {name: value for name, value in members.items() if name not in hidden}
    return _module("torch_npu.npu", **members, config=queries.config)


def _cast_format(input: Any, acl_format: int, customize_dtype: Any = None) -> Any:
    return torch.ops.npu.npu_format_cast(input, acl_format, customize_dtype)


def _fusion_attention(*_: Any, **__: Any) -> Any:
    """`transformers` imports this name with every model, once it has seen an `npu`."""
    raise UnsupportedError(
        "torch_npu.npu_fusion_attention is not modelled by sim-npu's stand-in. In transformers, "
        'choose attn_implementation="eager" or "sdpa".'
    )


@functools.cache
def _build() -> tuple[dict[str, ModuleType], list[torch.library.Library]]:
    if torch._C._get_privateuse1_backend_name() != "privateuseone":
        raise NpuError(
            "Cannot install the stand-in: PyTorch's one slot for an outside device is taken by "
            f"{torch._C._get_privateuse1_backend_name()!r}. If the real torch_npu loads itself, "
            "set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        )
    npu = _npu()
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu", npu)
    libraries = aten.register()
    patches.apply()
    from sim_npu.torch_backend import bridge, calls

    own, atb = (
        {name: getattr(getattr(torch.ops, space), name) for name in bridge.DEFINED[space]}
        for space in ("npu", "atb")
    )
    # The calls that write in place sit on the package itself, and the rest on `atb`.
    own |= {name: op for name, op in atb.items() if name[0] == "_" and "workspace" not in name}
    parts = {
        "npu": npu,
        "atb": _module("torch_npu.atb", **atb),
        "_C": _module(
            "torch_npu._C",
            _NPUTaskGroupHandle=graphs.TaskGroupHandle,
            _weak_ref_tensor=torch.Tensor.detach,
        ),
        "contrib": _module("torch_npu.contrib"),
    }
    package = _module(
        "torch_npu",
        **own | parts | {"npu_format_cast": _cast_format},
        npu_fusion_attention=_fusion_attention,
        Format=calls.formats.Format,
        hifloat8=290,
        float8_e8m0fnu=293,
        float4_e2m1fn_x2=296,
        __version__=torch.__version__.partition("+")[0],
        __sim_npu__=True,
    )
    parts["contrib"].__path__ = [str(__file__).removesuffix("modules.py") + "contrib"]
    return {module.__name__: module for module in (package, *parts.values())}, libraries


def register() -> None:
    sys.modules.update(_build()[0])
