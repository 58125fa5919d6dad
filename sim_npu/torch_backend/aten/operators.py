"""What never changes about one of PyTorch's operators, worked out once from its schema."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from sim_npu.device.tasks.task import INDEX, MOVE, OVERWRITE, READ, WRITE
from sim_npu.torch_backend.aten import products
from sim_npu.torch_backend.aten.support import Support, is_masked_fill
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.tensors import memory, picks, poison

Arguments = dict[str, Any]
Tensors = list[tuple[str, torch.Tensor]]
"""A call's `npu` tensors, each with the name of its argument."""

SEQUENCES = (list, tuple)
_NUMBERS = (bool, int, float, complex)
_NORMS = re.compile(r"(native_)?(batch|group|layer)_norm(_legit|_with_update)?")
_LOOKING = frozenset((torch.Tag.pointwise, torch.Tag.reduction))
_ROUNDS_ONCE = ("add", "sub", "mul", "div", "neg")
_EXACT = {float: torch.float64, complex: torch.complex128}


class Operator:
    def __init__(self, op: Any) -> None:
        schema = private.schema_of(op)
        self.op, self.name, arguments = op, schema.name, schema.arguments
        self.kernel = private.dispatcher_of(op)
        plain = self.name.partition("::")[2].strip("_")
        self.names = [each.name for each in arguments]
        changed = [x for x in arguments if x.alias_info is not None and x.alias_info.is_write]
        written = {each.name for each in changed}
        self.outs = {each.name for each in changed if each.is_out}
        self.pick = picks.pick_for(plain, "self" in written)
        draws = "generator" in self.names and "rrelu" not in plain
        updates = plain not in ("fill", "zero") and not draws
        indices, moves = picks.indices_of(plain, self.names), poison.moves(plain)

        def role(name: str) -> int:
            reading = MOVE if moves and name not in poison.STEERING else READ
            if name not in written:
                return INDEX if name in indices else reading
            return WRITE | reading if updates and name not in self.outs else OVERWRITE

        self.roles = {x.name: role(x.name) for x in arguments if "Tensor" in str(x.type)}
        """Of the arguments that may hold tensors."""
        self.training_roles = self.roles
        if "batch_norm" in plain and "backward" not in plain:  # Their schemas may say otherwise.
            statistics = self.roles.keys() & {"running_mean", "running_var"}
            self.training_roles = self.roles | dict.fromkeys(statistics, READ | WRITE)
            self.roles = self.roles | dict.fromkeys(statistics, READ)
        self.writes = any(role & WRITE for role in self.training_roles.values())
        self.devices = [each.name for each in arguments if "Device" in str(each.type)]
        self._no_numbers = {x.name for x in arguments if isinstance(x.type, torch.TensorType)}
        if private.takes_numbers(self.name.removeprefix("aten::")):
            self._no_numbers.clear()
        self._host_indices = "indices" * (plain in ("index", "index_put", "index_put_impl"))
        self.is_random = "generator" in self.names or plain == "native_dropout"
        self.has_statistics = bool(_NORMS.fullmatch(plain))
        self.is_product = self.name in products.NAMES
        self.is_exact = plain in _ROUNDS_ONCE or (moves and not (self.pick and self.pick.writes))
        """Whether its result is the same however many threads make it."""
        is_known = self.is_exact or self.is_product or bool(_LOOKING.intersection(op.tags))
        self.only_looks = not self.writes and (is_known or plain == "scaled_dot_product_attention")
        """Whether its kernel leaves its tensors as they are. Some reshape their inputs."""
        self.follow, self.support = poison.Rule(op), Support(plain, self.names)

    def roles_in(self, given: Arguments) -> dict[str, int]:
        if self._host_indices and "values" in given and is_masked_fill(given):
            return self.roles | {"indices": MOVE}
        return self.roles if "training" in given and not given["training"] else self.training_roles

    def tensors(self, given: Arguments) -> Tensors:
        """It refuses those on the host that cannot go by value, and wraps numbers in `given`."""
        found = []
        for name in self.roles:
            if name not in given:
                continue
            if type(value := given[name]) is torch.Tensor and not (value.is_cpu or value.is_meta):
                found += [(name, value)]
                continue
            if type(value) in _NUMBERS:
                given[name] = _wrapped(value, given) if name in self._no_numbers else value
                continue
            for tensor in value if type(value) in SEQUENCES else (value,):
                if tensor is None:
                    continue
                if not (tensor.is_cpu or tensor.is_meta):
                    found += [(name, tensor)]
                elif self.roles[name] & WRITE or (tensor.dim() and name != self._host_indices):
                    raise memory.mixed_devices(self.name, f", argument {name}")
        return found


described = functools.cache(Operator)


def _wrapped(number: Any, given: Arguments) -> torch.Tensor:
    """The dispatcher gives `x % 3` a number for a tensor, which few operators take back."""
    peer = next((x for x in given.values() if isinstance(x, torch.Tensor)), 0)
    exact = torch.tensor(number, dtype=_EXACT.get(type(number)), device="cpu")
    dtype = torch.result_type(peer, number)
    return exact if torch.result_type(peer, exact) == dtype else exact.to(dtype)


def replaced(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """An argument or a result, with each tensor in it changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, SEQUENCES):
        return type(value)([replaced(each, change) for each in value])
    return value
