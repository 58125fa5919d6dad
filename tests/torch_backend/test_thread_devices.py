"""Each thread starts on `npu:0`, whichever device its process works on."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sim_npu as npu

USES_THE_CURRENT_ONE = {
    "synchronize": lambda: torch.npu.synchronize(),
    "accelerator": lambda: torch.accelerator.synchronize(),
    "current stream": lambda: torch.npu.current_stream().synchronize(),
    "new stream": lambda: torch.npu.Stream(),
    "event": lambda: torch.npu.Event().record(),
    "memory": lambda: torch.npu.mem_get_info(),
    "empty": lambda: torch.empty(2, device="npu"),
    "ones": lambda: torch.ones(2, device="npu"),
    "npu": lambda: torch.ones(2).npu(),
    "to": lambda: torch.ones(2).to("npu"),
}


@pytest.fixture(autouse=True)
def on_the_second_device(device):
    npu.torch_backend.install(devices=2)
    torch.npu.set_device(1)
    yield
    npu.torch_backend.install(devices=1)


def in_a_thread(function, **options):
    with ThreadPoolExecutor(1, "receiver", **options) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize("call", USES_THE_CURRENT_ONE.values(), ids=USES_THE_CURRENT_ONE)
def test_a_thread_must_set_its_device_before_it_uses_the_current_one(call):
    with pytest.raises(npu.SanitizerError, match=r"receiver_0 .* npu:0, not npu:1.*device.not-set"):
        in_a_thread(call)
    in_a_thread(call, initializer=torch.npu.set_device, initargs=[1])


def test_a_thread_that_names_its_devices_need_not_set_one(device):
    x, stream = torch.ones(2, device="npu", requires_grad=True), torch.npu.Stream()
    torch.npu.synchronize()

    def work():
        with torch.npu.stream(stream):
            torch.npu.Event().record()
        with torch.npu.device(1), torch.npu.stream(None):
            torch.npu.synchronize()
        (x * x).sum().backward()
        torch.npu.synchronize(1)
        return torch.ones(2).to(x.device).add(x.grad).tolist(), torch.ones(1, device="npu:0").item()

    assert in_a_thread(work) == ([3, 3], 1) and not device.findings


def test_the_default_is_fine_in_a_process_that_works_on_it_too(device):
    kept = torch.ones(2, device="npu:0")
    in_a_thread(torch.npu.synchronize)
    del kept
    in_a_thread(lambda: torch.npu.set_device(0))
    in_a_thread(torch.npu.synchronize)
    assert not device.findings
