"""How an operator is called from PyTorch. This is data: only the torch back end imports torch."""

from collections.abc import Mapping


class TorchCall:
    """One or more real schemas, each with its namespace: `"npu::npu_swiglu(Tensor self) -> ..."`.

    An argument goes to the input or parameter of its name, in either spelling, or of the name that
    `names` gives it. `None` leaves a parameter at its default. An argument that goes nowhere is
    not modelled, so it must have its default, or the value that `accepts` gives it. A `Tensor[]`
    fills one of the operator's `variadic` lists, or holds the one tensor of a plain input. The
    integer arguments named in `dtypes` stand for a `torch.dtype`, and arrive as a `DType`. An
    argument with the name of an output is written to.

    The results are the operator's outputs in order; a schema that returns nothing writes its
    outputs in place. `gradient` says that the call has a backward pass on the device, which
    is then derived from the operator's `function`. Without it, a backward pass is refused.
    """

    def __init__(
        self,
        *schemas: str,
        names: Mapping[str, str] = {},
        accepts: Mapping[str, object] = {},
        dtypes: tuple[str, ...] = (),
        gradient: bool = False,
    ) -> None:
        self.schemas, self.names, self.accepts = schemas, names, accepts
        self.dtypes, self.gradient = dtypes, gradient
