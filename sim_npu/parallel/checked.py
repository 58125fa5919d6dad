"""Takes a paged launch through the gate and the sanitizer, without touching its caches."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sim_npu.device import Device
from sim_npu.ops.attention.biases import Bias
from sim_npu.ops.attention.mla import MultiLatentAttention, paged
from sim_npu.ops.attention.mla.masks import NO_BIAS, PagedMask
from sim_npu.ops.cache.tables import ranks_within
from sim_npu.runtime import Launcher, diagnose
from sim_npu.tensor import Buffer, Tensor, TensorDesc, VariantPack, host_tensor

CACHES = ("kvCache", "kvCacheRope")
_UPLOADED = ("blockTables", "mask")
"""The only device inputs whose contents the sanitizer reads."""


@dataclass(frozen=True)
class Checked:
    """What the device would do with a launch that it accepts."""

    plan: paged.Plan
    owner: np.ndarray
    """[tokens]: each token's sequence."""
    visible: np.ndarray
    """[tokens]: how many of that sequence's keys the token sees."""
    biases: list[Bias]
    """What the mask adds to each sequence's scores, if the device reads it."""
    outputs: list[TensorDesc]


def _unread(desc: TensorDesc) -> Tensor:
    """Stands for uploaded data. A buffer takes no memory until it is read or written."""
    return Tensor(desc, Buffer(desc.nbytes, fill=0))


def check(
    params: MultiLatentAttention, inputs: Mapping[str, np.ndarray], device: Device
) -> Checked:
    """Raises what launching would. An undefined result raises whatever `sanitize` is set to."""
    launcher = Launcher(params, device)
    tensors = []
    for slot in launcher.signature.inputs:
        if (array := inputs.get(slot.name)) is None:
            tensors.append(Tensor())
        elif slot.host:
            tensors.append(host_tensor(array))
        elif slot.name in _UPLOADED:
            tensors.append(device.tensor(array))
        else:
            tensors.append(_unread(TensorDesc(array.dtype, array.shape, slot.format)))
    outputs = launcher.infer_shape(tensors)
    planned = launcher.plan(VariantPack(tensors, list(map(_unread, outputs)))).require()
    if errors := [each.finding for each in diagnose(planned) if each.finding.severity == "error"]:
        raise device.sanitizer.fatal(errors[0])

    call, plan = planned.call, planned.details
    keys, counts = plan.keys, plan.queries
    owner = np.arange(len(keys)).repeat(counts)
    behind = (counts[owner] - 1 - ranks_within(counts)) * plan.causal[owner]
    biases = [NO_BIAS] * len(keys)
    if "mask" in call and plan.reads_mask:
        mask = PagedMask(
            params.mask_type, call, keys, counts, np.flatnonzero(keys * counts).tolist()
        )
        biases = [*map(mask.bias, range(len(keys)))]
    return Checked(plan, owner, np.maximum(keys[owner] - behind, 0), biases, outputs)
