import configparser
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python(*args, cwd, path=""):
    env = os.environ | {"PYTHONPATH": str(path)}
    done = subprocess.run([sys.executable, *args], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_package_is_listed():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    found = {
        ".".join(Path(folder).relative_to(ROOT).parts)
        for folder, _, files in os.walk(ROOT / "sim_npu", followlinks=True)
        if "__init__.py" in files
    }
    assert set(config["options"]["packages"].split()) == found


def test_the_wheel_holds_one_top_level_package_and_runs_anywhere(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    skipped = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=skipped)
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["sim_npu"]
    shipped = {p.relative_to(site / "sim_npu") for p in (site / "sim_npu/configs").rglob("*.*")}
    assert shipped == {p.relative_to(source) for p in (source / "configs").rglob("*.*")}
    packages = Path("sim_npu/torch_backend/packages")
    files = [{p.relative_to(x) for p in (x / packages).rglob("*")} for x in (site, source)]
    assert files[0] == files[1] and any(path.name == "entry_points.txt" for path in files[0])
    script = (
        "import sim_npu.cli as cli; print(cli.__file__);"
        "raise SystemExit(cli.main(['run', '--batch=1', '--context_len=9']))"
    )
    assert python("-c", script, cwd=tmp_path, path=site).startswith(str(site))


def test_importing_the_package_imports_no_jax(tmp_path):
    script = "import sys, sim_npu; print(sim_npu.Status(8).name, 'jax' in sys.modules)"
    assert python("-c", script, cwd=tmp_path).split() == ["ERROR_INVALID_TENSOR_DIM", "False"]


def test_the_clone_does_not_hide_another_package_called_kernels(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "__init__.py").write_text("MAKER = 'other'")
    assert (
        python("-c", "from kernels import MAKER; print(MAKER)", cwd=ROOT, path=tmp_path)
        == "other\n"
    )
