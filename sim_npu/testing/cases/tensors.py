"""The tensors of one row of a case table: descriptors first, and data only when it is needed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sim_npu.errors import Refusal, Status, UnsupportedError
from sim_npu.files.case_table import MalformedRow, Row, refuse
from sim_npu.files.dump import Dump, open_dump
from sim_npu.ops.define.protocol import Arrays
from sim_npu.runtime import Operation
from sim_npu.tensor import MAX_RANK, DType, Format, Tensor, TensorDesc, VariantPack
from sim_npu.tensor.buffer import aligned_copy, reinterpret
from sim_npu.tensor.card import new_buffer

CASE_RANK = Refusal(
    "case.rank",
    f"at most {MAX_RANK} dims",
    "Merge axes.",
    Status.ERROR_INVALID_TENSOR_DIM,
    "infer_shape",
)
MAX_HOST_VALUES = 1 << 22

# ATB's runner builds its tensors with PyTorch, and the statuses in its tables depend on what
# PyTorch makes of them.
_DTYPES = {
    str(dtype): dtype
    for dtype in DType
    if dtype.atb_size and dtype not in (DType.STRING, DType.UNDEFINED)
} | {
    "uint16": DType.INT16,
    "uint32": DType.INT32,
    "uint64": DType.INT64,
    "float32": DType.FLOAT,
    **dict.fromkeys(("double", "complex64", "complex128"), DType.UNDEFINED),
}
_FORMATS = {str(format): format for format in Format} | {"nchw": Format.ND}


def describe(row: Row, side: str, files: Mapping[int, Dump] | None = None) -> list[TensorDesc]:
    """The descriptors that the library gets for the row's `"In"` or `"Out"` columns."""

    def choose(column: str, index: int, known: Mapping[str, Any], examples: str) -> Any:
        if (name := row.entry(column, index)) not in known:
            refuse(f"{column}, entry {index}", f"a name such as {examples}", name)
        return known[name]

    descs = []
    for index in range(row.count(f"{side}Num")):
        if files and index in files:
            descs.append(files[index].desc)
            continue
        dtype = choose(f"{side}DType", index, _DTYPES, "float16, bf16 or int32")
        format = choose(f"{side}Format", index, _FORMATS, "nd or fractal_nz")
        shape = row.shape(f"{side}Shape", index)
        descs.append(TensorDesc(dtype, () if 0 in shape else shape, format))
    return descs


def uniform(rng: np.random.Generator, desc: TensorDesc, low: float, high: float) -> np.ndarray:
    """Uniform in `[low, high)`, drawn as float32 and cast; integers truncate toward zero."""
    dtype = _storage(desc)
    with np.errstate(all="ignore"):  # Tables ask for infinite and NaN bounds, even of integers.
        if low == high:
            values = np.array(low)
        else:
            values = rng.random(desc.shape, np.float32)
            values *= np.float32(high - low)
            values += np.float32(low)
            if low < high:  # The sum may have rounded up to the bound.
                values = np.minimum(values, np.nextafter(np.float32(high), np.float32(low)))
        if dtype.kind in "iu":
            values = np.nan_to_num(values, nan=0, posinf=0, neginf=0).astype(np.int64)
        return np.full(desc.shape, values.astype(dtype))


def _storage(desc: TensorDesc) -> np.dtype:
    """Types that NumPy lacks are all one byte wide."""
    try:
        return desc.dtype.numpy
    except ValueError:
        return np.dtype(np.uint8)


