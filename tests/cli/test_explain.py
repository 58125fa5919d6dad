from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pytest

import sim_npu as npu
from sim_npu.gate import Signature, Slot, shapes
from sim_npu.ops.define import registry
from sim_npu.ops.define.params import Int, param

ROOT = Path(__file__).parents[2]
MLA = "MultiLatentAttention"


def named(rows, name):
    return [row for row in rows if row["name"] == name]


def test_the_reference_is_current(cli):
    page = (ROOT / "docs/operators.md").read_text()
    if cli("explain", "--markdown").out != page:
        pytest.fail("docs/operators.md is stale. Regenerate it with `make docs`.")


def test_operators_are_listed(cli):
    listed = cli("explain").out
    assert all(op.__name__ in listed for op in npu.ops.operators())


@pytest.mark.parametrize("operator", npu.ops.operators())
def test_the_union_has_exactly_each_modes_slots_and_rules(cli, operator):
    united = cli("explain", operator.__name__, "--json").json
    for mode, values in {**operator.modes, **operator.refused_modes}.items():
        params = operator(**values)
        signature = params.signature()
        rules = {(r.name, r.status.name) for r in (*params.creation_rules(), *signature.rules)}
        assert {(r["name"], r["status"]) for r in united["rules"] if mode in r["modes"]} == rules
        slots = [s["name"] for s in united["inputs"] if mode in s["modes"]]
        assert sorted(slots) == sorted(slot.name for slot in signature.inputs)


def test_one_mode_has_its_own_slots_and_numbers(cli):
    flags = "--mode=spec", "--param=head_num=64,cache_mode=int8_nzcache"
    found = cli("explain", MLA, *flags, "--json").json
    slots = [slot["name"] for slot in found["inputs"]]
    assert slots[6:] == ["mask", "qSeqlen", "qkDescale", "pvDescale"]
    assert "[T, 64, C]" in named(found["rules"], "mla.query-shape")[0]["text"]
    assert "Checked by the device: no" in cli("explain", MLA, *flags).out


def test_a_rule_or_finding_is_explained(cli):
    out = cli("explain", "mla.block-size").out
    assert "kvCache is [*, 128, *, *]" in out and "ERROR_INVALID_TENSOR_DIM" in out
    assert "Modes: decode-nz, decode-int8" in out
    assert "Severity: error" in cli("explain", "paged.block-id").out
    assert cli("explain", "tensor.bf16", "--json").json["rules"][0]["operator"] is None


def test_a_new_operator_needs_no_change(cli, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Fold(npu.ops.Operator):
        """Folds rows."""

        modes: ClassVar = {"narrow": {"row_count": 4}, "wide": {"row_count": 8}}
        row_count: int = param(0, Int(), "Rows.")

        def signature(self):
            rule = shapes("fold.shape", "Reshape.", x=f"{self.row_count} 4 {2 * self.row_count}")
            return Signature("Fold", (Slot("x", "[R, 4, 2R]"),), (Slot("y", "[R]"),), (rule,))

    monkeypatch.setitem(registry._OPERATORS, "fold", Fold)
    rules = cli("explain", "fold.shape", "--json").json["rules"]
    forms = [(rule["text"], rule["modes"]) for rule in rules]
    assert forms == [("x is [4, 4, 8]", ["narrow"]), ("x is [8, 4, 16]", ["wide"])]
    assert "\n## Fold\n\nFolds rows." in cli("explain", "--markdown").out


@pytest.mark.parametrize(
    ("words", "status", "says"),
    [
        (["Nope"], 2, MLA),
        (["mla.blocksize"], 2, "Did you mean mla.block-size?"),
        ([MLA, "--mode=nope"], 2, "decode-nz"),
        ([MLA, "--param=heads=3"], 2, "no parameter 'heads'"),
        (["--mode=spec"], 2, "need an operator"),
        ([MLA, MLA], 2, "one operator or rule"),
        ([MLA, "--param=head_num=16"], 1, "--mode starts from a valid set"),
    ],
)
def test_mistakes_are_explained(cli, words, status, says):
    outcome = cli("explain", *words)
    assert (outcome.status, outcome.out) == (status, "")
    assert says in outcome.err
