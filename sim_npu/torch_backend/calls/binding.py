"""Makes the call that an operator's `TorchCall` states. That class describes the convention."""

import dataclasses
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from sim_npu.errors import UnsupportedError
from sim_npu.gate.signature import ACLNN, fold
from sim_npu.ops import Operator
from sim_npu.ops.define.torch_call import TorchCall, is_fork
from sim_npu.runtime import Launcher
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.calls import bridge, gradients, irregular, overloads
from sim_npu.torch_backend.calls.autograd import Backward, is_floating
from sim_npu.torch_backend.calls.modes import mode
from sim_npu.torch_backend.internals import private

_bindings: dict[str, "_Binding"] = {}
"""By schema. They last as long as the dispatcher's registrations do."""


def bind(operator: type[Operator]) -> bool:
    """Defines the operator's own call, if it has one. A subclass does not inherit it."""
    if (call := vars(operator).get("torch")) is None:
        return False
    for text in call.schemas:
        if (known := _bindings.get(text)) and known.operator.__name__ == operator.__name__:
            known.operator, known.call = operator, call  # Its module was loaded again.
        else:
            _bindings[text] = _Binding(operator, call, text)
    return True


class _Translation(NamedTuple):
    """What follows from the arguments that are no tensors, and from which tensors came."""

    params: Operator
    inputs: list[str | None]
    outputs: list[str | None]
    """The argument for each slot. There are no outputs here if the caller gives none."""
    aclnn: bool
    returned: list[int | None]
    """The output for each name in `returns`."""


class _Binding:
    def __init__(self, operator: type[Operator], call: TorchCall, text: str) -> None:
        if call.gradient and not hasattr(operator, "gradients"):
            raise ValueError(f"{operator.__name__}: a gradient needs a Whole or a Rowwise.")
        self.namespace, separator, own = text.partition("::")
        if not separator:
            raise ValueError(f"{operator.__name__}: start the schema with a namespace, as npu::.")
        self.operator, self.call, schema = operator, call, private.parse_schema(own)
        self.name, self.full_name = schema.name, text.partition("(")[0]
        self.defaults = {each.name: each.default_value for each in schema.arguments}
        self.tensors = {each.name for each in schema.arguments if "Tensor" in str(each.type)}
        if any("List[Tensor]" in str(each.type) for each in schema.arguments):
            raise ValueError(f"{operator.__name__}: give each input a Tensor, not a Tensor[].")
        self.returns_list = [isinstance(each.type, torch.ListType) for each in schema.returns]
        self.check, self.finish = irregular.CHECKS.get(self.name), irregular.RESULTS.get(self.name)
        self.launch: Any = bridge.zeros if self.name in irregular.ZEROING else bridge.launch
        self.backward = None
        if call.gradient is True:
            tensors = tuple(filter(self.tensors.__contains__, self.defaults))
            self.backward = Backward(tensors, self._gradients, from_all=True)
        elif call.gradient and not is_fork(self.full_name):
            self.backward = Backward(call.gradient, self._gradients)
        options: dict[str, Any] = {"hides_writes": True, "backward": self.backward}
        does = f"{operator.__name__}: {operator.__doc__}"
        overloads.define(self.namespace, own, does=does, **options)(self.forward)

    def _translated(self, a: SimpleNamespace) -> tuple[_Translation, dict[Any, Any]]:
        """With the value of each argument that it names."""
        values: dict[Any, Any] = a.__dict__ | {None: None, "given": None}
        if self.call.adapt:
            values |= self.call.adapt(self.full_name, a)
        # Their text tells 0.0 from -0.0. Only creation needs the device, and the launch repeats it.
        plain = [(x, values[x] is None if x in self.tensors else values[x]) for x in values]
        key = self, self.operator, repr(plain)
        return mode().remembered(key, self._translate, values), values

    def _translate(self, values: dict[Any, Any]) -> _Translation:
        given = (name for name, value in values.items() if value is not None)
        left = {fold(self.call.names.get(name, name)): name for name in given}
        fields = (field.name for field in dataclasses.fields(self.operator))
        options = {field: values[left.pop(fold(field))] for field in fields if fold(field) in left}
        options = {k: int(x) if isinstance(x, torch.SymInt) else x for k, x in options.items()}
        params = self.operator(**options)
        signature = Launcher(params, backend.device()).signature
        inputs, outputs = (
            [left.pop(fold(slot.name), None) for slot in slots]
            for slots in (signature.inputs, signature.outputs)
        )
        for name in left.values():
            if name in self.tensors or values[name] != self.defaults.get(name):
                raise UnsupportedError(
                    f"{self.name}: the stand-in does not model this {name}. Leave it out."
                )
        made = {slot.name: at for at, slot in enumerate(signature.outputs)}
        aclnn = self.namespace != "atb" or signature.dialect is ACLNN
        returned = [made.get(name) for name in self.call.returns]
        return _Translation(params, inputs, outputs * any(outputs), aclnn, returned)

    def forward(self, a: SimpleNamespace) -> Any:
        (params, inputs, outputs, aclnn, returned), values = self._translated(a)
        if self.check:
            self.check(self.name, a)
        operands = [*map(values.get, inputs)], [*map(values.get, outputs)]
        results = self.launch(params, *operands, aclnn=aclnn)
        if returned:
            like = results[0].new_empty
            results = [like(0, dtype=torch.float32) if x is None else results[x] for x in returned]
        if self.finish:
            results = self.finish(results)
        if (count := len(self.returns_list)) == 1:
            return results if self.returns_list[0] else results[0]
        return (*results, *[None] * count)[:count] or None

    def _gradients(self, a: SimpleNamespace) -> list[torch.Tensor]:
        assert self.backward
        arguments = {name: vars(a)[name] for name in self.defaults}
        known, values = self._translated(SimpleNamespace(**arguments))
        for name in self.backward.to:
            if is_floating(values[name]) and values[name] is not arguments[name]:
                raise UnsupportedError(
                    f"{self.name}: no gradient leads through `adapt`, which replaces {name}. "
                    "Make that change in the kernel, or before the call."
                )
        by_output = dict(zip(known.returned or range(len(a.grads)), a.grads, strict=False))
        grads = [*map(by_output.get, range(1 + max(x or 0 for x in by_output)))]
        inputs = [*map(values.get, known.inputs)]
        return gradients.pull_back(known.params, inputs, grads, self.backward.sources(arguments))
