"""The simulated device: chips, memory, streams and the sanitizer."""

from sim_npu.device.chips import Chip, chips
from sim_npu.device.device import Device
from sim_npu.device.stream import Stream

__all__ = ["Chip", "Device", "Stream", "chips"]
