"""One `shard_map` program that computes every shard's launch and merges the results."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sim_npu.device import Device
from sim_npu.kernels import Bits, Int8, merge_attention, mla_decode
from sim_npu.kernels.attention.pages import Layout
from sim_npu.ops.attention.mla import MultiLatentAttention
from sim_npu.ops.cache.tables import ranks_within
from sim_npu.parallel.checked import CACHES
from sim_npu.parallel.mesh import AXES, with_all_axes
from sim_npu.parallel.shards import Shard, split
from sim_npu.tensor.buffer import bucket

_BY_SHARD = PartitionSpec(AXES)
"""Every operand is its shards' arrays, padded to one shape and joined along the first axis."""
_INT8_TILES = (128, 512)
"""On the table path and on the per-token path."""


class ShardedLaunch:
    """A paged MLA launch, checked shard by shard and placed on a mesh. Calling it computes.

    With several processes, each passes the same arguments, places only its own devices' shards,
    and gets the whole result.

    Args:
        params: the whole launch's parameters. Only a shard's head count must suit the chip.
        inputs: the whole launch's arrays, by slot name.
        mesh: with any of the axes `batch`, `context` and `heads`.
        device: supplies the chip, the lifted limits and the sanitizer for every shard.

    Attributes:
        shards: each device's launch, as `split` returns them.
        operands: the program's arguments, as they lie on the mesh.
    """

    def __init__(
        self,
        params: MultiLatentAttention,
        inputs: Mapping[str, Any],
        mesh: Mesh,
        *,
        device: Device | None = None,
    ) -> None:
        self.params, self.mesh = params, with_all_axes(mesh)
        self.shards = split(params, inputs, **self.mesh.shape, device=device)
        self.operands = _place(self.shards, self.mesh)
        self._rows = len(np.asarray(inputs["query"]))
        paths = sorted({shard.checked.plan.per_token for shard in self.shards})
        self._static: dict[str, Any] = {
            "mesh": self.mesh,
            "layout": "nz" if params.mode.nz else "nd",
            "tiles": tuple(_INT8_TILES[path] for path in paths if params.mode.int8),
        }

    def compiled_text(self) -> str:
        """The program's optimised HLO, in which its collectives can be read."""
        return _program.lower(self.operands, **self._static).compile().as_text() or ""

    def __call__(self) -> tuple[np.ndarray, ...]:
        """`attenOut`, and `lseOut` in a ring mode. A sequence without keys gets zeros in both."""
        out, lse = _program(self.operands, **self._static)
        merged = np.asarray(out.array).view(out.dtype), np.asarray(lse)[..., None]
        runs = [s.tokens for s in self.shards if not (s.position["context"] or s.position["heads"])]
        mode = self.params.mode
        dtypes = out.dtype, np.float32 if mode.int8 else out.dtype
        results = []
        for parts, dtype in list(zip(merged, dtypes, strict=True))[: 1 + mode.ring]:
            result = np.zeros((self._rows, *parts.shape[2:]), dtype)
            for part, run in zip(parts, runs, strict=True):
                result[run] = part[: run.stop - run.start]
            results.append(result)
        if mode.ring:
            results[1][np.isneginf(results[1])] = 0
        return tuple(results)


def _kernel_arguments(shard: Shard) -> dict[str, np.ndarray]:
    """What the shard's plan asks of the kernel, with one row a token."""
    checked, arrays = shard.checked, shard.arrays
    arguments = {
        "query": arrays["query"],
        "queryRope": arrays["queryRope"],
        "table": arrays["blockTables"][checked.owner],
        "visible": checked.visible.astype(np.int32),
        "scale": np.array([shard.params.qk_scale], np.float32),
    }
    if "mask" in arrays:
        biases, ranks = checked.biases, ranks_within(checked.plan.queries)
        bias = np.zeros((len(ranks), max(1, *(b.values.shape[1] for b in biases))), np.float32)
        for row, b, rank in zip(bias, checked.owner, ranks, strict=True):
            if (values := biases[b].values).size:
                row[: values.shape[1]] = values[rank]
        starts = np.array([b.start for b in biases], np.int32)
        arguments |= {"bias": bias, "bias_start": starts[checked.owner]}
    if checked.plan.mode.int8:
        arguments |= {slot: arrays[slot] for slot in ("qkDescale", "pvDescale")}
        arguments["per_token"] = np.array([checked.plan.per_token], np.int32)
    return arguments


