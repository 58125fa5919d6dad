"""What counts as agreeing, what is saved of an error, and the names that a difference is given."""

import ast
import json
import random
import socket
import sys
from collections import Counter
from pathlib import Path

import pytest

from sim_npu import catalogue, cli
from sim_npu.ops.define import registry
from sim_npu.probe import assembly, simulated
from sim_npu.probe.comparison import close, judge
from sim_npu.probe.script import outcomes, privacy
from sim_npu.probe.script.asking import CONTROL_FAILED, QUESTIONS

DOCS = Path(__file__).parents[2] / "docs"


def value(x):
    return {"kind": "value", "value": x}


def other(kind):
    return {"kind": kind, "text": "words"}


def unasked(why):
    return {"kind": "not asked", "text": why}


def test_every_question_names_a_rule_an_operator_or_a_line_of_the_manual():
    rules = catalogue.by_rule_name()
    for name, question in QUESTIONS.items():
        page, _, words = question.rule.partition(": ")
        if words:
            assert words in " ".join((DOCS / page).read_text().split()), name
        else:
            assert page in rules or registry.find(page).__name__ == page, name
        assert question.claim.endswith("."), name


def test_the_script_is_old_python_with_no_imports_but_the_standard_library():
    tree = ast.parse(assembly.script(), feature_version=(3, 8))
    nodes = list(ast.walk(tree))
    imported = {x.module for x in nodes if isinstance(x, ast.ImportFrom)}
    imported |= {name.name for x in nodes if isinstance(x, ast.Import) for name in x.names}
    assert imported <= sys.stdlib_module_names
    defined = Counter(x.name for x in tree.body if isinstance(x, ast.FunctionDef | ast.ClassDef))
    assigned = (x for x in tree.body if isinstance(x, ast.Assign | ast.AnnAssign))
    stores = (x for each in assigned for x in ast.walk(each) if isinstance(x, ast.Name))
    defined.update(x.id for x in stores if isinstance(x.ctx, ast.Store))
    assert [name for name, count in defined.items() if count + (name in imported) > 1] == []


@pytest.mark.parametrize(
    ("name", "theirs", "ours", "verdict"),
    [
        ("window", value(5.004), value(5), "agrees"),
        ("window", value(5.5), value(5), "differs"),
        ("window", value("nan"), value(5), "differs"),
        ("window", other("error"), value(5), "differs"),
        ("window", other("hang"), value(5), "differs"),
        ("window", value(5), other("crash"), "not asked"),
        ("random_replay", value(1), value(True), "differs"),
        ("graph_count", value(1984), value(2048), "agrees"),
        ("graph_count", value(1000), value(2048), "differs"),
        ("graph_count", value("no limit"), value(2048), "differs"),
        ("total_memory", value(60.97), value(60.96), "agrees"),
        ("total_memory", value(64), value(60.96), "differs"),
        ("half_scale", other("error"), other("error"), "agrees"),
        ("stray_index", other("fault"), other("error"), "agrees"),
        ("half_scale", value(64), other("error"), "differs"),
        ("half_scale", other("crash"), other("error"), "differs"),
        ("second_table", value(1), other("undefined"), "agrees"),
        ("second_table", value(2), other("undefined"), "differs"),
        ("second_table", other("error"), other("undefined"), "differs"),
        ("mask_contents", value(0.0), other("undefined"), "differs"),
        ("sparse_gap", value(4), other("undefined"), "differs"),
        ("sparse_gap", value(2), other("undefined"), "agrees"),
        ("window", value(5), unasked("it needs Triton"), "not asked"),
        ("window", value(5), unasked(f"{CONTROL_FAILED}: LaunchError"), "differs"),
        ("window", value(5), unasked(f"{CONTROL_FAILED}: UnsupportedError"), "open"),
        ("sparse_gap", other("fault"), other("undefined"), "agrees"),
        ("both_send", other("hang"), other("undefined"), "agrees"),
        ("both_send", other("error"), other("undefined"), "agrees"),
        ("both_send", value("through"), other("undefined"), "differs"),
        ("integer_product", value(4), other("not modelled"), "open"),
        ("integer_product", other("error"), other("not modelled"), "open"),
    ],
)
def test_verdicts(name, theirs, ours, verdict):
    assert judge(QUESTIONS[name], theirs, ours)[0] == verdict


