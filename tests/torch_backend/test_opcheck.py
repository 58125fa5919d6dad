"""Every call passes `opcheck`, keeps its writes when compiled, and has the manual's gradients."""

from functools import partial
from unittest import mock

import pytest

import sim_npu as npu
from tests.torch_backend.distributed import ranks
from tests.torch_backend.every_call import (
    COMMUNICATING,
    FAMILIES,
    NOT_MODELLED,
    PINNING,
    family_of,
    members,
    registered,
    sample,
)
from tests.torch_backend.gradient_references import REFERENCES
from tests.torch_backend.gradient_table import table, untrue
from tests.torch_backend.samples import DECLARED, overload

torch = pytest.importorskip("torch")
generate_tests = pytest.importorskip("torch.testing._internal.optests.generate_tests")
tree = torch.utils._pytree

LOCAL = [family for family in (*DECLARED, *FAMILIES) if family not in (*COMMUNICATING, PINNING)]

HIDDEN_ALIASES = {
    "npu::npu_apply_rotary_pos_emb": "query",
    "npu::npu_fused_infer_attention_score.out": "out",
    "npu::npu_fused_infer_attention_score_v2.out": "out",
    "npu::npu_kv_rmsnorm_rope_cache": "k_cache",
    "npu::npu_mla_prolog_v2": "kv_cache",
}
"""These write to an argument and return it, but their real schemas promise fresh results. So
`test_schema` must fail, for this argument."""


def opcheck(op, arguments):
    """The failures by test.

    `opcheck` is adapted in two ways. Its copies would lose the NZ tag, so it does not copy the
    weights that have one. Results that the device leaves unwritten are NaN on both sides.
    """
    get_format, clone = torch.ops.npu.get_npu_format, torch.clone
    weights = [(x.dtype, x.shape) for x in tensors(arguments).values() if get_format(x) == 29]

    def copier(copy):
        return lambda x: x if (x.dtype, x.shape) in weights else copy(x)

    with (
        mock.patch.object(generate_tests, "clone_input", copier(generate_tests.clone_input)),
        mock.patch("torch.clone", copier(clone)),
        mock.patch(
            "torch.testing.assert_close", partial(torch.testing.assert_close, equal_nan=True)
        ),
    ):
        results = torch.library.opcheck(op, (), arguments, raise_exception=False)
    return {test: str(result) for test, result in results.items() if result != "SUCCESS"}


def test_every_call_has_a_sample():
    assert [name for name in registered() if not family_of(name)] == [], "See every_call.py."


@pytest.mark.parametrize("family", LOCAL)
def test_opcheck(family):
    for name in members(family):
        expected = {}
        if argument := HIDDEN_ALIASES.get(name):
            problem = f"Argument {argument} is not defined to alias output but was aliasing"
            expected["test_schema"] = problem
        assert opcheck(*sample(name)) == expected, name


@pytest.mark.parametrize("name", REFERENCES)
def test_opcheck_with_gradients(name, monkeypatch):
    """PyTorch's test of the autograd key knows only its own devices.

    It also sums the results in the first one's dtype, so integers are put last.
    """
    op, arguments = sample(name)
    optests = torch.testing._internal.optests.aot_autograd
    run = optests.wrapper_set_seed

    def floats_first(*args):
        results = tree.tree_leaves(run(*args))
        return sorted(results, key=lambda x: not (torch.is_tensor(x) and x.is_floating_point()))

    monkeypatch.setattr(optests, "wrapper_set_seed", floats_first)
    for x in tensors(arguments).values():
        x.requires_grad_(x.is_floating_point())
    failures = opcheck(op, arguments)
    assert "NYI devices other than" in failures.pop("test_autograd_registration")
    assert not failures


def test_the_table_of_gradients_has_every_call():
    assert set(table()) == {name.partition(".")[0] for name in registered()}


@pytest.mark.parametrize("family", LOCAL)
def test_the_table_of_gradients_is_true(family):
    for name in members(family):
        assert not untrue(name), name


@pytest.mark.parametrize(("before", "after"), [(2, 2), (2, 0), (29, 29), (29, 2)])
def test_opcheck_of_a_cast_that_may_have_nothing_to_do(before, after):
    x = torch.ops.npu.npu_format_cast(torch.ones(16, 32).half().npu(), before)
    assert not opcheck(torch.ops.npu.npu_format_cast.default, {"input": x, "acl_format": after})


def test_a_rehearsal_pins_nothing():
    register, unregister = members(PINNING)
    op, arguments = sample(register)
    with torch._subclasses.FakeTensorMode() as mode:
        op(mode.from_tensor(arguments["x"]))
    op(**arguments)
    overload(unregister)(**arguments)


def products(rank, size):
    return {name: opcheck(*sample(name)) | untrue(name) for name in members("_mm_")}


def exchanges(rank, size):
    names = (name for each in COMMUNICATING[1:] for name in members(each))
    return {name: opcheck(*sample(name)) | untrue(name) for name in names}


def test_opcheck_of_the_calls_that_communicate(tmp_path):
    """Dispatch and combine need a group to themselves."""
    module = "tests.torch_backend.test_opcheck"
    outcomes = ranks.run(module, ["products", "exchanges"], 2, str(tmp_path), "Ascend910_9391")
    for first, second in zip(*outcomes.values(), strict=True):
        assert isinstance(first, dict) and isinstance(second, dict), (first, second)
        assert first | second == {name: {} for each in COMMUNICATING for name in members(each)}


@pytest.mark.parametrize("name", NOT_MODELLED)
def test_a_call_is_left_out_only_if_it_is_not_modelled(name):
    op, arguments = sample(name)
    with pytest.raises(npu.UnsupportedError):
        op(**arguments)


def tensors(arguments):
    leaves = tree.tree_leaves_with_path(arguments)
    return {tree.keystr(at): x for at, x in leaves if isinstance(x, torch.Tensor) and x.is_npu}


def contents(x):
    return torch.ops.npu.get_npu_format(x), x.cpu().flatten().view(torch.uint8).numpy().tobytes()


def changes(name, call):
    """What `call(op, arguments)` leaves in each argument that it changes."""
    op, arguments = sample(name)
    before = {key: contents(x) for key, x in tensors(arguments).items()}
    call(op, arguments)
    after = {key: contents(x) for key, x in tensors(arguments).items()}
    return {key: each for key, each in after.items() if each != before[key]}


def discarding(op, arguments):
    op(**arguments)


def should_write(name):
    """By its schema, or by its operator where the schema hides it."""
    kind = DECLARED[name][0] if name in DECLARED else None
    outputs = (
        [s for x in kind.modes.values() for s in kind(**x).signature().outputs] if kind else []
    )
    return overload(name)._schema.is_mutable or any(slot.in_place for slot in outputs)


@pytest.mark.parametrize("family", LOCAL)
def test_a_compiled_call_writes_although_its_results_are_unused(family):
    for name in members(family):
        written = changes(name, discarding)
        assert bool(written) == should_write(name), name
        if written:
            torch.compiler.reset()
            got = changes(name, torch.compile(discarding, backend="aot_eager", fullgraph=True))
            assert [key for key in written | got if written.get(key) != got.get(key)] == [], name
