"""The manual's Python blocks and commands run, page by page, and its links lead somewhere."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.numpy
from helpers import mla

import sim_npu as npu
from sim_npu import cli

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "BUILD.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


def blocks(page, language="python"):
    pattern = rf"^```{language}\n(.*?)^```"
    return re.findall(pattern, page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_python_blocks_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page)))
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def commands(page):
    """Each `sim-npu` line of the page's shell blocks, as arguments."""
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    lines = (shlex.split(line, comments=True) for line in text.splitlines())
    return [words[1:] for words in lines if words[:1] == ["sim-npu"]]


@pytest.fixture
def users_files(tmp_path, monkeypatch):
    """The files that the manual's commands take for granted, in the current directory."""
    monkeypatch.chdir(tmp_path)
    sizes = {
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    }
    Path("config.json").write_text(json.dumps(sizes | {"num_attention_heads": 128}))
    Path("docs").mkdir()
    Path("examples").symlink_to(ROOT / "examples")
    shutil.copy(ROOT / "tests/serving/timings.csv", "mine.csv")
    shutil.copy(ROOT / "tests/files/kernel_details.csv", ".")
    Path("my_tables").mkdir()
    for folder in (".", "my_tables"):
        shutil.copy(ROOT / "configs/cases/mla.csv", folder)
    shutil.copy(ROOT / "tests/graph/version_1.json", "project.json")
    inputs = npu.testing.make_inputs(mla(), lengths=[300, 129])
    safetensors.numpy.save_file(inputs, "step.safetensors")
    with npu.dump_launches(device := npu.Device(), "msit_dump_20250101_120000"):
        npu.testing.launch(mla(), inputs, device)
    pytest.importorskip("msprobe_dumps").write_example(Path("msprobe_dump/step0/rank0"))


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_commands_run(page, users_files):
    """Those that take minutes or several processes have other tests; here they only parse."""
    for argv in commands(page):
        if argv[0] == "bench" or argv == ["cases"] or "--mesh" in " ".join(argv):
            argv.insert(1, "--help")
        assert cli.main(argv) == 0, argv


def test_the_table_of_calls_is_current_and_complete():
    pytest.importorskip("torch")
    page = subprocess.check_output([sys.executable, ROOT / "scripts/calls_page.py"], text=True)
    assert page == (ROOT / "docs/calls.md").read_text(), "Regenerate it with `make docs`."
    assert "|  |" not in page and "partial(" not in page
