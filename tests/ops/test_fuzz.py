"""Whatever a caller does to parameters, descriptors and values, only an `NpuError` comes back."""

import collections
import dataclasses
import functools

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import testing

NUMBERS = [-(2**31), -129, -1, 0, 1, 2, 3, 4, 8, 16, 17, 127, 128, 129, 512, 2**31 - 1]
DTYPES = ["float16", "bf16", "float", "int8", "int32", "int64", "uint32", "bool", "string", -1, 99]


@functools.lru_cache(maxsize=4)
def valid(operator, mode):
    params = operator(**operator.modes[mode])
    return params, testing.make_inputs(params)


def pick(rng, options):
    return options[rng.integers(len(options))]


def bend_params(rng, params):
    values = params.to_json()
    values[pick(rng, list(values) or ["rsv"])] = pick(rng, [*NUMBERS, 0.5, True, None, [1], "x"])
    return npu.ops.from_json(params.name, values)


def bend_tensor(rng, tensor, device):
    desc, shape = tensor.desc, list(tensor.shape)
    match rng.integers(8):
        case 0 if shape:
            shape[rng.integers(len(shape))] = pick(rng, NUMBERS)
        case 1:
            shape = pick(rng, [shape[1:], shape[:-1], [*shape, 1], [1, *shape], [], [0], [1] * 9])
        case 2:
            desc = dataclasses.replace(desc, dtype=pick(rng, DTYPES))
        case 3:
            desc = dataclasses.replace(desc, format=pick(rng, ["nd", "fractal_nz", "nchw", 77]))
        case 4:
            return pick(rng, [npu.Tensor(), npu.Tensor(desc), npu.Tensor(desc, host=np.ones(1))])
        case _ if tensor.has_data and desc.dtype == npu.DType.INT32 and 0 < desc.numel < 10**6:
            values = tensor.numpy()
            values.flat[rng.integers(values.size)] = pick(rng, NUMBERS)
            return device.tensor(values, host=True)
    return npu.Tensor(dataclasses.replace(desc, shape=shape), tensor.buffer, tensor.host)


def bend(rng, tensors, device):
    tensors, at = list(tensors), rng.integers(len(tensors))
    integers = [i for i, tensor in enumerate(tensors) if tensor.desc.dtype == npu.DType.INT32]
    if integers and rng.random() < 0.5:
        at = pick(rng, integers)
    if rng.random() < 0.05:
        return pick(rng, [tensors[:-1], [*tensors, tensors[at]]])
    tensors[at] = bend_tensor(rng, tensors[at], device)
    return tensors


def attempt(rng, params, arrays):
    device = npu.Device(sanitize=pick(rng, ["raise", "warn", "off"]))
    inputs = testing.to_device(params, arrays, device)
    descs = npu.Operation(params, device).infer_shape([tensor.desc for tensor in inputs])
    outputs = [device.empty(desc) for desc in descs]
    op = npu.Operation(bend_params(rng, params) if rng.random() < 0.2 else params, device)
    for _ in range(rng.integers(3)):
        if inputs and rng.random() < 0.8:
            inputs = bend(rng, inputs, device)
        elif outputs:
            outputs = bend(rng, outputs, device)
    if rng.random() < 0.5:
        op.infer_shape([tensor.desc for tensor in inputs])
    pack = npu.VariantPack(inputs, outputs)
    op.setup(pack)
    op.cost()
    op.execute(pack)


@pytest.mark.parametrize("operator", npu.ops.operators(), ids=lambda operator: operator.__name__)
def test_only_npu_errors_come_back(operator, request):
    outcomes, rng = collections.Counter(), np.random.default_rng(0)
    for mode in operator.modes:
        for _ in range(request.config.getoption("--fuzz")):
            try:
                attempt(rng, *valid(operator, mode))
                outcomes["launched"] += 1
            except npu.NpuError:
                outcomes["refused"] += 1
    assert outcomes["launched"] and outcomes["refused"]
