"""Runs a function of a test module on several ranks, as `sim-npu exec torchrun` would."""

import importlib
import json
import os
import socket
import subprocess
import sys
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[3]
LOCAL = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run(module, names, size, folder, chip="Ascend910B2", backend="hccl"):
    """For each function, what each rank returned or raised. Each has a group of its own."""
    command = [sys.executable, __file__, module, folder, chip, backend, str(size)]
    env = os.environ | LOCAL | {"PYTHONPATH": str(ROOT)}
    ranks = [subprocess.Popen([*command, str(rank), *names], env=env) for rank in range(size)]
    try:
        for rank in ranks:
            rank.wait(300)
    finally:
        for rank in ranks:
            rank.kill()

    def outcome(name, rank):
        path = Path(folder, f"{name}.{rank}")
        return json.loads(path.read_text()) if path.exists() else "exited"

    return {name: [outcome(name, rank) for rank in range(size)] for name in names}


def main(module, folder, chip, backend, size, rank, *names):
    import torch
    import torch.distributed as dist

    import sim_npu

    size, rank = int(size), int(rank)
    device = sim_npu.torch_backend.install(sim_npu.Device(chip, sanitize="strict"), devices=size)
    torch.npu.set_device(rank)
    for name in names:
        dist.init_process_group(backend, f"file://{folder}/{name}", rank=rank, world_size=size)
        try:
            result = getattr(importlib.import_module(module), name)(rank, size)
        except sim_npu.NpuError as error:
            result = str(error)
        except Exception:
            result = traceback.format_exc()
        Path(folder, f"{name}.{rank}").write_text(json.dumps(result))
        device.sanitizer.clear()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