def _place(shards: Sequence[Shard], mesh: Mesh) -> dict[str, Any]:
    arguments = [_kernel_arguments(shard) for shard in shards]
    tokens = bucket(max(len(each["visible"]) for each in arguments))
    operands = {}
    for name in arguments[0]:
        arrays = [each[name] for each in arguments]
        shape = np.max([array.shape for array in arrays], axis=0).tolist()
        # Padded tokens see no key. Rounding sizes up lets growing sequences reuse the program.
        if name in ("query", "queryRope", "table", "visible", "bias", "bias_start"):
            shape[0] = tokens
        if name in ("table", "bias"):
            shape[1] = bucket(shape[1], 256)
        operands[name] = _distribute(arrays, np.asarray, shape, mesh)
    for slot in CACHES:
        shape = [max(len(shard.pages) for shard in shards), *shards[0].page_shape(slot)]
        operands[slot] = _distribute(shards, partial(Shard.cache, slot=slot), shape, mesh)
    return operands


def _distribute(parts: Sequence[Any], read: Callable, shape: list[int], mesh: Mesh) -> Any:
    """Puts `read(parts[i])`, padded with zeros to `shape`, on device `i`; halves as `Bits`."""
    pieces = []
    for part, device in zip(parts, mesh.devices.flat, strict=True):
        if device.process_index == jax.process_index():
            array = read(part)
            dtype, half = array.dtype, array.itemsize == 2
            padding = [(0, want - have) for want, have in zip(shape, array.shape, strict=True)]
            padded = np.pad(array.view(np.uint16) if half else array, padding)
            pieces.append(jax.device_put(padded, device))
    if not pieces:
        raise ValueError("Expected a mesh with a device of every process, got none of this one.")
    whole = jax.make_array_from_single_device_arrays(
        (mesh.size * shape[0], *shape[1:]), NamedSharding(mesh, _BY_SHARD), pieces
    )
    return Bits(whole, dtype) if half else whole


@partial(jax.jit, static_argnames=("mesh", "layout", "tiles"))
def _program(
    operands: dict[str, Any], *, mesh: Mesh, layout: Layout, tiles: tuple[int, ...]
) -> tuple[Bits, jax.Array]:
    """Returns the output [batch, tokens, H, C] and its log-sum-exp, on every device."""

    def attend(own: dict[str, Any], tile: int | None = None) -> tuple[Bits, jax.Array]:
        out, lse = mla_decode(
            *(own[name] for name in ("query", "queryRope", *CACHES, "table", "visible")),
            scale=own["scale"][0],
            return_lse=True,
            layout=layout,
            bias=own.get("bias"),
            bias_start=own.get("bias_start"),
            quant=None if tile is None else Int8(own["qkDescale"], own["pvDescale"], tile),
        )
        return out, lse

    def on_each_device(own: dict[str, Any]) -> tuple[Bits, jax.Array]:
        if tiles:  # The index is clamped, so a single tile serves whichever path all shards take.
            part = lax.switch(own["per_token"][0], [partial(attend, tile=t) for t in tiles], own)
        else:
            part = attend(own)
        # A token that sees no key here has a log-sum-exp of -inf, and so a weight of zero.
        merged = merge_attention(*lax.all_gather(part, "context"))
        return lax.all_gather(lax.all_gather(merged, "heads", axis=1, tiled=True), "batch")

    return jax.shard_map(
        on_each_device, mesh=mesh, in_specs=_BY_SHARD, out_specs=PartitionSpec(), check_vma=False
    )(operands)
