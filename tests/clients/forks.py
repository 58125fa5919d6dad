"""Runs a job in new processes, since accelerate and DeepSpeed keep one device and group for life.

They are forked from a server that has imported the clients, and has never used the device.
"""

import contextlib
import multiprocessing
import os
import pickle
import pkgutil
import socket
from concurrent.futures import ProcessPoolExecutor

import torch

import sim_npu

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("deepspeed", "peft", "transformers.trainer", "transformers.models.qwen3.modeling_qwen3"),
        *("torch._inductor.compile_fx", "pytest", "sim_npu.torch_backend.processes.children"),
    ]
)


def _run(environment, job, args, kwargs):
    os.environ |= environment
    torch.set_num_threads(1)
    sim_npu.torch_backend.install(devices=int(environment.get("WORLD_SIZE", 1)))
    # As bytes: multiprocessing would share a tensor, which ends with this process.
    return pickle.dumps(pkgutil.resolve_name(job)(*args, **kwargs))


def _in_each(environments, job, args, kwargs):
    name = f"{job.__module__.removeprefix('tests.')}:{job.__name__}"  # `tests` is on the path.
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, _CONTEXT)) for _ in environments]
        futures = [
            pool.submit(_run, environment, name, args, kwargs)
            for pool, environment in zip(pools, environments, strict=True)
        ]
        return [pickle.loads(each.result()) for each in futures]


def alone(job, *args, **kwargs):
    return _in_each([{}], job, args, kwargs)[0]


def on_ranks(count, job, *args, **kwargs):
    """Each rank's result. They have the variables that a launcher sets."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count))
    ranks = [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(count)]
    return _in_each(ranks, job, args, kwargs)
