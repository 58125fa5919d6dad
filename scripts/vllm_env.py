"""Installs sim-npu, vLLM and vLLM-Ascend in the virtual environment that runs this script.

    python scripts/vllm_env.py VLLM_VERSION VLLM_ASCEND_VERSION

Neither client installs as published: one wants CUDA and the other wants CANN. So both are built
from their unmodified source releases with the compiled parts switched off, and without the
dependencies that need the hardware.
"""

import importlib.metadata
import os
import sys
from pathlib import Path

from environment import ROOT, SITE, TORCH, arguments, check_system, install_torchvision, pip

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


def build(name: str, version: str, **environment: str) -> None:
    print(f"Building {name} {version}", flush=True)
    options = (*FROM_SOURCE, f"--no-binary={name}", "--force-reinstall")
    pip("install", *options, f"{name}=={version}", **WITHOUT_COMPILED_PARTS | environment)


def dependencies() -> list[str]:
    """All that vLLM asks for, and the exact `transformers` that vLLM-Ascend needs."""
    engine, plugin = (importlib.metadata.requires(name) or [] for name in ("vllm", "vllm-ascend"))
    pinned = [line for line in plugin if line.startswith("transformers")]
    return [*(line for line in engine if "extra ==" not in line), *pinned, *PLUGIN_NEEDS]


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
    check_system("vLLM-Ascend")
    print("Installing sim-npu, PyTorch and Triton", flush=True)
    pip("install", TORCH, "pytest", *BUILD_TOOLS, "--editable", f"{ROOT}[triton]")
    build("vllm", vllm, VLLM_VERSION_OVERRIDE=vllm)
    build("vllm-ascend", vllm_ascend)
    print("Installing their dependencies", flush=True)
    pip("install", "--no-warn-conflicts", TORCH, *dependencies())
    install_torchvision()
    set_defaults(SITE)


if __name__ == "__main__":
    main(*arguments(2, __doc__))
