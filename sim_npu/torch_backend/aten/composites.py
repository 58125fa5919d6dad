"""PyTorch's operators that are made of others, where the `npu` needs another recipe or a look."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.aten import fallback, refusals, support
from sim_npu.torch_backend.internals import private, profiling
from sim_npu.torch_backend.tensors import memory
from sim_npu.verdict.callers import caller

aten = torch.ops.aten


def _is_real(tensor: torch.Tensor) -> bool:
    """Not a compiler's placeholder, nor any other subclass that takes over dispatch."""
    return not private.takes_over_dispatch(tensor)


def _argsort(op: Any, keys: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    if memory.on_npu(keys) and _is_real(keys) and keys.dtype in (torch.int32, torch.int64):
        problem = f"argsort at {caller()} sorts {keys.dtype} on the AI CPU"
        backend.device().sanitizer.report([refusals.SLOW_ROUTE.finding(problem)])
    return op.decompose(keys, *args, **kwargs)


def _repeat_interleave(op: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    if memory.on_npu(tensor) and _is_real(tensor):
        support.refuse_dtype("repeat_interleave", tensor.dtype)
    return op.decompose(tensor, *args, **kwargs)


def _can_share_a_handle(op: Any, *pair: torch.Tensor) -> bool:
    """With this `Module.to` moves parameters in place, so ties and optimizers survive."""
    plain = (_is_real(x) and x.layout == torch.strided and not x.is_quantized for x in pair)
    movable = all(plain) and all(x.is_cpu or memory.on_npu(x) for x in pair)
    return movable or op.decompose(*pair)


def _attention(op: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Without gradients or dropout it is one launch, of the CPU's fused kernel."""
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
    tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    drops = len(args) > 4 and args[4] > 0
    if tracked or drops or not all(map(_is_real, tensors)) or private.has_dual_level():
        return op.decompose(*args, **kwargs)
    return fallback.run(op, *args, **kwargs)


def _biased(gates: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """In float32 at least, so that a cell rounds only its results."""
    gates = gates.float() if gates.itemsize < 4 else gates
    return gates if bias is None else gates + bias


def _lstm_cell(op: Any, x: Any, h: Any, cell: Any, x_bias: Any = None, h_bias: Any = None) -> Any:
    """The last result is a workspace, which autograd does not need for these steps."""
    enter, keep, fresh, leave = (_biased(x, x_bias) + _biased(h, h_bias)).chunk(4, 1)
    cell = keep.sigmoid() * cell + enter.sigmoid() * fresh.tanh()
    return (leave.sigmoid() * cell.tanh()).to(x.dtype), cell.to(x.dtype), x.new_empty(0)


def _lstm(op: Any, x: torch.Tensor, *args: Any) -> Any:
    """In half precision it rounds only its results, and not the gates of each step."""
    lists = [each for each in args if isinstance(each, list)]  # The states and the weights.
    if x.itemsize != 2 or any(part.dtype != x.dtype for each in lists for part in each):
        return op.decompose(x, *args)
    wide = [[part.float() for part in each] if isinstance(each, list) else each for each in args]
    return tuple(each.to(x.dtype) for each in op.decompose(x.float(), *wide))


def _gru_cell(op: Any, x: Any, h: Any, hidden: Any, x_bias: Any = None, h_bias: Any = None) -> Any:
    ins, olds = _biased(x, x_bias).chunk(3, 1), _biased(h, h_bias).chunk(3, 1)
    reset, keep = ((ins[gate] + olds[gate]).sigmoid() for gate in (0, 1))
    fresh = (ins[2] + reset * olds[2]).tanh()
    return ((hidden - fresh) * keep + fresh).to(x.dtype), x.new_empty(0)


def register() -> torch.library.Library:
    recipes: dict[Any, Callable[..., Any]] = {
        aten.argsort.default: _argsort,
        aten.argsort.stable: _argsort,
        aten.repeat_interleave.self_int: _repeat_interleave,
        aten.repeat_interleave.self_Tensor: _repeat_interleave,
        aten.scaled_dot_product_attention.default: _attention,
        private.shallow_copy_test: _can_share_a_handle,
        aten.lstm.input: _lstm,
        aten.lstm.data: _lstm,
        private.lstm_cell: _lstm_cell,
        private.gru_cell: _gru_cell,
    }
    library = torch.library.Library("aten", "IMPL")
    for op, recipe in recipes.items():
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            library.impl(op, profiling.kernel(partial(private.untraced(recipe), op)), key)
    return library
