"""Makes the call that an operator's `TorchCall` states. That class describes the convention."""

import dataclasses
import functools
from types import SimpleNamespace
from typing import Any

import torch

from sim_npu.errors import UnsupportedError
from sim_npu.gate import Signature
from sim_npu.gate.signature import fold
from sim_npu.ops import Operator
from sim_npu.ops.define.torch_call import TorchCall
from sim_npu.runtime import Launcher
from sim_npu.tensor import Format
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.calls import bridge, first_calls, gradients, overloads, wrapping
from sim_npu.torch_backend.calls.autograd import is_floating
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.tensors import memory

_bindings: dict[str, "_Binding"] = {}


def bind(operator: type[Operator]) -> bool:
    """Defines the operator's own call, if it has one. A subclass does not inherit it."""
    if (call := vars(operator).get("torch")) is None:
        return False
    for text in call.schemas:
        if (known := _bindings.get(text)) and known.operator.__name__ == operator.__name__:
            known.operator = operator  # Its module was loaded again.
        else:
            _bindings[text] = _Binding(operator, call, text)
    return True


@functools.lru_cache(maxsize=1024)
def _first_alike(params: Operator, text: str) -> Operator:
    """That one has worked out its declaration already. `text` tells 0.0 from -0.0."""
    return params


class _Binding:
    def __init__(self, operator: type[Operator], call: TorchCall, text: str) -> None:
        if call.gradient and not hasattr(operator, "gradients"):
            raise ValueError(f"{operator.__name__}: gradient=True needs a Whole or a Rowwise.")
        self.namespace, separator, own = text.partition("::")
        if not separator:
            raise ValueError(f"{operator.__name__}: start the schema with a namespace, as npu::.")
        self.operator, self.call, self.schema = operator, call, private.parse_schema(own)
        self.defaults = {each.name: each.default_value for each in self.schema.arguments}
        self.targets = {name: fold(call.names.get(name, name)) for name in self.defaults}
        self.fields = {fold(field.name): field.name for field in dataclasses.fields(operator)}
        backward = self.backward if call.gradient else None
        options: dict[str, Any] = {"hides_writes": True, "backward": backward}
        does = f"{operator.__name__}: {operator.__doc__}"
        overloads.define(self.namespace, own, does=does, **options)(self.forward)

    def _unmodelled(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"{self.schema.name}: the stand-in does not model {what}.")

    def _value(self, name: str, value: Any) -> Any:
        value = int(value) if isinstance(value, torch.SymInt) else value
        is_dtype = name in self.call.dtypes and value is not None
        return bridge.numbered_dtype(self.schema.name, name, value) if is_dtype else value

    def _translate(self, a: SimpleNamespace) -> tuple[Operator, Signature, dict[str, Any]]:
        """The parameters, their signature, and the argument for each slot."""
        given = vars(a) | dict(self.call.simplify(a))
        values = {target: self._value(name, given[name]) for name, target in self.targets.items()}
        for group, count in self.operator.variadic.items():
            members = values.pop(fold(group), None) or []
            values |= {fold(f"{group}{at}"): member for at, member in enumerate(members)}
            values[fold(count)] = max(len(members), values.get(fold(count)) or 0)
        implied = {f"has{key}": value is not None for key, value in values.items()}
        implied["fork"] = self.namespace == "_C_ascend"
        options = {field: values.pop(key, implied.get(key)) for key, field in self.fields.items()}
        params = self.operator(**{k: value for k, value in options.items() if value is not None})
        params = _first_alike(params, repr(params))
        signature = Launcher(params, backend.device()).signature
        slots = {name: self._single(name, values.pop(fold(name), None)) for name in signature.slots}
        for name, target in self.targets.items():
            if (value := values.get(target)) is not None and name not in self.call.ignores:
                accepted = self.defaults[name], self.call.accepts.get(name)
                if memory.tensors_in(value) or vars(a)[name] not in accepted:
                    raise self._unmodelled(f"this {name}. Leave it out")
        return params, signature, slots

    def _single(self, slot: str, value: Any) -> Any:
        if not isinstance(value, list) or (value and not isinstance(value[0], torch.Tensor)):
            return value
        if len(value) > 1:
            raise self._unmodelled(f"more than one tensor in {slot}")
        return value[0] if value else None

    def forward(self, a: SimpleNamespace) -> Any:
        params, signature, slots = self._translate(a)
        inputs, outputs = (
            [slots[s.name] for s in x] for x in (signature.inputs, signature.outputs)
        )
        aclnn = self.namespace != "atb" or signature.dialect.allows_no_rows
        self._check_formats(a)
        if check := first_calls.CHECKS.get(self.schema.name):
            check(a)
        if self.call.raw_pointers:
            wrapping.check_strides(self.schema.name, slots)
        if self.call.zeros_without_rows and 0 in inputs[0].shape:
            results = bridge.zeros(params, inputs)
        else:
            results = bridge.launch(params, inputs, outputs, aclnn=aclnn)
        if names := self.call.returns:
            made = dict(zip((slot.name for slot in signature.outputs), results, strict=True))
            like = results[0].new_empty
            results = [made[x] if x in made else like(0, dtype=torch.float32) for x in names]
        returns = self.schema.returns
        if len(returns) == 1:
            return results if isinstance(returns[0].type, torch.ListType) else results[0]
        return (*results, *[None] * len(returns))[: len(returns)] or None

    def _check_formats(self, a: SimpleNamespace) -> None:
        call, formats = self.schema.name, self.call.formats
        if isinstance(formats, Format):
            wrapping.require_format(call, formats, vars(a))
        elif formats:
            for name, format in formats.items():
                wrapping.require_format(call, format, {name: vars(a)[name]})

    def backward(self, a: SimpleNamespace) -> list[torch.Tensor]:
        params, signature, slots = self._translate(a)
        inputs = [slots[slot.name] for slot in signature.inputs]
        arguments = memory.tensors_in([vars(a)[name] for name in self.targets])
        return gradients.pull_back(
            params, signature, inputs, a.grads, [*filter(is_floating, arguments)]
        )
