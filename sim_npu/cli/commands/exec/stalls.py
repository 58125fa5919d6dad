"""Ends a run that waits for a Mooncake peer that has been killed."""

import contextlib
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from sim_npu.torch_backend.transfer import checks, presence
from sim_npu.verdict.ledger import Ledger
from sim_npu.verdict.reporter import Reporter

_LOOK_SECONDS, _GRACE_SECONDS = 0.5, 15


def _stalled(folder: Path, ledger: Ledger, over: threading.Event) -> presence.Peers | None:
    last, since = None, time.monotonic()
    while not over.wait(_LOOK_SECONDS):
        peers = presence.look(folder)
        now = (peers, ledger.coverage()) if peers.alive and peers.killed else None
        if now is None or now != last:
            last, since = now, time.monotonic()
        elif time.monotonic() - since > checks.STALL_SECONDS:
            return peers
    return None


@contextlib.contextmanager
def watching(folder: Path, ledger: Ledger, child: subprocess.Popen[bytes]) -> Iterator[None]:
    over = threading.Event()

    def watch() -> None:
        if (peers := _stalled(folder, ledger, over)) is None:
            return
        found = checks.DEAD_PEER.finding(
            f"Mooncake's peer in process {peers.killed[0]} was killed, and the run has launched "
            f"nothing for {checks.STALL_SECONDS} seconds since"
        )
        (run := Reporter(folder)).tell(found, raised=True)
        if not run.allows(found):
            child.terminate()
            if not over.wait(_GRACE_SECONDS):
                child.kill()

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
