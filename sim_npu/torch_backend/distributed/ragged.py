"""An all-to-all within a running launch, whose counts no rank knows beforehand."""

from typing import Any

import numpy as np
import torch

from sim_npu.device.sanitizer.origins import packed, unpacked
from sim_npu.device.streams.scheduler import Scheduler
from sim_npu.ops.collective.fused_experts import Parcels
from sim_npu.torch_backend.distributed.agreement import Intent
from sim_npu.torch_backend.distributed.collective import complete_earlier
from sim_npu.torch_backend.distributed.link import Link
from sim_npu.torch_backend.distributed.marks import Marks
from sim_npu.torch_backend.distributed.moves import Move


class _Ragged:
    """A move in two rounds: the sizes, and then the records with the origin of their poison."""

    def __init__(self, parcels: Parcels) -> None:
        self._sent = self.received = parcels

    def run(self, link: Link, tag: int) -> None:
        def exchange(sends: list[np.ndarray], receives: list[np.ndarray]) -> None:
            sides = (
                {
                    r: torch.from_numpy(x.view(np.uint8))
                    for r, x in enumerate(side)
                    if r != link.rank
                }
                for side in (sends, receives)
            )
            link.exchange(next(sides), next(sides), tag)
            receives[link.rank][:] = sends[link.rank]

        records, counts, origin = self._sent
        parts = np.split(records, counts.cumsum()[:-1])
        text = np.array([*packed(origin).encode()], np.uint8)
        notes = [text if part["is_poison"].any() else text[:0] for part in parts]
        pairs = zip(parts, notes, strict=True)
        sizes = np.array([(len(part), len(note)) for part, note in pairs])
        exchange([*sizes], [*(theirs := np.empty_like(sizes))])
        counts, lengths = theirs.T
        arrived = np.empty(counts.sum(), records.dtype)
        exchange(parts, np.split(arrived, counts.cumsum()[:-1]))
        exchange(notes, told := [np.empty(length, np.uint8) for length in lengths])
        if lengths.any() and not lengths[link.rank]:
            source = lengths.argmax()
            origin = unpacked(told[source].tobytes().decode(), link.ranks[source])
        self.received = Parcels(arrived, counts, origin)


def swap(scheduler: Scheduler, link: Link, intent: Intent, parcels: Parcels) -> Parcels | None:
    """Blocks until every rank has come. Gives `None` if they disagree, and that does not raise."""
    move: Any = _Ragged(parcels)
    job = link.start((), intent, move, Marks(Move(link.rank, len(link.ranks), {}, {}), []))
    complete_earlier(scheduler, scheduler.running.strand.clock)
    has_moved = link.finish(job)
    link.raise_for(job)
    return move.received if has_moved else None
