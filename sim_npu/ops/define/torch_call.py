"""How an operator is called from PyTorch. This is data: only the torch back end imports torch."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace

from sim_npu.tensor import Format


class TorchCall:
    """One or more real schemas, each with its namespace: `"npu::npu_swiglu(Tensor input) -> ..."`.

    An argument goes to the input or parameter of its name, in either spelling, or of the name that
    `names` gives it. `None` leaves a parameter at its default. An argument that goes nowhere is
    not modelled, so it must have its default, or the value that `accepts` gives it, unless the
    device too `ignores` it. A `Tensor[]` fills one of the operator's `variadic` lists, or holds the
    one tensor of a plain input. The integer arguments named in `dtypes` stand for a `torch.dtype`,
    and arrive as a `DType`. An argument with the name of an output is written to. A parameter
    `has_x` says whether `x` came, and `fork` whether the call is in vLLM-Ascend's `_C_ascend`.

    The results are the operator's outputs in order, or those that `returns` names, where one that
    a mode lacks is an empty tensor. A schema that returns nothing writes its outputs in place.
    `gradient` says that the call has a backward pass on the device, which is then the operator's
    `gradients`. Without it, a backward pass is refused.
    With `zeros_without_rows`, a first input without rows skips the gate and gives outputs of
    zeros. With `raw_pointers` the device ignores strides, so a strided tensor is a finding.
    `simplify` replaces arguments by others that mean the same but do not vary with the batch.
    `formats` is the tag, ND or NZ, without which the device refuses some tensors by name, or all.
    """

    def __init__(
        self,
        *schemas: str,
        names: Mapping[str, str] = {},
        accepts: Mapping[str, object] = {},
        dtypes: tuple[str, ...] = (),
        ignores: tuple[str, ...] = (),
        returns: tuple[str, ...] = (),
        gradient: bool = False,
        zeros_without_rows: bool = False,
        raw_pointers: bool = False,
        simplify: Callable[[SimpleNamespace], Mapping[str, object]] = lambda _: {},
        formats: Mapping[str, Format] | Format | None = None,
    ) -> None:
        self.schemas, self.names, self.accepts = schemas, names, accepts
        self.dtypes, self.ignores, self.gradient = dtypes, ignores, gradient
        self.returns, self.simplify, self.formats = returns, simplify, formats
        self.zeros_without_rows, self.raw_pointers = zeros_without_rows, raw_pointers
