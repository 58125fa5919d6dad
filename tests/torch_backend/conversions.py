"""Sample inputs as torch tensors, and torch results against the float64 references."""

import numpy as np

import sim_npu as npu
from sim_npu import testing
from sim_npu.tensor.shadow import Mark


def to_torch(array):
    import torch

    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16").copy()).view(torch.bfloat16)
    return torch.from_numpy(array.copy())


def to_numpy(tensor):
    tensor = tensor.detach().cpu()
    return (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()


def unwritten(tensor):
    """Which elements of a contiguous tensor the sanitizer takes for uninitialised."""
    from sim_npu.torch_backend.tensors import memory

    marks = memory.buffer(tensor).shadow.read(tensor.itemsize, np.arange(tensor.numel()))
    return (marks & Mark.POISON != 0).reshape(tensor.shape)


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
    """Unwritten elements count as 0, as they do in the references."""
    outputs = [to_numpy(result) for result in results]
    expected = testing.reference(params, arrays)
    pairs = zip(outputs, expected, results, strict=False)
    outputs = [np.where(unwritten(result) & (want == 0), 0, got) for got, want, result in pairs]
    for comparison in testing.compare_outputs(params, arrays, outputs, expected):
        assert comparison.passed, comparison
