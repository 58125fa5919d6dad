"""Installs sim-npu, vLLM and vLLM-Ascend in the virtual environment that runs this script.

    python scripts/vllm_env.py VLLM_VERSION VLLM_ASCEND_VERSION

Neither client installs as published: one wants CUDA and the other wants CANN. So both are built
from their unmodified source releases with the compiled parts switched off, and without the
dependencies that need the hardware.
"""

import importlib.metadata
import os
import platform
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

FROM_SOURCE = ("--no-deps", "--no-build-isolation", "--no-cache-dir")
WITHOUT_COMPILED_PARTS = {
    "VLLM_TARGET_DEVICE": "empty",
    "COMPILE_CUSTOM_KERNELS": "0",
    "SOC_VERSION": os.environ.get("SOC_VERSION", "ascend910b2"),
    "PATH": str(Path(sys.executable).parent),  # Without cargo, vLLM skips its optional Rust parts.
}


def check_system() -> None:
    """Triton publishes wheels for these systems alone, and no source release."""
    system, machine, (libc, version) = platform.system(), platform.machine(), platform.libc_ver()
    recent = libc == "glibc" and [*map(int, version.split(".")[:2])] >= [2, 27]
    if system == "Linux" and machine in ("x86_64", "aarch64") and recent:
        return
    here = f"{system.replace('Darwin', 'macOS')} on {machine}"
    if system == "Linux":
        here += f" with glibc {version}" if libc == "glibc" else " without glibc"
    sys.exit(
        f"vLLM-Ascend needs Triton, which has no wheel for this system ({here}). "
        "Nothing was installed.\nUse Linux on x86_64 or aarch64 with glibc 2.28 or later, as "
        "PyTorch needs; a container will do. `make run` and `make test` need no Triton."
    )


def pip(verb: str, *arguments: str, **environment: str) -> None:
    command = [sys.executable, "-m", "pip", verb, "--quiet", *arguments]
    if subprocess.run(command, env=os.environ | environment, check=False).returncode:
        sys.exit("pip failed, for the reason above. Run this again once that is mended.")


def build(name: str, version: str, **environment: str) -> None:
    print(f"Building {name} {version}", flush=True)
    options = (*FROM_SOURCE, f"--no-binary={name}", "--force-reinstall")
    pip("install", *options, f"{name}=={version}", **WITHOUT_COMPILED_PARTS | environment)


def dependencies() -> list[str]:
    """All that vLLM asks for, and the exact `transformers` that vLLM-Ascend needs."""
    engine, plugin = (importlib.metadata.requires(name) or [] for name in ("vllm", "vllm-ascend"))
    pinned = [line for line in plugin if line.startswith("transformers")]
    return [*(line for line in engine if "extra ==" not in line), *pinned, *PLUGIN_NEEDS]


def install_torchvision(site: Path) -> None:
    pip("install", "--no-deps", TORCHVISION)
    probe = [sys.executable, "-c", "import torchvision"]
    if subprocess.run(probe, capture_output=True, check=False).returncode:
        shutil.copy(ROOT / "scripts/torchvision_on_cpu.py", site)
        (site / "torchvision_on_cpu.pth").write_text("import torchvision_on_cpu\n")


def set_defaults(site: Path) -> None:
    """From PyTorch 2.12, vLLM compiles ahead of time in a way that older plug-ins cannot serve.

    One that was made for such a PyTorch is known by its setting `VLLM_USE_MEGA_AOT_ARTIFACT`.
    """
    file, sources = site / "vllm_defaults.pth", site.glob("vllm_ascend/**/*.py")
    if any(b"VLLM_USE_MEGA_AOT_ARTIFACT" in path.read_bytes() for path in sources):
        file.unlink(missing_ok=True)
    else:
        file.write_text('import os; os.environ.setdefault("VLLM_USE_AOT_COMPILE", "0")\n')


def main(vllm: str, vllm_ascend: str) -> None:
    check_system()
    print("Installing sim-npu, PyTorch and Triton", flush=True)
    pip("install", TORCH, "pytest", *BUILD_TOOLS, "--editable", f"{ROOT}[triton]")
    build("vllm", vllm, VLLM_VERSION_OVERRIDE=vllm)
    build("vllm-ascend", vllm_ascend)
    print("Installing their dependencies", flush=True)
    pip("install", "--no-warn-conflicts", TORCH, *dependencies())
    site = Path(sysconfig.get_path("purelib"))
    install_torchvision(site)
    set_defaults(site)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.prefix == sys.base_prefix:
        sys.exit(__doc__)
    main(*sys.argv[1:])
