"""Installs sim-npu, vLLM and vLLM-Ascend in the virtual environment that runs this script.

    python scripts/vllm_env.py VLLM_VERSION VLLM_ASCEND_VERSION

Neither client installs as published: one wants CUDA and the other wants CANN. So both are built
from their unmodified source releases with the compiled parts switched off, and without the
dependencies that need the hardware.
"""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TORCH, TORCHVISION = "torch==2.13.0", "torchvision==0.28.0"
BUILD_TOOLS = ("setuptools>=77,<81", "setuptools-scm", "setuptools-rust", "wheel", "jinja2")
PLUGIN_NEEDS = (
    *("numba", "scipy", "pandas", "decorator", "msgpack", "einops", "quart"),
    *("compressed-tensors", "xgrammar", "concurrent-log-handler"),
)
"""What vLLM-Ascend imports. The rest of its list needs the hardware, or only builds it."""

WITHOUT_COMPILED_PARTS = {
    "VLLM_TARGET_DEVICE": "empty",
    "COMPILE_CUSTOM_KERNELS": "0",
    "SOC_VERSION": os.environ.get("SOC_VERSION", "ascend910b2"),
    "PATH": str(Path(sys.executable).parent),  # Without cargo, vLLM skips its optional Rust parts.
}


def pip(*arguments: str, **environment: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", *arguments]
    if subprocess.run(command, env=os.environ | environment, check=False).returncode:
        sys.exit("pip failed, for the reason above. Run this again once that is mended.")


def build(name: str, version: str, **environment: str) -> None:
    print(f"Building {name} {version}", flush=True)
    options = ("--no-deps", "--no-build-isolation", "--no-cache-dir", f"--no-binary={name}")
    pip(*options, "--force-reinstall", f"{name}=={version}", **WITHOUT_COMPILED_PARTS | environment)


def dependencies() -> list[str]:
    """All that vLLM asks for, and the exact `transformers` that vLLM-Ascend needs."""
    engine, plugin = (importlib.metadata.requires(name) or [] for name in ("vllm", "vllm-ascend"))
    pinned = [line for line in plugin if line.startswith("transformers")]
    return [*(line for line in engine if "extra ==" not in line), *pinned, *PLUGIN_NEEDS]


def install_torchvision() -> None:
    pip("--no-deps", TORCHVISION)
    probe = [sys.executable, "-c", "import torchvision"]
    if subprocess.run(probe, capture_output=True, check=False).returncode:
        site = Path(sysconfig.get_path("purelib"))
        shutil.copy(ROOT / "scripts/torchvision_on_cpu.py", site)
        (site / "torchvision_on_cpu.pth").write_text("import torchvision_on_cpu\n")


def set_defaults() -> None:
    """From PyTorch 2.12, vLLM caches graphs in a form that the plug-in cannot load.

    Plug-ins that were made for such a PyTorch turn that off themselves, and older ones do not.
    """
    line = 'import os; os.environ.setdefault("VLLM_USE_MEGA_AOT_ARTIFACT", "0")\n'
    Path(sysconfig.get_path("purelib"), "vllm_defaults.pth").write_text(line)


def main(vllm: str, vllm_ascend: str) -> None:
    print("Installing sim-npu, PyTorch and Triton", flush=True)
    pip(TORCH, "pytest", *BUILD_TOOLS, "--editable", f"{ROOT}[triton]")
    build("vllm", vllm, VLLM_VERSION_OVERRIDE=vllm)
    build("vllm-ascend", vllm_ascend)
    print("Installing their dependencies", flush=True)
    pip("--no-warn-conflicts", TORCH, *dependencies())
    install_torchvision()
    set_defaults()


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.prefix == sys.base_prefix:
        sys.exit(__doc__)
    main(*sys.argv[1:])
