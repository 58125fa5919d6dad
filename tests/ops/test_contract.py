"""Every registered operator keeps the contract, so a new one needs no test file."""

import dataclasses

import pytest

from sim_npu import ops, testing
from sim_npu.ops.define.protocol import Cost
from tests.helpers import check

MODES = {
    f"{kind.__name__}-{mode}": kind(**options)
    for kind in ops.operators()
    if kind.__module__.startswith("sim_npu.")
    for mode, options in kind.modes.items()
}


@pytest.mark.parametrize("name", MODES)
def test_contract(name):
    testing.check_operator(MODES[name])


BLIND = {
    "unread": lambda *_: ("x",),
    "outputs": {
        name: dataclasses.replace(output, made_from=("gamma",))
        for name, output in ops.AclRmsNorm.outputs.items()
    },
}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"kernel": lambda x, gamma: (x * gamma, x[:, :1])}, "error"),
        ({"cost": lambda *_: Cost(0, 1)}, "costs no arithmetic"),
        ({"cost": lambda *_: Cost(1, 0)}, "moves no bytes"),
        (BLIND, "uninitialised"),
    ],
)
def test_a_broken_operator_is_caught(members, message):
    with pytest.raises(AssertionError, match=message):
        testing.check_operator(type("Broken", (ops.AclRmsNorm,), members))


EPSILONS = [
    (kind.__name__, field.name)
    for kind in dict.fromkeys(map(type, MODES.values()))
    for field in dataclasses.fields(kind)
    if "eps" in field.name and field.name != "layer_norm_eps"  # The device ignores that one.
]


@pytest.mark.parametrize(("name", "epsilon"), EPSILONS)
def test_a_dropped_epsilon_is_caught(name, epsilon):
    """The reference drops it here, since that needs no knowledge of the kernel."""
    kind = type(next(p for p in MODES.values() if p.name == name))
    options, sizes = next(iter(kind.modes.values())), {}
    if name == "MlaPreprocess":  # At a hidden size of 7168 the device ignores the parameter.
        sizes = {"hidden": 2048}

    def reference(self, inputs):
        return kind(**options | {epsilon: 1e-30}).reference(inputs)

    with pytest.raises(AssertionError, match="against a tolerance"):
        testing.check_operator(type(name, (kind,), {"reference": reference})(**options), **sizes)


def test_a_dropped_constant_is_caught_by_tiny_values():
    class Unit(ops.Rowwise):
        inputs, outputs = {"x": ops.T("... width")}, {"y": ops.T("... width")}
        sizes, work = {"rows": 4, "width": 64}, ops.Work(vector="3 * rows * width")

        def kernel(x):
            return x / ((x * x).mean(-1, keepdims=True) + 1e-6) ** 0.5

        oracle = kernel

    class Dropped(Unit):
        def kernel(x):
            return x / (x * x).mean(-1, keepdims=True) ** 0.5

    testing.check_operator(Unit)
    with pytest.raises(AssertionError, match="against a tolerance"):
        testing.check_operator(Dropped)


def test_the_inner_norms_of_preprocess_keep_their_epsilon():
    """It is fixed there, and the first norm hides how small the input was."""
    params = ops.MlaPreprocess(cache_mode="krope_ctkv")
    inputs = testing.make_inputs(params)
    check(params, inputs | {"deScale0": inputs["deScale0"] / 1000})
