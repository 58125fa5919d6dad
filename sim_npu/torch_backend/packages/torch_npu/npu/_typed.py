"""The typed constructors, such as `torch.npu.IntTensor`, which take what the CPU's take."""

from typing import Any

import torch

from sim_npu.torch_backend.tensors import memory


class _Typed(type):
    dtype: torch.dtype
    on_host: Any

    def __instancecheck__(cls, value: Any) -> bool:
        return memory.on_npu(value) and value.dtype == cls.dtype

    def __repr__(cls) -> str:
        return f"<class '{cls.__name__}'>"

    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        device = torch.device("npu" if device is None else device)
        if device.type != "npu":
            raise RuntimeError(f"{cls.__name__} expects an npu device, got {device}.")
        first = args[0] if len(args) == 1 else None
        if isinstance(first, torch.Tensor):
            if not isinstance(first, cls):
                raise TypeError(f"Expected a {cls.__name__}, got a {first.type()}. Use .to().")
            return first.view_as(first)
        if isinstance(first, torch.UntypedStorage | torch.TypedStorage):
            return torch.empty(0, dtype=cls.dtype, device=first.device).set_(first)
        if isinstance(first, torch.Size) or all(isinstance(each, int) for each in args):
            size = first if isinstance(first, torch.Size) else args or (0,)
            return torch.empty(size, dtype=cls.dtype, device=device)
        return cls.on_host(*args).to(device)


def _typed(name: str) -> Any:
    """`Tensor.type` reads the device from the name of a class."""
    on_host = getattr(torch, name)
    members = {"dtype": on_host.dtype, "layout": torch.strided, "on_host": on_host}
    members |= {"is_npu": True, "is_cuda": False, "is_sparse": False, "__module__": "torch.npu"}
    return _Typed(f"torch.npu.{name}", (), members | {"__qualname__": name})


BFloat16Tensor = _typed("BFloat16Tensor")
BoolTensor = _typed("BoolTensor")
ByteTensor = _typed("ByteTensor")
CharTensor = _typed("CharTensor")
DoubleTensor = _typed("DoubleTensor")
FloatTensor = _typed("FloatTensor")
HalfTensor = _typed("HalfTensor")
IntTensor = _typed("IntTensor")
LongTensor = _typed("LongTensor")
ShortTensor = _typed("ShortTensor")
