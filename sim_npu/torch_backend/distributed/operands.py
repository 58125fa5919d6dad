"""What HCCL asks of a collective's tensors and options."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from sim_npu.torch_backend.calls.bridge import is_nz
from sim_npu.torch_backend.distributed import checks
from sim_npu.torch_backend.distributed.moves import Reduction
from sim_npu.torch_backend.tensors import memory

_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)
_SCATTERED = (*_INTEGERS, torch.float16, torch.bfloat16, torch.float32)
_REDUCED = (*_SCATTERED, torch.bool, torch.uint8)
_MOVED = (*_REDUCED, torch.float64, torch.uint16, torch.uint32, torch.uint64)
_DTYPES = {"all_reduce": _REDUCED, "reduce": _REDUCED, "reduce_scatter": _SCATTERED}
_DTYPES |= {"HcclAllReduce": _SCATTERED}  # It is torch_npu that casts the others.


def check(call: str, dense: Sequence[torch.Tensor], copied: Iterable[torch.Tensor] = ()) -> None:
    """The `copied` tensors may be strided."""
    tensors = [*dense, *copied]
    if not all(memory.on_npu(x) and x.layout == torch.strided for x in tensors):
        raise checks.DEVICE.error(f"{call}: Tensors must be NPU and dense")
    if not all(x.is_contiguous() for x in dense):
        raise checks.STRIDED.error(f"{call}: Tensors must be contiguous")
    if (dtype := tensors[0].dtype) not in _DTYPES.get(call.removesuffix("_tensor"), _MOVED):
        raise checks.DTYPE.error(f"{call}: Unsupported data type {dtype}")
    if other := next((x.dtype for x in tensors if x.dtype != dtype), None):
        raise checks.SIZE.error(f"{call}: expected one dtype, got {dtype} and {other}")
    if any(is_nz(x) and x.storage_offset() for x in tensors):
        raise checks.NZ_OFFSET.error(f"{call}: an NZ tensor has a storage offset")


def check_list(call: str, tensors: Iterable[torch.Tensor]) -> None:
    """Its members may be permuted, but have no gaps and no repeats."""
    for index, x in enumerate(tensors):
        if not x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous():
            raise checks.STRIDED.error(
                f"{call}: Tensors must be non-overlapping and dense, but member {index} of the "
                f"list has shape {list(x.shape)} with strides {list(x.stride())}",
                "Give each member memory of its own, or split along the first axis.",
            )


def expect(call: str, what: str, got: int, wanted: int) -> None:
    if got != wanted:
        raise checks.SIZE.error(f"{call}: expected {wanted} {what}, got {got}")


def reduction(call: str, options: Any, tensor: torch.Tensor) -> Reduction:
    op = getattr(options, "reduceOp", options or dist.ReduceOp.SUM)
    name, dtype = getattr(op, "op", op).name, tensor.dtype
    lacking = (
        name in ("BAND", "BOR", "BXOR", "UNUSED")
        or (name == "PRODUCT" and dtype in (torch.int16, torch.bfloat16))
        or (name in ("AVG", "PREMUL_SUM") and not dtype.is_floating_point)
    )
    if lacking:
        raise checks.REDUCTION.error(f"{call}: Cannot use ReduceOp.{name} with HCCL on {dtype}")
    factor = op.__getstate__()[1] if name == "PREMUL_SUM" else None
    if isinstance(factor, torch.Tensor):
        factor = factor.detach().view(()) if memory.on_npu(factor) else factor.item()
    return Reduction(name, factor)


def split(call: str, tensor: torch.Tensor, rows: Sequence[int], size: int) -> list[torch.Tensor]:
    """Each rank's rows. Without `rows` they are shared out equally."""
    total = len(tensor) if tensor.ndim else -1
    rows = list(rows) or [total // size] * size
    if len(rows) != size or sum(rows) != total or min(rows) < 0:
        problem = f"the splits {rows} do not share {list(tensor.shape)} out between {size} ranks"
        raise checks.SPLITS.error(f"{call}: {problem}")
    return list(tensor.detach().split(rows))
