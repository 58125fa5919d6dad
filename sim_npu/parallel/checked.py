"""Takes a paged launch through the gate and the sanitizer, without touching its caches."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sim_npu.device import Device
from sim_npu.errors import SanitizerError
from sim_npu.gate import Call
from sim_npu.ops import MultiLatentAttention
from sim_npu.ops.attention.mla import paged
from sim_npu.ops.attention.mla.masks import NO_BIAS, PagedMask
from sim_npu.ops.attention.paged import Bias, ranks_within
from sim_npu.runtime import Operation
from sim_npu.tensor import Tensor, TensorDesc, VariantPack, host_tensor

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


def check(
    params: MultiLatentAttention, inputs: Mapping[str, np.ndarray], device: Device
) -> Checked:
    """Raises what launching would. An undefined result raises whatever `sanitize` is set to."""
    op = Operation(params, device)
    # Uploaded data has no history for the sanitizer to follow, so one byte stands for all of it.
    unread = device.tensor(np.zeros(1, np.int8)).buffer
    tensors = []
    for slot in op.signature.inputs:
        if (array := inputs.get(slot.name)) is None:
            tensors.append(Tensor())
        elif slot.host:
            tensors.append(host_tensor(array))
        elif slot.name in _UPLOADED:
            tensors.append(device.tensor(array))
        else:
            tensors.append(Tensor(TensorDesc(array.dtype, array.shape, slot.format), unread))
    outputs = op.infer_shape(tensor.desc for tensor in tensors)
    pack = VariantPack(tensors, [Tensor(desc, unread) for desc in outputs])
    op.setup(pack)
    op.prelaunch(pack)

    call = Call(op.signature, device.chip, [each.desc for each in tensors] + outputs).on(pack)
    plan = paged.plan(params, call)
    findings = []
    for hazard in params.sanitize(call, plan):
        findings.append(hazard.finding)
        if hazard.spoils is None:
            break
    device.sanitizer.report(findings)
    if errors := [finding for finding in findings if finding.severity == "error"]:
        raise SanitizerError(errors)

    keys, counts = plan.keys, plan.queries
    owner = np.arange(len(keys)).repeat(counts)
    behind = (counts[owner] - 1 - ranks_within(counts)) * plan.causal[owner]
    biases = [NO_BIAS] * len(keys)
    if "mask" in call and plan.reads_mask:
        mask = PagedMask(params.mask_type, call, keys, counts)
        biases = [mask.bias(b) if keys[b] and counts[b] else NO_BIAS for b in range(len(keys))]
    return Checked(plan, owner, np.maximum(keys[owner] - behind, 0), biases, outputs)
