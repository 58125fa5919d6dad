"""Adds what disaggregation needs to the environment that runs this script, beside vLLM-Ascend.

    python scripts/mooncake_env.py MOONCAKE_VERSION VLLM_ASCEND_VERSION

That is Mooncake, and the plug-in's examples: its proxy is one of them, and is in no package.
"""

import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from environment import arguments, pip
from vllm_env import FROM_SOURCE, WITHOUT_COMPILED_PARTS

from sim_npu.torch_backend.transfer import libraries

EXAMPLES = Path(sys.prefix, "share", "vllm-ascend")


def install_examples(version: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = (*FROM_SOURCE, "--no-binary=vllm-ascend", f"--dest={folder}")
        pip("download", *options, f"vllm-ascend=={version}", **WITHOUT_COMPILED_PARTS)
        with tarfile.open(*Path(folder).glob("*.tar.gz")) as release:
            wanted = [x for x in release if Path(x.name).parts[1:2] == ("examples",)]
            release.extraction_filter = getattr(tarfile, "data_filter", None)  # New in 3.11.4.
            release.extractall(folder, wanted)
        shutil.copytree(next(Path(folder).glob("*/examples")), EXAMPLES, dirs_exist_ok=True)


def main(mooncake: str, vllm_ascend: str) -> None:
    print("Installing Mooncake and the plug-in's examples", flush=True)
    pip("install", "--no-deps", f"mooncake-transfer-engine-non-cuda=={mooncake}")
    install_examples(vllm_ascend)
    if advice := libraries.advice():
        print(f"{advice}\nAll but disaggregation and the cache pool runs without that.")


if __name__ == "__main__":
    main(*arguments(2, __doc__))
