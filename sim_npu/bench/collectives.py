"""An all-reduce between two processes, through the `hccl` back end and on bare Gloo."""

import importlib
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from sim_npu import torch_backend
from sim_npu.bench.harness import Bench, Workload
from sim_npu.bench.report import Figure, Measurement

_BYTES, _CALLS = 16 << 20, 8


def _rank(rank: int, folder: str, rounds: int) -> list[float]:
    torch_backend.install(devices=2)
    torch, dist = map(importlib.import_module, ("torch", "torch.distributed"))
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", f"file://{folder}/store", rank=rank, world_size=2)
    host, times = torch.zeros(_BYTES // 4), list[float]()
    contenders = (host.npu(), None), (host, dist.new_group(backend="gloo"))
    for tensor, group in contenders * (rounds * _CALLS):
        start = time.perf_counter()
        dist.all_reduce(tensor, group=group)
        times.append(time.perf_counter() - start)
    dist.destroy_process_group()
    return [statistics.median(times[first::2]) for first in (0, 1)]


def _all_reduce(bench: Bench) -> Measurement:
    processes = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as folder, processes:
        (ours, gloo), _ = processes.map(_rank, range(2), [folder] * 2, [bench.rounds] * 2)
    ratio = Figure("time / Gloo", ours / gloo, "<=", 1.5)
    return Measurement(ours, _BYTES // 4, _BYTES, [ratio], {"Gloo": gloo})


WORKLOADS = (Workload("all-reduce", "16 MiB between 2 ranks", _all_reduce, needs_torch=True),)