def test_one_changed_number_is_seen_however_deep_it_lies():
    rng = random.Random(0)
    for _ in range(200):
        x, sign = rng.uniform(-9, 9), rng.choice([-1, 1])
        near, far = x + 0.09 * sign, x + 0.11 * sign
        for _ in range(rng.randrange(4)):
            wrap = rng.choice([lambda y: [1, y], lambda y: [y, "inf"], lambda y: {"a": 1, "b": y}])
            x, near, far = map(wrap, (x, near, far))
        assert close(x, near, 0.1) and not close(x, far, 0.1) and not close([x], [x, x], 0.1)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (AttributeError("module 'torch_npu' has no attribute 'npu_geglu'"), "not asked"),
        (TypeError("unexpected keyword argument 'dynamic'"), "not asked"),
        (RuntimeError("Unknown keyword argument 'renorm' for operator"), "not asked"),
        (RuntimeError("aclnnX or aclnnXGetWorkspaceSize not in libopapi.so"), "not asked"),
        (RuntimeError("NPU out of memory. Tried to allocate 32 MiB"), "not asked"),
        (RuntimeError("call aclnnX failed, error code is 161002"), "error"),
        (NotImplementedError("Could not run 'npu::npu_geglu' with the 'CPU' backend"), "error"),
        (RuntimeError("stream synchronize failed, error code:507035"), "fault"),
        (RuntimeError("code is 161002 [ERROR] (PID:507123, Device:0) [PID: 507123]"), "error"),
    ],
)
def test_a_missing_call_is_no_refusal(error, kind):
    assert outcomes.failure(error)["kind"] == kind


def test_errors_keep_their_cause_and_lose_names_addresses_and_paths(monkeypatch):
    monkeypatch.setenv("USER", "lwei")
    monkeypatch.setenv("HOME", "/home/Li Quan")
    monkeypatch.setattr(socket, "gethostname", lambda: "Atlas-17")
    private = [
        *("/data/secret/x.py:3", "'/mnt/a secret'", "/mnt/my secret work/x", "/home/Li Quan"),
        *("../secret/x", r"C:\secret", "LWEI", "job_lwei_3", "atlas-17.secret.com", "a@secret.cn"),
        *("10.88.0.1", "[fe80::88:1]", "secret-node:29500", "file:///secret"),
    ]
    rng = random.Random(0)
    for _ in range(100):
        text = privacy.scrubbed(f"aten::mm 161002 {' and '.join(rng.sample(private, 3))} failed")
        assert text.startswith("aten::mm 161002 ") and text.endswith(" failed")
        assert not any(x in text.lower() for x in ("secret", "lwei", "atlas", "88", "quan")), text
    assert len(privacy.scrubbed("word " * 10**5)) == privacy.MOST_CHARACTERS


@pytest.fixture
def probe(tmp_path, capfd, monkeypatch):
    """Compares a file with a simulator whose every answer is 5."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(simulated, "ask", lambda _, names: dict.fromkeys(names, value(5)))

    def compare(*flags, **changes):
        record = {"format": "sim-npu probe", "version": 1, "chip": "Ascend910B3", "versions": {}}
        Path("answers.json").write_text(json.dumps(record | {"answers": {}} | changes), "utf-16")
        return cli.main(["probe", "answers.json", *flags]), "".join(capfd.readouterr())

    return compare


def test_the_status_is_0_only_if_something_agrees_and_nothing_differs(probe):
    rest = {"sink": other("not asked"), "later\n\x1b[2J": value(1)}
    status, out = probe(answers=rest)
    assert status == 1 and "Nothing was compared" in out
    status, out = probe(answers=rest | {"window": value(5)})
    assert status == 0 and "sink: words" in out and "no such question" in out and "\x1b" not in out
    status, out = probe("--json", answers={"window": value(5), "large_k": value(4)})
    differing = [x["rule"] for x in json.loads(out)["questions"] if x["verdict"] == "differs"]
    assert (status, differing) == (1, ["TopKTopP"])
    assert probe("--chip=A3", chip="Ascend950", answers={"window": value(5)})[0] == 0


@pytest.mark.parametrize("answer", [value(None), value(float("nan")), {"kind": "error"}])
def test_an_answer_that_was_edited_by_hand_differs(probe, answer):
    status, out = probe("--json", answers={"window": answer})
    assert status == 1 and json.loads(out)["counts"]["differs"] == 1
    assert "window differs" in probe(answers={"window": answer})[1]


def test_the_simulators_own_answers_have_no_margin(probe):
    answers = {"graph_count": value(6)}
    assert probe(answers=answers)[0] == 0
    assert probe(answers=answers, versions={"sim_npu": "1"})[0] == 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"format": "other"}, "not a probe's answers"),
        ({"version": 2}, "expected version 1"),
        ({"chip": "Ascend950"}, "--chip says"),
        ({"answers": []}, '"answers" is missing'),
        ({"answers": {"window": 5}}, "'window' is malformed"),
        ({"answers": {"window": {"kind": "value"}}}, "'window' is malformed"),
        ({"answers": {"window": {"kind": []}}}, "'window' is malformed"),
        ({"answers": {"window": value(10**400)}}, "'window' is malformed"),
    ],
)
def test_a_bad_file_is_refused(probe, changes, words):
    status, out = probe(**changes)
    assert status == 2 and words in out


def test_the_script_replaces_only_a_script(probe, capfd):
    Path("npu_probe.py").touch()
    assert cli.main(["probe"]) == cli.main(["probe"]) == 0
    assert Path("npu_probe.py").read_text() == assembly.script()
    assert cli.main(["probe", "npu_probe.py"]) == 2 and "--script names" in capfd.readouterr().err
    Path("train.py").write_text("mine")
    assert cli.main(["probe", "--script=train.py"]) == 2 and Path("train.py").read_text() == "mine"
