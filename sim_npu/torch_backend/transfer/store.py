"""The layer over `mooncake.store.MooncakeDistributedStore`, the pool of caches.

The pool lies in host memory of Mooncake's own, so a transfer has only its near end to check.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.transfer import binding, moves
from sim_npu.torch_backend.transfer.ends import End
from sim_npu.torch_backend.transfer.regions import Engines, Run, regions_of
from sim_npu.verdict.callers import caller

_TRANSFER_FAILED = -800
_SETUP = (
    *("local_hostname", "metadata_server", "global_segment_size", "local_buffer_size"),
    *("protocol", "rdma_devices", "master_server_addr", "engine"),
)
_ARGUMENTS = {
    **dict.fromkeys(("put_from", "upsert_from", "get_into"), "key buffer_ptr size"),
    **dict.fromkeys(
        ("batch_put_from", "batch_upsert_from", "batch_get_into"), "keys buffer_ptrs sizes"
    ),
    **{
        f"batch_{verb}_multi_{kind}": "keys all_buffer_ptrs all_sizes"
        for verb in ("put_from", "get_into")
        for kind in ("buffers", "buffer_ranges")
    },
}


def _setup(who: str, real: Callable[..., int], store: Any, *args: Any, **kwargs: Any) -> int:
    """It takes arguments, or one dictionary. Unlike an engine, it refuses the name `ascend`."""
    config = next((x for x in (*args, *kwargs.values()) if isinstance(x, dict)), None)
    given = dict(zip(_SETUP, args, strict=False), **kwargs) if config is None else {**config}
    if given.get("engine") is None:
        binding.before_listening(who, store, given.get("protocol"))
    else:
        backend.state(Engines).of[store] = regions_of(given["engine"])
    if given.get("protocol") == "ascend":
        given["protocol"] = "tcp"
    if config is not None:
        return real(given)
    return real(*(given.pop(name) for name in _SETUP[: len(args)]), *args[len(_SETUP) :], **given)


def _close(_: str, real: Callable[[], int], store: Any) -> int:
    backend.state(Engines).of.pop(store, None)
    return real()


def _leading(runs: Sequence[Run], nbytes: int) -> Iterator[Run]:
    """An object may be smaller than the room that it is given."""
    for run in runs:
        if nbytes > 0:
            yield run._replace(nbytes=min(run.nbytes, nbytes))
        nbytes -= run.nbytes


def _transfer(who: str, real: Callable[..., Any], store: Any, *args: Any, **kwargs: Any) -> Any:
    """Each key has a status, which for a get is the number of bytes."""
    _, *columns = binding.arguments(who, _ARGUMENTS[who], args, kwargs)
    is_batch, regions = who.startswith("batch"), regions_of(store)
    starts, sizes = ([*map(binding.integers, x if is_batch else [x])] for x in columns)
    if [*map(len, starts)] != [*map(len, sizes)]:
        raise ValueError(f"Mooncake's {who} needs one size for each address.")
    by_key = regions.locate_each(starts, sizes)
    runs = [run for each in by_key for run in each]
    over_fabric = os.environ.get("ASCEND_ENABLE_USE_FABRIC_MEM") == "1"  # It registers nothing.
    failed = [_TRANSFER_FAILED] * len(by_key)
    if not moves.admit(who, regions, runs, register=not over_fabric):
        return failed if is_batch else failed[0]
    reason = moves.planted_failure()
    with End(who, caller(), runs, writes="get" in who) as end:
        result = (failed if is_batch else failed[0]) if reason else real(*args, **kwargs)
        keys = [*zip(by_key, binding.integers(result), strict=False)]
        end.arrived([run for each, status in keys for run in _leading(each, status)])
        end.lost(lost := [x for each, status in keys if status == _TRANSFER_FAILED for x in each])
    if lost:
        moves.report_failure(who, reason or f"Mooncake gives {_TRANSFER_FAILED}")
    return result


def cover(module: ModuleType) -> None:
    store = module.MooncakeDistributedStore
    moving = (name for name in dir(store) if any(x in name for x in ("_from", "_into", "tensor")))
    layers: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(moving, binding.host_only),
        **dict.fromkeys(_ARGUMENTS, _transfer),
        "setup": _setup,
        "close": _close,
        "register_buffer": binding.registering("buffer_ptr size"),
        "unregister_buffer": binding.unregister,
    }
    for name, layer in layers.items():
        binding.wrap(store, name, layer)
