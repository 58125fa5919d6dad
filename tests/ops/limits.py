"""States the device's limits, each with a size that is taken and one that is refused.

The numbers are the device's, and must never be read from the rules that they test. A function
describes a launch by its sizes, on tensors without memory. Each row above it is a size's name, a
value that is taken, one that is refused, the rule that refuses it, and any other sizes that the
limit needs.
"""

from functools import partial

import numpy as np
import pytest

import sim_npu as npu
from sim_npu.tensor import Tensor, TensorDesc, host_tensor

A3 = {"chip": "Ascend910_9382"}


class Limits(list):
    """Collects one file's rows. The file ends with `test_limit = limits.as_test()`."""

    def __call__(self, *rows):
        def decorate(launch):
            for name, taken, refused, rule, *others in rows:
                sizes = dict(*others)
                label = "-".join(map(_text, [launch.__name__, name, refused, *sizes.values()]))
                pair = sizes | {name: taken}, sizes | {name: refused}
                self.append(pytest.param(launch, *pair, rule, id=label.replace(" ", "")))
            return launch

        return decorate

    def as_test(self):
        @pytest.mark.parametrize(("launch", "taken", "refused", "rule"), self)
        def test(launch, taken, refused, rule):
            plan(launch, **taken)
            with pytest.raises(npu.LaunchError) as caught:
                plan(launch, **refused)
            assert caught.value.rule == rule

        return test


def _text(value):
    """The same in every process. A maker of tensors, such as `f16`, goes by its dtype."""
    return str(value.args[0] if isinstance(value, partial) else value)


def described(dtype, *shape, format="nd"):
    return Tensor(TensorDesc(dtype, shape, format))


f16, bf16, f32, i8, i32, i64 = (
    partial(described, dtype) for dtype in ("float16", "bf16", "float", "int8", "int32", "int64")
)
NZ = {"format": "fractal_nz"}


def host(*values):
    return host_tensor(np.array(values, np.int32))


def plan(launch, chip="Ascend910B2", **sizes):
    """Makes every check that comes before the kernel."""
    params, given = launch(**sizes)
    op = npu.Operation(params, npu.Device(chip))
    names = [slot.name for slot in op.signature.inputs]
    given = given if isinstance(given, dict) else dict(zip(names, given, strict=False))
    inputs = [given.get(name) or Tensor() for name in names]
    outputs = [Tensor(desc) for desc in op.infer_shape([each.desc for each in inputs])]
    op.setup(npu.VariantPack(inputs, outputs))
    op.prelaunch(npu.VariantPack())
