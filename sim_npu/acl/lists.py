"""ACL's questions about whole lists. `None` is a null pointer, and `count` defaults to all."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from sim_npu.acl.arguments import DataBuffer, Placement, TensorDesc
from sim_npu.acl.refusals import GROUP_ORDER
from sim_npu.errors import AclStatus

Descs = Sequence[TensorDesc | None] | None
Buffers = Sequence[DataBuffer | None] | None

INVALID = AclStatus.ACL_ERROR_INVALID_PARAM


def all_descs_empty(descs: Sequence[TensorDesc]) -> bool:
    """Whether there are descriptors and each has a dim of 0. Such outputs skip a launch."""
    return bool(descs) and all(desc.is_empty for desc in descs)


def all_buffers_empty(buffers: Sequence[DataBuffer]) -> bool:
    """Whether there are buffers and each has length 0. Such outputs skip a launch by handle."""
    return bool(buffers) and all(buffer.length == 0 for buffer in buffers)


def _check(entries: Sequence[Any] | None, count: int | None, holds: Callable) -> AclStatus:
    complete = entries is not None and len(entries) >= (count or 0)
    passes = count == 0 or (complete and all(x and holds(x) for x in (entries or ())[:count]))
    return AclStatus.ACL_SUCCESS if passes else INVALID


def check_buffers(buffers: Buffers, count: int | None = None) -> AclStatus:
    """Fails for a null list, a null entry, or a null address with a length. Count 0 passes."""
    return _check(buffers, count, lambda buffer: buffer.address or not buffer.length)


def check_host_tensors(descs: Descs, count: int | None = None) -> AclStatus:
    """Fails for a null list, or a tensor on the host that is not constant. Count 0 passes."""
    return _check(descs, count, lambda desc: desc.constant or desc.placement is Placement.DEVICE)


def variadic_groups(descs: Sequence[TensorDesc]) -> tuple[list[int], list[int]]:
    """The first and the last index, inclusive, of each run of inputs that share a group name.

    Raises:
        LaunchError: a name comes back after its run has ended.
    """
    runs: dict[str, list[int]] = {}
    for group, members in itertools.groupby(range(len(descs)), lambda at: descs[at].group):
        indices = list(members)
        if group in runs:
            raise GROUP_ORDER.error(
                f"Expected the inputs of group {group!r} side by side, but it ends at input "
                f"{runs[group][-1]} and comes back at {indices[0]}"
            )
        if group:
            runs[group] = indices
    return [run[0] for run in runs.values()], [run[-1] for run in runs.values()]
