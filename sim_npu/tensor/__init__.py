"""The descriptor layer: types, formats, descriptors, tensors and packs, with ATB's rules."""

from sim_npu.tensor.buffer import Buffer as Buffer
from sim_npu.tensor.codes import DType, Format
from sim_npu.tensor.desc import MAX_RANK, MAX_TENSOR_BYTES, MkiTensorDesc, TensorDesc, align_up
from sim_npu.tensor.lengths import HostLengths, host_lengths, host_values, mask_use_status
from sim_npu.tensor.nz import cache_from_nz, cache_to_nz, from_nz, nz_shape, nz_strip, to_nz
from sim_npu.tensor.tensor import (
    MkiTensor,
    Tensor,
    VariantPack,
    copy_tensors,
    have_descs,
    host_tensor,
    rebind_tensors,
)

__all__ = [
    "MAX_RANK",
    "MAX_TENSOR_BYTES",
    "DType",
    "Format",
    "HostLengths",
    "MkiTensor",
    "MkiTensorDesc",
    "Tensor",
    "TensorDesc",
    "VariantPack",
    "align_up",
    "cache_from_nz",
    "cache_to_nz",
    "copy_tensors",
    "from_nz",
    "have_descs",
    "host_lengths",
    "host_tensor",
    "host_values",
    "mask_use_status",
    "nz_shape",
    "nz_strip",
    "rebind_tensors",
    "to_nz",
]
