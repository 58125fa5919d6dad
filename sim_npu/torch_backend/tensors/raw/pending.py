"""The host's side of queued copies by address, until the host has waited for them."""

import zlib
from collections.abc import Callable

import torch

from sim_npu.device.streams.scheduler import Scheduler
from sim_npu.errors import Finding
from sim_npu.tensor.footprint import Footprint
from sim_npu.torch_backend.refusals import HOST_RELEASED
from sim_npu.torch_backend.tensors import transfers
from sim_npu.torch_backend.tensors.raw import access
from sim_npu.torch_backend.tensors.raw.holders import Holder


class _ByAddress(transfers.Transfer):
    _lost = False

    def __init__(
        self, scheduler: Scheduler, host: torch.Tensor, rows: Footprint, holder: Holder
    ) -> None:
        super().__init__(scheduler, scheduler.running, host, rows)
        self._holder = holder
        self._spans = [each + holder.start for each in rows.spans]

    def is_there(self) -> bool:
        """Memory that a tensor only borrows may outlive it, or be unmapped under it."""
        if self._holder.owns:
            self._lost |= self._holder.storage() is None
        else:
            self._lost |= not access.reachable(*self._spans, writes=self.verb == "writes").all()
        return not self._lost

    def end(self) -> list[Finding]:
        found = super().end()
        problem = f"Host memory that {self.run} {self.verb} was freed before the host waited for it"
        return [HOST_RELEASED.finding(problem).placed(self.run.place)] if self._lost else found


class Source(_ByAddress, transfers.Upload):
    def begin(self) -> None:
        self.digest = self._digest()

    def _digest(self) -> int:
        return zlib.crc32(access.digests(*self._spans).tobytes())

    def read(self) -> int | None:
        return self._digest() if self.is_there() else None


class Destination(_ByAddress, transfers.Download):
    _fill: Callable[[], None] | None = None

    def hold(self, fill: Callable[[], None]) -> None:
        """It holds poison until `fill` is called."""
        access.poison(*self._spans)
        self._fill = fill

    def deliver(self) -> None:
        fill, self._fill = self._fill, None
        if self.is_there() and fill:
            if (host := self.host()) is None:
                return fill()
            with transfers.excused(host, self.rows):
                fill()
