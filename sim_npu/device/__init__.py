"""The simulated device: chips, memory, streams and the sanitizer."""

from sim_npu.device.chips import Chip, chips
from sim_npu.device.device import Device as Device
from sim_npu.device.streams.capture import Recording
from sim_npu.device.streams.events import Event as Event
from sim_npu.device.streams.stream import Stream
from sim_npu.device.timing.trace import Trace

__all__ = ["Chip", "Recording", "Stream", "Trace", "chips"]
