import pytest

import sim_npu as npu


@pytest.fixture(autouse=True)
def device():
    """A fresh strict device behind `torch.npu`."""
    pytest.importorskip("torch")
    return npu.torch_backend.install(npu.Device(sanitize="strict"))
