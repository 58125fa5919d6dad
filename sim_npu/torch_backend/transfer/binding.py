"""What the layers over the engine and the store share."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from sim_npu import _loopback
from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.tensors import memory
from sim_npu.torch_backend.transfer import checks, moves, presence, regions
from sim_npu.verdict import reporter

_SETTINGS = {
    "MC_FORCE_TCP": "1",  # An RDMA card would reach past the network.
    # By default a batch fails once a peer has 2048 runs outstanding. These are the largest values.
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
    "MC_TCP_ADMISSION_TIMEOUT_MS": "30000",
}


def wrap(owner: type, name: str, layer: Callable[..., Any]) -> None:
    """Has a method call `layer(name, real, self, ...)`, if this version of Mooncake has it.

    The class is changed in place, since a program may have imported it before the stand-in.
    """
    if (real := getattr(owner, name, None)) is None:
        return

    @functools.wraps(real)  # Clients read its docstring to tell the version.
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return layer(name, functools.partial(real, self), self, *args, **kwargs)

    setattr(owner, name, method)


def arguments(who: str, names: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The leading arguments, which have these names."""
    given = dict(zip(names.split(), args, strict=False)) | kwargs
    if missing := [name for name in names.split() if name not in given]:
        raise TypeError(f"Mooncake's {who} is called without {' and '.join(missing)}.")
    return [given[name] for name in names.split()]


def _is_many(value: Any) -> bool:
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0


def integers(value: Any) -> list[int]:
    """From one, or from a list or an array of them."""
    return [*map(int, value)] if _is_many(value) else [int(value)]


def before_listening(who: str, engine: Any, protocol: object) -> None:
    moves.chosen_to_fail()  # Here, where clients let an error through.
    sanitizer = backend.first().sanitizer
    if protocol != "rpc_only" and (others := _loopback.other_interfaces()):
        problem = f"{who} would let anybody on {', '.join(others)} read and write registered memory"
        found = checks.OPEN_NETWORK.finding(problem).placed()
        if not (reporter.current and reporter.current.allows(found)):
            raise sanitizer.fatal(found)
        sanitizer.report([found])
    over_ascend = regions.regions_of(engine).over_ascend = protocol == "ascend"
    if over_ascend and not backend.active.thread.has_chosen:
        problem = f"{who} is called in a thread that has not set a device"
        sanitizer.report([checks.NO_DEVICE_SET.finding(problem)])
    if protocol != "rpc_only":
        presence.announce()
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)


def registering(names: str) -> Callable[..., int]:
    def layer(who: str, real: Callable[..., int], engine: Any, *args: Any, **kwargs: Any) -> int:
        known = regions.regions_of(engine)
        new = regions.regions_at(*map(integers, arguments(who, names, args, kwargs)))
        beyond = [found for each in new for found in regions.outruns(who, *each[:3])]
        backend.first().sanitizer.report(
            [*known.check_alive(), *beyond, *known.check_new(who, new)]
        )
        if (status := -1 if beyond else real(*args, **kwargs)) == 0:
            known.add(new)
        return status

    return layer


def unregister(_: str, real: Callable[..., int], engine: Any, *args: Any, **kwargs: Any) -> int:
    found = [*(known := regions.regions_of(engine)).check_alive()]
    if (status := real(*args, **kwargs)) == 0:
        known.remove(integers([*args, *kwargs.values()][0]))
    backend.first().sanitizer.report(found)
    return status


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, np.ndarray | np.integer) and value.dtype in (np.int64, np.uint64):
        yield from value.flatten().tolist()
    elif isinstance(value, list | tuple | range):
        for each in value:
            yield from _leaves(each)
    else:
        yield value


def host_only(who: str, real: Callable[..., Any], _: Any, *args: Any, **kwargs: Any) -> Any:
    """For a call that would move a device's bytes unchecked."""
    devices = regions.DeviceMemory()
    for value in _leaves([*args, *kwargs.values()]):
        if memory.on_npu(value) or (isinstance(value, int) and devices.find(value)):
            raise UnsupportedError(
                f"Mooncake's {who} is not modelled on device memory. Use a blocking transfer, or "
                "the store's put_from and get_into, or their batch forms."
            )
    return real(*args, **kwargs)
