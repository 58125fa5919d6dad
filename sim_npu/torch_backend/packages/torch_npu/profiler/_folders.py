"""The folder of one recorded stretch, laid out as the tools that collect profiles expect."""

import datetime
import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch.distributed as dist

from sim_npu._atomic import write_atomically
from sim_npu.device.timing.trace import NOTICE, Trace

SUFFIX = "_ascend_pt"
LONGEST_WORKER = 226
"""In bytes, so that the time and the suffix still fit into the name of a folder."""
_RECORDED = Path("FRAMEWORK", "sim_npu_trace.json")
"""What stands for the raw data, until the folder is analysed."""
_OUTPUT = "ASCEND_PROFILER_OUTPUT"


def can_be_made(folder: Path) -> bool:
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def is_ours(folder: Path) -> bool:
    return (folder / _RECORDED).is_file()


def _new(parent: Path, worker: str) -> Path:
    while True:
        now = datetime.datetime.now().strftime("%Y%m%d%H%M%S%f")[:-3]
        try:
            (folder := parent / f"{worker}_{now}{SUFFIX}").mkdir(parents=True)
        except FileExistsError:
            if not folder.exists():
                raise
        else:
            return folder


def write(parent: Path, worker: str, trace: Trace, metadata: dict[str, Any]) -> Path:
    folder = _new(parent, worker)
    (folder / _RECORDED).parent.mkdir()
    trace.save(folder / _RECORDED)
    info: dict[str, Any] = {"notice": NOTICE}
    name = "profiler_info"
    if dist.is_initialized():
        info["rank_id"] = dist.get_rank()
        name += f"_{dist.get_rank()}"
    for stem, content in {name: info, "profiler_metadata": metadata}.items():
        with write_atomically(folder / f"{stem}.json") as file:
            file.write(json.dumps(content).encode())
    return folder


def analyse(folder: Path) -> None:
    (output := folder / _OUTPUT).mkdir(exist_ok=True)
    with (
        (folder / _RECORDED).open("rb") as raw,
        write_atomically(output / "trace_view.json") as file,
    ):
        shutil.copyfileobj(raw, file)
    (output / "analyse.done").touch()
