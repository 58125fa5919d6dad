"""What the scripts share that install a client in the virtual environment that runs them."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SITE = Path(sysconfig.get_path("purelib"))
TORCH, TORCHVISION = "torch==2.13.0", "torchvision==0.28.0"


def check_system(client: str) -> None:
    """Triton publishes wheels for these systems alone, and no source release."""
    system, machine, (libc, version) = platform.system(), platform.machine(), platform.libc_ver()
    recent = libc == "glibc" and [*map(int, version.split(".")[:2])] >= [2, 27]
    if system == "Linux" and machine in ("x86_64", "aarch64") and recent:
        return
    here = f"{system.replace('Darwin', 'macOS')} on {machine}"
    if system == "Linux":
        here += f" with glibc {version}" if libc == "glibc" else " without glibc"
    sys.exit(
        f"{client} needs Triton, which has no wheel for this system ({here}). "
        "Nothing was installed.\nUse Linux on x86_64 or aarch64 with glibc 2.28 or later, as "
        "PyTorch needs; a container will do. `make run` and `make test` need no Triton."
    )


def pip(verb: str, *words: str, **environment: str) -> None:
    command = [sys.executable, "-m", "pip", verb, "--quiet", *words]
    if subprocess.run(command, env=os.environ | environment, check=False).returncode:
        sys.exit("pip failed, for the reason above. Run this again once that is mended.")


def install_torchvision() -> None:
    pip("install", "--no-deps", TORCHVISION)
    probe = [sys.executable, "-c", "import torchvision"]
    if subprocess.run(probe, capture_output=True, check=False).returncode:
        shutil.copy(ROOT / "scripts/torchvision_on_cpu.py", SITE)
        (SITE / "torchvision_on_cpu.pth").write_text("import torchvision_on_cpu\n")


def arguments(count: int, usage: str | None) -> list[str]:
    """The script's own. Outside a virtual environment it must not run."""
    if len(sys.argv) != count + 1 or sys.prefix == sys.base_prefix:
        sys.exit(usage)
    return sys.argv[1:]
