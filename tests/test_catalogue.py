import ast
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import sim_npu as npu
from sim_npu import catalogue
from sim_npu.ops.define import registry

WITHOUT_TORCH = """
import json, sys
sys.modules.update(torch=None, triton=None)
from sim_npu import catalogue
print(json.dumps(list(catalogue.by_rule_name())))
"""
PLUGIN = """
from sim_npu import ops

@ops.register
class {}(ops.Operator):
    pass
"""


def names_in_source():
    """Each string that looks like a rule's name, where a call would take one."""
    for path in Path(npu.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if not isinstance(node, ast.Call):
                continue
            callee = ast.unparse(node.func)
            named = node.args[3:] if callee == "LaunchError" else node.args[:1]
            if len(node.args) < 2 or "." in callee or callee == "read":  # That names a weight.
                continue
            for each in named:
                if re.fullmatch(r"'[a-z][a-z0-9-]*\.[a-z][a-z0-9-]*'", ast.unparse(each)):
                    yield each.value


def test_every_name_in_the_source_is_known_without_torch():
    known = json.loads(subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH]))
    names = set(names_in_source())
    assert {"model.head-split", "hccl.size", "triton.stray-load", "mla.heads"} <= names
    assert sorted(names - set(known)) == [], "Define it as a Refusal or a Check, or add a mode."


def test_a_refusal_is_explained_as_it_is_raised(device):
    with pytest.raises(npu.LaunchError) as caught:
        npu.Context(device, streams=[])
    (rule,) = npu.explain(caught.value.rule)["rules"]
    assert (rule["status"], rule["phase"]) == (caught.value.status.name, caught.value.phase)
    assert caught.value.message.endswith(rule["fix"])
    assert npu.explain("ringmla")["name"] == "RingMLA"


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    npu.ops.operators()
    for table in ("_OPERATORS", "_ORIGINS"):
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))

    def load(file, name, module="plugin"):
        (tmp_path / file).write_text(PLUGIN.format(name))
        return runpy.run_path(str(tmp_path / file), run_name=module)[name]

    return load


@pytest.mark.parametrize("name", ["Rope", "ROPEOperation", "Mine"])
def test_a_taken_name_is_refused(plugin, name):
    plugin("first.py", "Mine")
    holder = registry.find(name)
    with pytest.raises(ValueError, match=f"taken by {holder.__name__} in .*Rename"):
        plugin("second.py", name)
    assert registry.find(name) is holder


def test_a_class_or_its_file_may_register_again(plugin):
    npu.ops.register(plugin("first.py", "Mine"))
    again = plugin("first.py", "Mine", "__other__")
    assert registry.find("Mine") is again


def test_an_operator_lists_the_sizes_of_its_generated_inputs():
    assert catalogue.explain("Linear")["sample"] == "Sizes: `m`, `k`, `n`, `batch`, `nz`."
    assert "`hidden`" in catalogue.explain("MlaPreprocess")["sample"]
