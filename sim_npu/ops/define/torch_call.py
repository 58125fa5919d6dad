"""How an operator is called from PyTorch. This is data: only the torch back end imports torch."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace

from sim_npu.errors import UnsupportedError
from sim_npu.tensor import DType

Adapter = Callable[[str, SimpleNamespace], Mapping[str, object]]

_DTYPES = {0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "float16", 6: "float32"}
_DTYPES |= {7: "float64", 11: "bool", 12: "int8", 13: "uint8", 14: "int32", 15: "bfloat16"}
"""By the number that a `torch.dtype` becomes in an integer argument; 12 to 14 are quantised."""
TORCH_INT8 = 1


class TorchCall:
    """One or more real schemas, each with its namespace: `"npu::npu_swiglu(Tensor input) -> ..."`.

    An argument goes to the input, output or parameter of its name, in either spelling, or of the
    name that `names` gives it. `None` leaves a parameter at its default. An argument that goes
    nowhere is not modelled, so it must be `None` or have its default.

    The results are the operator's outputs in order, or those that `returns` names, where one that
    a mode lacks is an empty tensor. A schema that returns nothing writes its outputs in place.

    `gradient` says that the call has a backward pass on the device, which is then the operator's
    `gradients`. Without it, a backward pass is refused. `True` leads from every floating-point
    result to every such argument. Names lead from the first such result to these arguments alone,
    and not in vLLM-Ascend's version of the call.

    `adapt(call, arguments)` is for the rest. It gets the call's name with its namespace, and all
    arguments as attributes. It returns, by name, arguments to replace and parameters to add.
    """

    def __init__(
        self,
        *schemas: str,
        names: Mapping[str, str] = {},
        returns: tuple[str, ...] = (),
        gradient: bool | tuple[str, ...] = False,
        adapt: Adapter | None = None,
    ) -> None:
        self.schemas, self.names, self.returns = schemas, names, returns
        self.gradient, self.adapt = gradient, adapt


def dropping(**values: object) -> Adapter:
    """For arguments that mean, with these values, what leaving them out does."""
    return lambda _, a: {name: None for name in values if vars(a).get(name) == values[name]}


def is_fork(call: str) -> bool:
    """Whether the call is vLLM-Ascend's own version of the device's."""
    return call.startswith("_C_ascend::")


def numbered_dtype(call: str, a: SimpleNamespace, name: str) -> DType | None:
    """The dtype for which an integer argument stands."""
    if (number := getattr(a, name)) is not None and number not in _DTYPES:
        call = call.rpartition("::")[2]
        raise UnsupportedError(f"{call}: the stand-in does not model the {name} numbered {number}.")
    return None if number is None else DType.of(_DTYPES[number])
