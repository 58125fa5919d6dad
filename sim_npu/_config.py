"""The options that make a device. Importing this does not import JAX."""

import os
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sim_npu.device import Chip, Device

MEMORY_HELP = "The device's memory, such as 8GiB or 512MiB, in place of the chip's."
DEVICES_HELP = "How many devices there are; by default as ASCEND_RT_VISIBLE_DEVICES lists, or one."
VISIBLE, MAX_DEVICES = "ASCEND_RT_VISIBLE_DEVICES", 64


def check_count(devices: int | None) -> int | None:
    if devices is not None and not (isinstance(devices, int) and 1 <= devices <= MAX_DEVICES):
        raise ValueError(f"Expected from 1 to {MAX_DEVICES} devices, got {devices!r}.")
    return devices


def visible_ids(devices: int | None) -> list[int]:
    """The physical ids that become `npu:0`, `npu:1` and so on, out of so many `devices`.

    As on the device, reading stops at anything unexpected, and a list that does not rise is void.
    """
    if (listed := os.environ.get(VISIBLE)) is None:
        return list(range(devices or 1))
    ids: list[int] = []
    for item in re.split(r"[^0-9,]", listed)[0].split(","):
        if not 0 < len(item) < 9 or int(item) >= (devices or MAX_DEVICES):
            break
        ids.append(int(item))
    return ids if ids == sorted(set(ids)) else []


def parse_memory(text: str) -> int:
    """Bytes. As on a data sheet, GB means GiB."""
    if match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGT])(?:i?B)?|B)", text, re.I):
        power = " KMGT".index((match[2] or " ").upper())
        if size := int(float(match[1]) * 1024**power):
            return size
    raise ValueError(f"Expected the device's memory as a size such as 8GiB, got {text[:80]!r}.")


def hccl_buffer_bytes() -> int:
    """The default size of the buffer that a group sends from, and of the one it receives into."""
    text = os.environ.get("HCCL_BUFFSIZE") or "200"
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise ValueError(f"Expected HCCL_BUFFSIZE to be 1 or more, in MiB, got {text[:80]!r}.")
    return int(text) << 20


@dataclass(frozen=True)
class DeviceConfig:
    """What the command's flags and pytest's options become, and what child processes are given."""

    chip: "str | Chip"
    platform: str | None = None
    sanitize: str = "raise"
    relax: tuple[str, ...] = ()
    backend: str = "auto"
    memory_bytes: int | None = None
    devices: int | None = None

    def __post_init__(self) -> None:
        check_count(self.devices)

    def profile(self) -> "Chip":
        from sim_npu.device.chips import find_chip

        chip = find_chip(self.chip) if isinstance(self.chip, str) else self.chip
        return replace(chip, memory_bytes=self.memory_bytes or chip.memory_bytes)

    def create(self) -> "Device":
        from sim_npu.device import Device

        return Device(
            self.profile(),
            jax_device=self.platform,
            sanitize=self.sanitize,
            relax=self.relax,
            backend=self.backend,
        )
