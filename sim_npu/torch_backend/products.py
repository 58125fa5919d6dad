"""PyTorch's matrix products, by the quickest route that this CPU has."""

from typing import Any

import torch

NAMES = ("aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm", "aten::_int_mm")
_SLOW = (torch.float16, torch.bfloat16)


def multiply(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Half precision goes by way of float32, which on most CPUs is tens of times faster."""
    options, dtype = dict(kwargs), args[0].dtype
    out = options.pop("out", None)
    alike = all(getattr(x, "dtype", None) == dtype for x in (*args, *[out] * (out is not None)))
    if not alike or dtype not in _SLOW or args[-2].shape[-2:-1] <= (1,):
        return op(*args, **kwargs)
    result = op.overloadpacket(*(x.float() for x in args), **options)
    return result.to(dtype) if out is None else out.resize_(result.shape).copy_(result)
