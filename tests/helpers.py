"""Shorthand that many test files share."""

import contextlib
import inspect

import pytest

import sim_npu as npu
from sim_npu import _shortcuts, testing

SCALE = 192**-0.5

SHORTCUTS = [name for name, on in vars(_shortcuts).items() if on is True]


def mla(heads=16, **params):
    """Paged MLA parameters; decode over an ND cache unless `params` say otherwise."""
    defaults = {"head_num": heads, "kv_head_num": 1, "qk_scale": SCALE, "cache_mode": "krope_ctkv"}
    return npu.ops.MultiLatentAttention(**defaults | params)


def check(params, inputs, device=None):
    """Launches, compares every output with the float64 reference, and returns the outputs."""
    outputs = testing.launch(params, inputs, device or npu.Device(sanitize="strict"))
    expected = testing.reference(params, inputs)
    for comparison in testing.compare_outputs(params, inputs, outputs, expected):
        assert comparison.passed, comparison
    return outputs


@contextlib.contextmanager
def refused(status, phase, rule=None, match=None):
    """Expects a `LaunchError`; `status` is the end of the status's name."""
    with pytest.raises(npu.LaunchError, match=match) as caught:
        yield caught
    assert caught.value.status.name.endswith(status), caught.value
    assert caught.value.phase == phase, caught.value
    assert rule in (None, caught.value.rule), caught.value


@contextlib.contextmanager
def found(rule, severity="error", match=None):
    """Expects a `SanitizerError` with exactly this finding."""
    with pytest.raises(npu.SanitizerError, match=match) as caught:
        yield caught
    assert [(f.rule, f.severity) for f in caught.value.findings] == [(rule, severity)]


def line_of(function, text):
    """The file and number of the function's first line that has the text."""
    lines, first = inspect.getsourcelines(function)
    number = first + next(n for n, line in enumerate(lines) if text in line)
    return f"{inspect.getsourcefile(function)}:{number}"


class Decode:
    """A small decode, ready for setup."""

    def __init__(self, device):
        self.params = mla()
        self.arrays = testing.make_inputs(self.params, dtype="float16", lengths=[130, 5])
        self.op = npu.Operation(self.params, device)
        self.inputs = testing.to_device(self.params, self.arrays, device)
        (self.out,) = map(device.empty, self.op.infer_shape([t.desc for t in self.inputs]))
        self.pack = npu.VariantPack(self.inputs, [self.out])
        (self.expected,) = testing.reference(self.params, self.arrays)
