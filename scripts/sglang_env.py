"""Installs sim-npu, SGLang and its kernel package in the virtual environment that runs this script.

    python scripts/sglang_env.py SGLANG_VERSION KERNEL_SOURCE

KERNEL_SOURCE is a folder, a git URL that may end in @REVISION, or "" for the default. SGLang's
wheel is installed as published, but without the dependencies that need CUDA.
"""

import importlib.metadata
import re
import sys
from pathlib import Path

import sglang_kernels
from environment import ROOT, SITE, TORCH, arguments, check_system, install_torchvision, pip

HOME = Path(sys.prefix)
NEEDS = (
    *("aiohttp", "compressed-tensors", "dill", "easydict", "einops", "fastapi", "gguf", "IPython"),
    *("jsonschema", "msgspec", "openai", "openai-harmony", "orjson", "partial_json_parser"),
    *("pillow", "prometheus-client", "psutil", "pybase64", "python-multipart", "pyzmq"),
    *("requests", "sentencepiece", "setproctitle", "soundfile", "tiktoken", "tokenizers"),
    *("transformers", "uvicorn", "uvloop", "watchfiles", "xgrammar", "xxhash", "zstandard"),
)
"""What SGLang imports to serve text. The rest of its list is for CUDA, or for other features."""


def get_kernels(source: str) -> None:
    """A failure leaves its reason in a file, by which the tests tell it from any other."""
    note = HOME / "no-kernels.txt"
    try:
        sglang_kernels.install(source, SITE)
    except sglang_kernels.Unavailable as reason:
        note.write_text(
            f"Could not get SGLang's kernel package from {source or sglang_kernels.TESTED}\n"
            f"{reason}\nSet SGL_KERNEL_NPU to a checkout of sgl-project/sgl-kernel-npu, or to a "
            "git URL that needs no password, as in: make sglang-env SGL_KERNEL_NPU=DIR_OR_URL"
        )
        sys.exit(note.read_text())


def dependencies() -> list[str]:
    """Each in the version that SGLang asks for."""
    lines = [line for line in importlib.metadata.requires("sglang") or [] if ";" not in line]
    asked = {re.split(r"[^\w-]", line)[0]: line for line in lines}
    return [asked.get(name, name) for name in NEEDS]


def install_packages(version: str) -> None:
    print(f"Installing sim-npu, PyTorch, Triton and SGLang {version}", flush=True)
    pip("install", "--no-deps", "--only-binary=sglang", f"sglang=={version}")
    importlib.invalidate_caches()
    pip("install", "--no-warn-conflicts", TORCH, *dependencies(), "--editable", f"{ROOT}[triton]")
    install_torchvision()


def main(version: str, kernels: str) -> None:
    check_system("SGLang's Ascend back end")
    get_kernels(kernels)
    stamp, wanted = HOME / ".installed-sglang", repr((version, TORCH, NEEDS, str(ROOT)))
    if not (stamp.is_file() and stamp.read_text() == wanted):
        stamp.unlink(missing_ok=True)
        install_packages(version)
        stamp.write_text(wanted)


if __name__ == "__main__":
    main(*arguments(2, __doc__))
