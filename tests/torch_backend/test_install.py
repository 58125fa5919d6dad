"""What `install()` tries, what it puts on the path, and what a new device starts with."""

import gc
import importlib.metadata
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
from torch.multiprocessing import reductions

import sim_npu as npu
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import check, guard, pinning, private, vtables

PACKAGES = Path(npu.torch_backend.__file__).with_name("packages")


def python(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_install_offers_the_packages_tries_its_hooks_and_leaves_the_process_free_to_fork():
    script = """
import importlib.metadata, importlib.util, os, sys, warnings, sim_npu, torch
from jax._src import xla_bridge
from sim_npu.torch_backend.internals import check
def offered():
    found = map(importlib.util.find_spec, ["torch_npu", "acl", "fla_npu", "npugraph_ex"])
    return sum(map(bool, found)), len([*importlib.metadata.distributions(name="torch_npu")])
print(*offered())
with warnings.catch_warnings(action="error", category=UserWarning):
    device = sim_npu.torch_backend.install()
torch.manual_seed(0)
print(*offered(), repr(sys.path[0]))
print(check.failures.cache_info().misses, device.memory.peak, xla_bridge._backends, flush=True)
if not os.fork():
    print(torch.ones(2, device="npu").sum().item(), flush=True)
    os._exit(0)
os.wait()
"""
    assert python(script) == "0 0\n4 1 ''\n1 0 {}\n2.0\n"


def test_tables_of_methods_that_are_not_replaced_are_noticed():
    script = """
import sim_npu
from sim_npu.torch_backend.internals import vtables
vtables.override = lambda *_: None
try:
    sim_npu.torch_backend.install()
except sim_npu.UnsupportedError as error:
    print(error)
"""
    assert "do not work for the current device; pinned memory" in python(script)


BREAKS = [
    (private, "device_in_cpp", lambda: 0, "the current device"),
    (guard.Guard, "type_", lambda _: guard._TYPE, "backward passes"),
    (torch.accelerator, "synchronize", lambda: None, "torch.accelerator"),
    (torch._C, "_accelerator_emptyCache", print, "torch.accelerator"),
    (torch, "Event", private.Event, "torch.Stream, Event and Generator"),
    (pinning, "is_pinned", lambda _: False, "pinned memory"),
    (private, "swap_memory", lambda *_: None, "storages"),
    (torch.UntypedStorage, "__deepcopy__", lambda self, _: self, "the methods of storages"),
    (torch.UntypedStorage, "resize_", torch._C.StorageBase.resize_, "the methods of storages"),
    (
        ForkingPickler,
        "_extra_reducers",
        {torch.UntypedStorage: reductions.reduce_storage},
        "the methods of storages",
    ),
    (vtables, "relabel", lambda *_: None, "generators"),
    (private, "kernels_only", torch.no_grad, "kernels below autograd and autocast"),
    (private, "_CALLS", set(), "the keywords of a call"),
    (private, "CANNOT_GROW", "reworded", "the texts of errors"),
    (private, "PRINTING", "torch._moved", "printing and comparing"),
    (private, "COMPARING", "torch._moved", "printing and comparing"),
    (torch.autograd.profiler, "_set_is_profiler_enabled", lambda _: None, "profilers"),
    (torch.autograd.profiler.profile, "config", lambda _: None, "profilers"),
    (torch.distributed.distributed_c10d, "_register_pg_in_world", id, "groups with two back ends"),
]


@pytest.fixture
def untried():
    check.failures.cache_clear()
    yield
    check.failures.cache_clear()


@pytest.mark.parametrize(("owner", "name", "value", "trial"), BREAKS)
def test_a_hook_without_effect_is_named(untried, monkeypatch, owner, name, value, trial):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(npu.UnsupportedError, match=rf"do not work for {trial}( \(.*\))?\. Install"):
        npu.torch_backend.install(npu.Device())


def test_every_trial_is_seen_to_fail():
    assert {trial for *_, trial in BREAKS} == set(check._TRIALS)


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.device("meta"), private.FakeTensorMode]
)
def test_the_trials_pass_in_any_mode(untried, mode):
    with mode():
        assert check.failures() == []


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda patch, folder: patch.setattr(vtables, "_HEADERS", folder), r"Interface\.h"),
        (lambda patch, _: patch.setattr(guard, "_GUARDS", "_Zmoved"), "_Zmoved"),
        (lambda patch, _: patch.delattr(torch._C, "_accelerator_setStream"), "setStream"),
    ],
)
def test_what_pytorch_lacks_is_named(monkeypatch, tmp_path, damage, words):
    damage(monkeypatch, tmp_path)
    npu.torch_backend._look_up.cache_clear()
    with pytest.raises(npu.UnsupportedError, match=words):
        npu.torch_backend.install()


