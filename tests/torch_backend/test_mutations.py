"""Whatever is passed to a call, it runs or fails with one of our errors or PyTorch's own."""

import random

import pytest
import torch

import sim_npu as npu
from tests.torch_backend.samples import DECLARED, declared_call, irregular

VALUES = [None, "x", 1.5, float("nan"), True, -1, 0, 2**31, 2**62, [], [-1], [2**40], [[1]]]
CHANGES = [
    *(lambda x, dtype=dtype: x.to(dtype) for dtype in (torch.bool, torch.int64, torch.complex64)),
    torch.Tensor.cpu,
    torch.Tensor.flatten,
    torch.Tensor.sum,
    lambda x: x[None],
    lambda x: x.new_zeros(0),
    lambda x: x.new_zeros(*x.shape[:-1], 0),
    lambda x: torch.full_like(x, -1 if x.is_signed() else 1),
]
PYTORCHS = ("Declaration:", "Overloaded torch operator", "same device", "Unable to cast")


class Recorder(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__module__", "").endswith((".npu", ".atb")):
            self.call = function, args, kwargs or {}
        return function(*args, **kwargs or {})


def valid_calls():
    for name in DECLARED:
        *_, op, arguments = declared_call(name)
        yield name, op, (), arguments
    for name, (inputs, call) in irregular().items():
        tensors = inputs(3)
        with Recorder() as recorder:
            call(tensors)
        yield name, *recorder.call


def test_mutated_arguments(device, request):
    device.sanitizer.mode, rng, raw = "raise", random.Random(0), {}
    for name, op, args, kwargs in valid_calls():
        for _ in range(request.config.getoption("fuzz")):
            given = dict(enumerate(args)) | kwargs
            key = rng.choice(list(given))
            is_tensor = isinstance(given[key], torch.Tensor) and rng.random() < 0.8
            given[key] = rng.choice(CHANGES)(given[key]) if is_tensor else rng.choice(VALUES)
            try:
                op(*[given.pop(at) for at in range(len(args))], **given)
            except npu.NpuError:
                pass
            except Exception as error:
                if not any(words in str(error) for words in PYTORCHS):
                    frame = pytest.ExceptionInfo.from_exception(error).traceback[-1]
                    raw[f"{frame.path}:{frame.lineno + 1}"] = f"{name} {key}: {error!r}"[:200]
    assert not raw, "\n".join(f"{place} {what}" for place, what in raw.items())
