"""Sample inputs as torch tensors, and torch results against the float64 references."""

import sim_npu as npu
from sim_npu import testing


def to_torch(array):
    import torch

    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16").copy()).view(torch.bfloat16)
    return torch.from_numpy(array.copy())


def upload(params, **sizes):
    """Valid float16 arrays, and torch tensors that are placed and tagged as their slots want."""
    import torch_npu

    arrays, tensors = testing.make_inputs(params, **{"dtype": "float16"} | sizes), {}
    for name, array in arrays.items():
        slot, tensor = params.signature().slots[name], to_torch(array)
        tensors[name] = tensor if slot.host else tensor.npu()
        if slot.format is npu.tensor.Format.FRACTAL_NZ:
            tensors[name] = torch_npu.npu_format_cast(tensors[name], 29)
    return arrays, tensors


def agree(params, arrays, *results):
    outputs = [result.cpu().numpy() for result in results]
    expected = testing.reference(params, arrays)
    for comparison in testing.compare_outputs(params, arrays, outputs, expected):
        assert comparison.passed, comparison
