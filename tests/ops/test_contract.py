"""Every registered operator keeps the contract, so a new one needs no test file."""

import dataclasses

import pytest

from sim_npu import ops, testing
from sim_npu.ops.define.protocol import Cost

MODES = {
    f"{kind.__name__}-{mode}": kind(**options)
    for kind in ops.operators()
    if kind.__module__.startswith("sim_npu.")
    for mode, options in kind.modes.items()
}


@pytest.mark.parametrize("name", MODES)
def test_contract(name):
    testing.check_operator(MODES[name])


@pytest.mark.parametrize(
    ("member", "broken", "message"),
    [
        ("kernel", lambda x, gamma: (x * gamma, x[:, :1]), "error"),
        ("cost", lambda *_: Cost(0, 1), "costs no arithmetic"),
        ("cost", lambda *_: Cost(1, 0), "moves no bytes"),
        (
            "outputs",
            {
                k: dataclasses.replace(v, made_from=("gamma",))
                for k, v in ops.AclRmsNorm.outputs.items()
            },
            "uninitialised",
        ),
    ],
)
def test_a_broken_operator_is_caught(member, broken, message):
    with pytest.raises(AssertionError, match=message):
        testing.check_operator(type("Broken", (ops.AclRmsNorm,), {member: broken}))