def test_an_older_pytorch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.12.1+cpu")
    with pytest.raises(npu.UnsupportedError, match=r"2\.12\.1.*Install torch 2\.13"):
        npu.torch_backend.install()


def test_the_metadata_agrees_with_the_package():
    import torch_npu

    versions = {importlib.metadata.version(name) for name in ("torch_npu", "torch-npu")}
    assert versions == {torch_npu.__version__} == {"{}.{}.0".format(*npu.torch_backend._TESTED)}
    assert (PACKAGES / f"torch_npu-{torch_npu.__version__}.dist-info").is_dir()


def test_each_module_is_loaded_once_and_refuses_what_it_lacks_by_name():
    from torch.npu.streams import Stream

    assert Stream is torch.npu.Stream
    for path in PACKAGES.rglob("*.py"):
        name = ".".join(path.relative_to(PACKAGES).with_suffix("").parts).removesuffix(".__init__")
        if not name.endswith("transfer_to_npu"):  # Importing it changes PyTorch.
            module = importlib.import_module(name)
            assert (module.__file__, hasattr(module, "npu_future")) == (str(path), False)
            with pytest.raises(npu.UnsupportedError, match=rf"^{name}\.npu_future is not modelled"):
                module.npu_future()
    loaded = [each for each in sys.modules.values() if str(PACKAGES) in repr(each)]
    assert not [each for each in loaded if each.__name__.startswith(("sim_npu", "torch."))]


def capture(pool):
    with torch.npu.graph(graph := torch.npu.NPUGraph(), pool=pool):
        return graph, torch.ones(4, device="npu")


def test_a_new_device_has_nothing_of_the_old_ones(device):
    torch.manual_seed(7)
    first = torch.rand(4, device="npu").cpu()
    npu.torch_backend.install(devices=2)
    old = capture(pool := torch.npu.graph_pool_handle())
    torch.npu.set_device(1)
    torch.npu.set_stream(torch.npu.Stream())
    try:
        new = npu.torch_backend.install(npu.Device(sanitize="strict"))
        assert (torch.npu.device_count(), torch.npu.current_device()) == (2, 0)
        assert torch.npu.current_stream(1) == torch.npu.default_stream(1)
        assert not torch.npu.config.allow_internal_format
        before = device.memory.in_use
        kept = capture(pool)
        assert device.memory.in_use == before and new.memory.in_use
        assert kept[0]._recording.pool is not old[0]._recording.pool
        assert torch.npu.graph_pool_handle() > pool
        assert torch.equal(torch.rand(4, device="npu").cpu(), first)
    finally:
        npu.torch_backend.install(devices=1)


def test_only_lasting_state_passes_to_a_new_device():
    class Brief(backend.State):
        def retire(self):
            self.retired = True

    class Lasting(Brief):
        lasting = True

    own = torch.Generator("npu").manual_seed(3)
    want = torch.rand(4, device="npu", generator=own.clone_state()).cpu()
    brief, lasting = backend.state(Brief), backend.state(Lasting)
    npu.torch_backend.install(sanitize="raise")
    assert backend.state(Brief) is brief and not vars(brief)
    npu.torch_backend.install(npu.Device())
    assert backend.state(Brief) is not brief and brief.retired
    assert backend.state(Lasting) is lasting and not vars(lasting)
    assert torch.equal(torch.rand(4, device="npu", generator=own).cpu(), want)


def test_a_search_for_pinned_memory_sees_frozen_objects_and_leaves_them_frozen():
    pinned = torch.ones(3, pin_memory=True)
    gc.freeze()
    try:
        found = pinning.storages(search=True)
        assert not any(each is pinned for each in gc.get_objects())
    finally:
        gc.unfreeze()
    assert pinned.data_ptr() in [each.data_ptr() for each in found]
    pinning.storages(search=True)
    assert not gc.get_freeze_count()
