import os
import sys

import pytest

from sim_npu import Finding, _allowances
from sim_npu.verdict.allow import Allowance

RACE = Finding("stream.race", "error", "", "/home/src/project/src/engine/step.py", 3)


@pytest.mark.parametrize(
    ("glob", "covers"),
    [
        *((glob, True) for glob in ("", "*", "step.py", "*/step.py", "engine/*.py", "src/*")),
        *((glob, True) for glob in ("./src", "src/**/step.py", "src/engine/**/*.py", "/home/*")),
        *((glob, False) for glob in ("tep.py", "other.py", "tests/*", "src/*.pyi", "project/*")),
    ],
)
def test_places(glob, covers):
    assert Allowance("stream.race", glob, "/home/src/project").covers(RACE) == covers


def test_a_package_is_named_from_the_import_path(monkeypatch):
    allowance = Allowance("stream.race", "src/engine/*", "/elsewhere")
    deeper = Finding("stream.race", "error", "", "/site[1]/src/engine/a/b.py", 1)
    assert not allowance.covers(deeper)
    monkeypatch.setattr(sys, "path", ["/site[1]"])
    assert allowance.covers(deeper)


@pytest.mark.parametrize(
    ("rule", "covers"),
    [("torch_npu.npu_x", True), ("npu_x", True), ("unsupported", True), ("x", False)],
)
def test_names(rule, covers):
    lacking = Finding("torch_npu.npu_x", "unsupported", "")
    assert Allowance(rule, "", "/").covers(lacking) == covers
    assert not Allowance(rule, "", "/").covers(RACE)
    assert not Allowance(rule, "*.py", "/").covers(lacking)


def test_the_nearest_table_upwards_joins_the_flags(tmp_path):
    (inner := tmp_path / "inner").mkdir()
    (inner / "pyproject.toml").write_text("[project]\nname = 'x'\n")
    table = "[tool.sim-npu]\r\nallow = ['stream.race@a@b.py']\r\n"
    (tmp_path / "pyproject.toml").write_bytes(table.encode("utf-8-sig"))
    assert _allowances.gather(["npu_x"], inner) == [
        ("npu_x", "", os.getcwd()),
        ("stream.race", "a@b.py", str(tmp_path)),
    ]


@pytest.mark.parametrize(
    "text", ["allow = 'stream.race'", "alow = []", "allow = [1]", "allow = ['@x']", "allow = ["]
)
def test_a_bad_table_is_refused_by_its_file(tmp_path, text):
    (tmp_path / "pyproject.toml").write_text(f"[tool.sim-npu]\n{text}")
    with pytest.raises(ValueError, match=r"pyproject\.toml: "):
        _allowances.gather([], tmp_path)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("stream.rcae", "Did you mean stream.race"),
        ("aten.axes", "device itself refuses"),
        ("stream_race", "Did you mean"),
    ],
)
def test_only_findings_can_be_allowed(rule, message):
    fine = ["stream.race", "torch.npu.MemPool", "npu_x", "unsupported", "aten.cumsum"]
    _allowances.check(Allowance(each, "", "") for each in fine)
    with pytest.raises(ValueError, match=message):
        _allowances.check([Allowance(rule, "", "")])
