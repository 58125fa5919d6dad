"""The script that lists what a client needs and the stand-in lacks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

SCRIPT = Path(__file__).parents[1] / "scripts" / "missing_names.py"
CLIENT = """\
import os, torch, torch_npu as device
from importlib import import_module
from torch_npu.profiler.dynamic_profile import step
from . import own
import client.own, no_such_package.deep
from vllm_ascend.vllm_ascend_C import no_allocator
raise SystemExit("It must not be imported. torch_npu.in_a_string")
device.npu_rms_norm, device.npu_nothing(1).real, torch.npu.Stream.wait_stream
calls = torch.ops._C_ascend
calls.device_print.default, calls.no_call.default, torch.ops.npu.npu_swiglu.no_overload
def probe():
    ops = import_module("cann_ops_transformer.ops")
    return getattr(ops, "flash_mla", None), hasattr(torch.npu, "no_query"), device.npu_nothing
calls.given_by_the_client = probe
"""


def run(*arguments):
    return subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True)


def test_names_are_followed_through_imports_aliases_and_probes(tmp_path):
    (folder := tmp_path / "client").mkdir()
    (folder / "a.py").write_text(CLIENT)
    (folder / "b.py").write_bytes("# coding: latin-1\r\n# é\r\nimport acl.no\r\n".encode("latin-1"))
    (folder / "c.py").write_text("def (")
    done = run(folder, "--json")
    assert {row["name"]: (row["state"], row["first_use"]) for row in json.loads(done.stdout)} == {
        "torch_npu.profiler.dynamic_profile.step": ("refuses", "a.py:3"),
        "no_such_package": ("not installed", "a.py:5"),
        "vllm_ascend.vllm_ascend_C.no_allocator": ("absent", "a.py:6"),
        "torch_npu.npu_nothing": ("absent", "a.py:8"),
        "torch.ops._C_ascend.no_call": ("absent", "a.py:10"),
        "torch.ops.npu.npu_swiglu.no_overload": ("absent", "a.py:10"),
        "cann_ops_transformer.ops.flash_mla": ("absent", "a.py:13"),
        "torch.npu.no_query": ("absent", "a.py:13"),
        "acl.no": ("absent", "b.py:3"),
    }
    assert done.returncode == 0 and "Skipped" in done.stderr and "c.py" in done.stderr


def test_a_client_that_is_not_there_is_no_empty_list():
    done = run("no_such_client")
    assert done.returncode == 2 and "no_such_client is neither" in done.stderr
