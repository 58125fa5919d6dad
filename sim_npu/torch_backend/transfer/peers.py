"""The far end of a transfer, whose bytes Mooncake touches without running any Python there.

So each engine also answers on an abstract socket, which belongs to its network as its ports do.
The caller sends the far end's runs and gets what was found. Later it says whether they have moved.
"""

import contextlib
import dataclasses
import json
import socket
import socketserver
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from io import BufferedIOBase
from typing import Any

from sim_npu.errors import Finding, SanitizerError
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.transfer.ends import End
from sim_npu.torch_backend.transfer.regions import Regions, regions_of
from sim_npu.verdict.callers import on_behalf_of

PATIENCE = 120.0
"""Seconds. A peer answers between its launches, and one of them may be compiling."""


def _address(port: object) -> str:
    return f"\0sim-npu-transfer-{port}"


def _send(line: BufferedIOBase, message: object) -> None:
    line.write(json.dumps(message).encode() + b"\n")
    line.flush()


def _receive(line: BufferedIOBase) -> Any:
    if not (text := line.readline()).endswith(b"\n"):
        raise ConnectionResetError("the peer has gone")
    return json.loads(text)


def _answer(regions: Regions, line: BufferedIOBase) -> None:
    title, place, starts, sizes, writes = _receive(line)
    runs = regions.locate(starts, sizes)
    if not all(run.registered for run in runs):  # Mooncake refuses it.
        runs = []
    try:
        with on_behalf_of(place):
            backend.first().sanitizer.report([*regions.check_alive()])
            with End(f"A peer's {title}", place, runs, writes=writes) as end:
                moved = False
                try:
                    _send(line, [])
                    moved = _receive(line)
                finally:
                    (end.arrived if moved else end.lost)(runs)
    except SanitizerError as error:
        _send(line, [dataclasses.astuple(each) for each in error.findings])
    else:
        _send(line, [])


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads, request_queue_size = True, socket.SOMAXCONN
    regions: Regions

    def finish_request(self, request: Any, _: object) -> None:
        self.regions.answering.add(thread := threading.current_thread())
        try:
            with contextlib.suppress(OSError), request.makefile("rwb") as line:
                _answer(self.regions, line)
        finally:
            self.regions.answering.remove(thread)


def serve(engine: Any) -> None:
    """For as long as the engine lives."""
    server = _Server(_address(engine.get_rpc_port()), socketserver.BaseRequestHandler)
    server.regions = regions_of(engine)

    def accept() -> None:
        with server, contextlib.suppress(OSError):
            while True:
                server.process_request(*server.get_request())

    threading.Thread(target=accept, name="sim-npu-transfer", daemon=True).start()
    weakref.finalize(engine, server.socket.shutdown, socket.SHUT_RDWR).atexit = False


@contextlib.contextmanager
def far_end(
    peer: str, title: str, place: str, starts: Sequence[int], sizes: Sequence[int], *, writes: bool
) -> Iterator[Callable[[bool], None]]:
    """Yields what tells the peer whether the bytes have moved. Raises `OSError` if it is lost."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(PATIENCE)
        try:
            connection.connect(_address(peer.rpartition(":")[2][:8]))
        except ConnectionRefusedError:  # It has no simulated device, or Mooncake will miss it too.
            yield lambda _: None
            return
        with connection.makefile("rwb") as line:

            def tell(message: object) -> None:
                _send(line, message)
                if found := [Finding(*each) for each in _receive(line)]:
                    backend.first().sanitizer.report(found)
                    raise ConnectionAbortedError("the peer has refused it")

            tell([title, place, starts, sizes, writes])
            yield tell
