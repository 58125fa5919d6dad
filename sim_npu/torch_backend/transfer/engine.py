"""The layer over `mooncake.engine.TransferEngine`."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.transfer import binding, moves, peers
from sim_npu.torch_backend.transfer.ends import End
from sim_npu.torch_backend.transfer.regions import Engines, Region, regions_of
from sim_npu.verdict.callers import caller

_FAILURE = -1
_ONE = "target_hostname buffer peer_buffer_address length"
_BATCH = "target_hostname buffers peer_buffer_addresses lengths"


def _initialize(who: str, real: Callable[..., int], engine: Any, *args: Any) -> int:
    binding.before_listening(who, engine, args[2] if len(args) > 2 else None)
    if (status := real(*args)) == 0:
        peers.serve(engine)
    return status


def _share(_: str, real: Callable[[], Any], engine: Any) -> Any:
    """What a store is given, to use this engine's regions."""
    backend.state(Engines).of[inner := real()] = regions_of(engine)
    return inner


def _allocate(_: str, real: Callable[[int], int], engine: Any, nbytes: int) -> int:
    if start := real(nbytes):
        regions_of(engine).managed[start] = Region(start, int(nbytes), None, caller())
    return start


def _free(_: str, real: Callable[[int, int], int], engine: Any, start: int, nbytes: int) -> int:
    regions_of(engine).managed.pop(int(start), None)
    return real(start, nbytes)


def _transfer(
    pull: object, who: str, real: Callable[..., int], engine: Any, *args: Any, **kwargs: Any
) -> int:
    """`pull` is the opcode for reading."""
    names = (_BATCH if "batch" in who else _ONE) + " opcode" * who.endswith("sync")
    peer, *given = binding.arguments(who, names, args, kwargs)
    local, remote, sizes = map(binding.integers, given[:3])
    if not len(local) == len(remote) == len(sizes):
        moves.report_failure(who, f"it has {len(local)}, {len(remote)} and {len(sizes)} entries")
        return _FAILURE
    regions, place = regions_of(engine), caller()
    if not moves.admit(who, regions, runs := regions.locate(local, sizes)):
        return _FAILURE
    pulls, status = "_read" in who or given[3:] == [pull], _FAILURE
    reason = moves.planted_failure()
    with End(who, place, runs, writes=pulls) as end:
        try:
            with peers.far_end(peer, who, place, remote, sizes, writes=not pulls) as tell:
                status = _FAILURE if reason else real(*args, **kwargs)
                tell(status >= 0)
        except OSError as error:
            reason = reason or f"{peer} does not answer ({error})"
        (end.arrived if status >= 0 else end.lost)(runs)
    if status < 0:
        cause = f"Mooncake gives {status}, as when {peer} has gone or has not registered the range"
        moves.report_failure(who, reason or cause)
    return status


def _get_notifies(_: str, real: Callable[[], list[Any]], engine: Any) -> list[Any]:
    """Mooncake's word that a transfer is over overtakes ours."""
    if notes := real():
        for thread in regions_of(engine).answering.copy():
            thread.join(peers.PATIENCE)
    return notes


def _disconnect_all_peers(_: Any) -> int:
    """Newer versions have it. Over TCP a connection holds nothing of a device's."""
    return 0


def cover(module: ModuleType) -> None:
    engine = module.TransferEngine
    layers: dict[str, Callable[..., Any]] = {
        "initialize": _initialize,
        "initialize_ext": _initialize,
        "get_engine": _share,
        "get_notifies": _get_notifies,
        "allocate_managed_buffer": _allocate,
        "free_managed_buffer": _free,
        "register_memory": binding.registering("buffer_addr capacity"),
        "batch_register_memory": binding.registering("buffer_addresses capacities"),
        "unregister_memory": binding.unregister,
        "batch_unregister_memory": binding.unregister,
    }
    for name in dir(engine):
        if "transfer_sync" in name:
            layers[name] = functools.partial(_transfer, module.TransferOpcode.Read)
        elif any(part in name for part in ("async", "submit", "bytes_", "on_cuda")):
            layers[name] = binding.host_only
    for name, layer in layers.items():
        binding.wrap(engine, name, layer)
    if not hasattr(engine, "disconnect_all_peers"):
        engine.disconnect_all_peers = _disconnect_all_peers
