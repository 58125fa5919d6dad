"""A user's trainer: `trainer.py URL BACKEND ENGINE_RANKS MODEL...`, for a server that is running.

It sends the first model packed and the second unpacked. After each it prints a line, and waits
for one.
"""

import socket
import sys

import requests
import torch
from transformers import AutoModelForCausalLM
from vllm.distributed.weight_transfer.base import ModuleSource
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory
from vllm_ascend.distributed.weight_transfer import register_engine
from vllm_ascend.distributed.weight_transfer.hccl_engine import HCCLTrainerInitInfo
from vllm_ascend.distributed.weight_transfer.npu_ipc_engine import NPUIPCTrainerInitInfo

BUFFER_BYTES = 4 << 20
"""The models do not fit, so that the buffer is refilled."""


def settings(backend, ranks, packed):
    shared = {"rank": 0, "packed": packed, "packed_buffer_size_bytes": BUFFER_BYTES}
    if backend == "npu_ipc":
        return NPUIPCTrainerInitInfo(**shared)
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    return HCCLTrainerInitInfo(
        master_address=host, master_port=port, world_size=ranks + 1, **shared
    )


def main(url, backend, ranks, *folders):
    torch.accelerator.set_device_index(0 if backend == "npu_ipc" else int(ranks))
    register_engine()
    for folder, packed in zip(folders, (True, False), strict=True):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to("npu")
        engine = WeightTransferTrainerFactory.trainer_init(
            settings(backend, int(ranks), packed),
            client=HTTPVLLMWeightSyncClient(url),
            source=ModuleSource(model),
        )
        requests.post(f"{url}/pause", timeout=300).raise_for_status()
        engine.send_weights()
        requests.post(f"{url}/resume", timeout=300).raise_for_status()
        engine.shutdown()
        print("sent", flush=True)
        input()


if __name__ == "__main__":
    main(*sys.argv[1:])
