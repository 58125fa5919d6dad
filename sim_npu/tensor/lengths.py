"""The small arrays that attention operators read through host addresses at setup."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from absl import logging

from sim_npu.errors import Check, Finding, Refusal
from sim_npu.tensor.buffer import reinterpret
from sim_npu.tensor.desc import mki_numel, report
from sim_npu.tensor.tensor import MkiTensor, Tensor

NO_HOST_DATA = Refusal(
    "tensor.host-data",
    "a host buffer in each tensor that setup reads",
    "Pass host_tensor(values), or device.tensor(values, host=True).",
    phase="setup",
)
OVERREAD = Check(
    "tensor.host-overread",
    "error",
    "Setup reads past a host buffer.",
    "Pass one int32 per sequence.",
)
NO_STATUS = Check(
    "tensor.status-without-host",
    "warning",
    "maskUseStatus has no host data, so it counts as all ones: every sequence is masked.",
    "Pass host_tensor(values).",
)
_INT32 = np.dtype(np.int32)
_LONGEST_OVERREAD = 1 << 20


class HostLengths(NamedTuple):
    """Keys and queries per sequence, as read-only int32 copies."""

    context: np.ndarray
    query: np.ndarray


def _read(host: np.ndarray, count: int, name: str, findings: list[Finding] | None) -> np.ndarray:
    if host.nbytes < 4 * count:
        problem = f"reads {count} int32 values from a host buffer of {host.nbytes} bytes"
        report(
            OVERREAD.finding(f"{name}: the device {problem}, and so runs past its end"), findings
        )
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
        raise NO_HOST_DATA.error(f"{name}: expected host data, got a tensor without any")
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
        finding = NO_STATUS.finding(NO_STATUS.text.rstrip("."))
        if findings is None:
            logging.warning(finding.message)
        else:
            findings.append(finding)
        return np.ones(batch, _INT32)
    return _read(host, batch, "maskUseStatus", findings)
