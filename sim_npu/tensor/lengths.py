"""The small arrays that attention operators read through host addresses at setup."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from absl import logging

from sim_npu.errors import Finding, LaunchError, Status
from sim_npu.tensor.buffer import reinterpret
from sim_npu.tensor.desc import mki_numel, report
from sim_npu.tensor.tensor import MkiTensor, Tensor

_INT32 = np.dtype(np.int32)
_LONGEST_OVERREAD = 1 << 20


class HostLengths(NamedTuple):
    """Keys and queries per sequence, as read-only int32 copies."""

    context: np.ndarray
    query: np.ndarray


def _read(host: np.ndarray, count: int, name: str, findings: list[Finding] | None) -> np.ndarray:
    if host.nbytes < 4 * count:
        message = (
            f"{name}: the device reads {count} int32 values from a host buffer of {host.nbytes} "
            "bytes, and so runs past its end. Pass one int32 per sequence."
        )
        report(Finding("tensor.host-overread", "error", message), findings)
        count = min(count, _LONGEST_OVERREAD)
    values = reinterpret(host, _INT32, (count,)).copy()
    values.flags.writeable = False
    return values


def host_values(
    tensor: Tensor | MkiTensor, name: str = "tensor", findings: list[Finding] | None = None
) -> np.ndarray:
    """A flat copy of the host buffer as raw int32, whatever the dtype says. Values are unchecked.

    Reading past the buffer raises `SanitizerError`. Given a `findings` list, it is appended
    there, and the missing values are -1.
    """
    if tensor.host is None:
        message = (
            f"{name}: expected host data, got a tensor without any. "
            "Pass host_tensor(values), or device.tensor(values, host=True)."
        )
        raise LaunchError(message, Status.ERROR_INVALID_PARAM, "setup", "tensor.host-data")
    return _read(tensor.host, mki_numel(tensor.shape), name, findings)


def host_lengths(
    context: Tensor, query: Tensor | None = None, findings: list[Finding] | None = None
) -> HostLengths:
    """Context lengths, then query lengths if they are needed. The counts are not compared."""
    keys = host_values(context, "context lengths", findings)
    if query is None:
        return HostLengths(keys, np.empty(0, _INT32))
    return HostLengths(keys, host_values(query, "query lengths", findings))


def mask_use_status(
    inputs: Sequence[Tensor],
    position: int,
    batch: int,
    *,
    needed: bool = True,
    findings: list[Finding] | None = None,
) -> np.ndarray:
    """Which of `batch` sequences use the mask, from `inputs[position]`.

    Empty if it is not needed or there is no such input. All ones if the input has no host data,
    with a warning that is logged, or appended to `findings`. Otherwise its first `batch` values,
    whatever its own length; see `host_values` for one that is too short.
    """
    if not needed or not 0 <= position < len(inputs) or batch <= 0:
        return np.empty(0, _INT32)
    host = inputs[position].host
    if host is None:
        message = (
            "maskUseStatus has no host data, so it counts as all ones: every sequence is masked. "
            "Pass host_tensor(values)."
        )
        if findings is None:
            logging.warning(message)
        else:
            findings.append(Finding("tensor.status-without-host", "warning", message))
        return np.ones(batch, _INT32)
    return _read(host, batch, "maskUseStatus", findings)
