import importlib
import sys
from types import ModuleType

import pytest

import sim_npu as npu
from sim_npu import _shortcuts
from tests.helpers import SHORTCUTS


@pytest.fixture(autouse=True, scope="session")
def _own_triton_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@pytest.fixture(autouse=True)
def device():
    """A fresh strict device behind `torch.npu`."""
    torch = pytest.importorskip("torch")
    device = npu.torch_backend.install(npu.Device(sanitize="strict"))
    torch.npu.config.allow_internal_format = True
    return device


@pytest.fixture(params=[None, *SHORTCUTS], ids=lambda name: f"without {name}" if name else "")
def shortcut(request, monkeypatch):
    """Runs a test with every shortcut, and then without each."""
    if request.param:
        monkeypatch.setattr(_shortcuts, request.param, False)


@pytest.fixture
def sleeper(device, monkeypatch):
    from tests.torch_backend.sleeping import Sleeper

    package = ModuleType("vllm_ascend")
    package.__path__ = []
    monkeypatch.setitem(sys.modules, "vllm_ascend", package)
    yield Sleeper(importlib.import_module("vllm_ascend.vllm_ascend_C"))
    del sys.modules["vllm_ascend.vllm_ascend_C"]