class CaseTensors:
    """Builds a row's pack stage by stage. It is the `Case` that operators see."""

    def __init__(self, row: Row, op: Operation, *, seed: int, ignore_files: bool) -> None:
        self._row, self._op, self._seed = row, op, (seed, row.number)
        self._index = {slot.name: index for index, slot in enumerate(op.signature.inputs)}
        self._draw_limit: float = MAX_HOST_VALUES
        self._host: Arrays = {}
        self.rng = np.random.default_rng(self._seed)
        files = {} if ignore_files else self._load_files()
        self._files = {slot: files[i] for slot, i in self._index.items() if i in files}
        inputs = describe(row, "In", files)
        self.json: Mapping[str, Any] = row.parameters()
        self.declared: Mapping[str, TensorDesc] = dict(zip(self._index, inputs, strict=False))
        self.descs = dict(self.declared)
        for index, desc in enumerate(inputs):
            if desc.rank > MAX_RANK:
                raise CASE_RANK.error(f"Input {index}: expected {CASE_RANK.text}, got {desc.rank}")
        self.descs.update(op.params.case_descs(self))
        self.inputs = [*self.descs.values(), *inputs[len(self.descs) :]]

    def _load_files(self) -> dict[int, Dump]:
        """The headers of the row's dumps, by input. Their paths start at the table's folder."""
        files = {}
        for index in range(self._row.count("InNum")):
            if name := self._row.entry("InTensorFile", index):
                try:
                    files[index] = open_dump(self._row.path.parent / name)
                except FileNotFoundError as error:
                    raise UnsupportedError(
                        f"Input {index} comes from the dump {error.filename}, which is not there. "
                        "Pass --ignore_tensor_files to generate it."
                    ) from None
                except (OSError, ValueError) as error:
                    raise MalformedRow(f"InTensorFile, entry {index}: {error}") from None
        return files

    def _is_dumped(self, slot: str) -> bool:
        """A dump without values gives only the descriptor."""
        return slot in self._files and self._files[slot].source is not None

    def kind(self, slot: str) -> str:
        if self._is_dumped(slot):
            return "file"
        return self._row.data_kind(self._index[slot]) if slot in self._filled() else ""

    def bounds(self, slot: str) -> tuple[float, float]:
        return self._row.bounds(self._index[slot])

    def draw(self, slot: str, desc: TensorDesc | None = None) -> np.ndarray:
        desc = desc or self.descs[slot]
        if desc.numel > self._draw_limit:
            raise UnsupportedError(
                f"{slot} needs {desc.numel:,} host values, and at most {MAX_HOST_VALUES:,} are "
                "generated. Use a smaller batch."
            )
        if self._is_dumped(slot) and (data := self._files[slot].load().host) is not None:
            return reinterpret(data, _storage(desc), desc.shape)
        rng = np.random.default_rng((*self._seed, 1 + self._index[slot]))
        return uniform(rng, desc, *self.bounds(slot))

    def _filled(self) -> list[str]:
        return [slot for slot, desc in self.declared.items() if not desc.is_empty]

    def pack(self, inferred: Sequence[TensorDesc]) -> VariantPack:
        """Addresses, with no memory behind them yet, and the host data."""
        row, signature = self._row, self._op.signature
        outputs = inferred if row["TestType"] == "Generalization" else describe(row, "Out")
        self.descs.update(zip((slot.name for slot in signature.outputs), outputs, strict=False))
        on_host = [slot for slot in self._filled() if signature.slots[slot].host]
        self._host = self._op.params.case_host_data(self, on_host)
        inputs = {
            slot: self._address(desc, self._host.get(slot))
            for slot, desc in zip(self._index, self.inputs, strict=True)
        }
        pack = VariantPack(list(inputs.values()), [self._address(desc) for desc in outputs])
        for index, (slot, desc) in enumerate(zip(signature.outputs, outputs, strict=False)):
            if slot.in_place and inputs[slot.in_place].desc == desc:
                pack.outputs[index] = inputs[slot.in_place]
        return pack

    def _address(self, desc: TensorDesc, host: np.ndarray | None = None) -> Tensor:
        if desc.is_empty:
            return Tensor(desc)
        return Tensor(desc, new_buffer(desc.nbytes, self._op.device.jax_device, fill=0), host)

    def check_data_columns(self) -> None:
        """Raises what `fill` would for a malformed cell, without generating anything."""
        for slot in self._filled():
            self.bounds(slot)

    def fill(self, pack: VariantPack) -> Arrays:
        """Generates the inputs and writes them to the device. Returns them, by slot."""
        self._draw_limit = math.inf
        special = {**self._host, **self._op.params.case_data(self)}
        arrays = {}
        for slot in self._filled():
            tensor = pack.inputs[self._index[slot]]
            made = slot in special and (slot in self._host or not self._is_dumped(slot))
            data = special[slot] if made else self.draw(slot)
            arrays[slot] = reinterpret(data, _storage(tensor.desc), tensor.shape)
            stored = self._op.params.case_stored(self, slot, arrays[slot])
            if stored.nbytes > tensor.desc.nbytes:
                tensor.buffer = new_buffer(stored.nbytes, self._op.device.jax_device)
            tensor.overwrite(aligned_copy(stored))
        return arrays
