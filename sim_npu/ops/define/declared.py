"""Operators that are stated once, as named axes, a kernel and a reference."""

import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, dataclass_transform

import numpy as np

from sim_npu.errors import Check, Hazard, UnsupportedError
from sim_npu.gate import ACLNN, Call, Rule, Signature, Stage, aclnn, by_shapes
from sim_npu.gate.axes import Sizes, formula, pattern, run_name
from sim_npu.gate.rules import misfit
from sim_npu.gate.signature import Combination, Dialect, Problem
from sim_npu.ops.define import samples
from sim_npu.ops.define.conditions import Require, Work
from sim_npu.ops.define.groups import Groups
from sim_npu.ops.define.protocol import Arrays, Cost, Operator, Tolerance, reserved_rule
from sim_npu.ops.define.slots import ANY, Dtypes, T, by_rule
from sim_npu.ops.define.values import Values
from sim_npu.tensor import DType, Format, TensorDesc

Rules = Sequence[Require | Rule | str]


@dataclass_transform(kw_only_default=True, frozen_default=True)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Declared(Operator):
    """The rules, output descriptors, sanitizer checks, samples and cost that follow from axes.

    A subclass is a frozen dataclass without saying so. It sets `inputs`, `outputs` and the other
    attributes below, or makes them properties where they depend on its parameters. Any method of
    `Operator` can still be overridden. It has no `compute`: `Rowwise` and `Whole` add one.
    """

    dialect: ClassVar[Dialect] = ACLNN
    format_rule: ClassVar[str | None] = "format"
    output_rule: ClassVar[str] = "outputs"
    """The aclnn dialect's rules that inputs are row-major, and that outputs are as inferred."""
    oracle: ClassVar[Any] = None
    """The reference. It gets the inputs in order, with floats as float64, and by keyword those
    parameters and axes that it names. `dtype` names the first input's dtype."""
    sizes: ClassVar[Mapping[str, Any]] = {}
    """The axes of a sample. `rows` stands for `...`, unless it is an axis itself."""
    modes = {"default": {}}

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    @property
    def prefix(self) -> str:
        """What its rules' names start with; by default its own name, as in `add-rms-norm`."""
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", self.name).lower()

    @property
    def inputs(self) -> Mapping[str, T]:
        raise NotImplementedError(f"{self.name} declares no inputs.")

    @property
    def outputs(self) -> Mapping[str, T]:
        raise NotImplementedError(f"{self.name} declares no outputs.")

    @property
    def rules(self) -> Rules:
        """What axes and dtypes cannot say. The name of a derived rule moves it to that place."""
        return ()

    @property
    def work(self) -> Work:
        return Work()

    @property
    def reuses_plan(self) -> bool:  # type: ignore[override]
        return not any(tensor.host for tensor in self.inputs.values())

    def known_axes(self, shapes: Mapping[str, tuple[int, ...]]) -> Sizes:
        """Axes that no pattern can bind, from the given inputs' unchecked shapes."""
        return {}

    # Axes.

    @functools.cached_property
    def parameters(self) -> Sizes:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _shapes(self, call: Call) -> dict[str, tuple[int, ...]]:
        """A required input counts even if it has no rows."""
        slots = self.inputs.items()
        return {name: call[name].shape for name, t in slots if not t.optional or name in call}

    def _unbound(self, shapes: Mapping[str, tuple[int, ...]]) -> Sizes:
        return self.parameters | self.known_axes(shapes)

    def _bound(self, shapes: Mapping[str, tuple[int, ...]]) -> Sizes:
        sizes = self._unbound(shapes)
        for name in self._binding_order:
            if name in shapes:
                pattern(self.inputs[name].axes).bind(shapes[name], sizes)
        return {"rows": math.prod(sizes.get("...", ()))} | sizes

    @functools.cached_property
    def _patterned(self) -> Mapping[str, T]:
        return {name: tensor for name, tensor in self.inputs.items() if tensor.axes}

    @functools.cached_property
    def _binding_order(self) -> list[str]:
        checked = [name for _, names in by_rule(self._patterned, "shape_rule") for name in names]
        return list(dict.fromkeys([*checked, *self._patterned]))

    @by_shapes
    def axes(self, call: Call) -> Sizes:
        """Every name that a formula may use, for inputs that have passed the gate."""
        return self._bound(self._shapes(call))

    def binds_outputs(self, call: Call) -> bool:
        """Whether `infer` can do without the gate, since the inputs give every axis."""
        return all(
            pattern(each.axes).follows_from(self.axes(call)) for each in self.outputs.values()
        )

    # What the gate needs.

    @functools.cached_property
    def _dtypes(self) -> Dtypes:
        return Dtypes({**self.inputs, **self.outputs})

    def _settled(self, rule: Require | Rule | str, known: Iterable[str] = ()) -> bool:
        """Whether it needs only the parameters and `known`, and may be checked that early."""
        names = {*self.parameters, *known}
        return isinstance(rule, Require) and not rule.stage and rule.names <= names

    def _built(self, rule: Require | Rule) -> Rule:
        if isinstance(rule, Rule):
            return rule
        status = self.dialect.parameter
        if self._settled(rule):
            return rule.rule(self.prefix, lambda _: self.parameters, status, Stage.CREATE)

        def names(call: Call) -> Sizes:
            tensors = {name: None if d.is_empty else d for name, d in call.descs.items()}
            return tensors | (self.parameters if early else self.axes(call))

        early = rule.names <= {*self.parameters, *self._optional}
        status = status if early else self.dialect.shape
        built = rule.rule(self.prefix, names, status, Stage.DESCRIPTORS)
        once = by_shapes(lambda _, call: built.problem(call))  # It may be due at every setup.
        return dataclasses.replace(built, problem=functools.partial(once, self))

    @property
    def _optional(self) -> list[str]:
        return [name for name, tensor in self.inputs.items() if tensor.optional]

    def creation_rules(self) -> Iterator[Rule]:
        if "rsv" in self.parameters:
            yield reserved_rule(f"{self.prefix}.reserved", self.parameters["rsv"])
        built = (self._built(rule) for rule in self.rules if not isinstance(rule, str))
        yield from (rule for rule in built if rule.stage is Stage.CREATE)

    def signature(self) -> Signature:
        inputs, outputs = (tuple(map(self._dtypes.slot, s)) for s in (self.inputs, self.outputs))
        rules = tuple(rule for rule in self._rules() if rule.stage is not Stage.CREATE)
        return Signature(self.name, inputs, outputs, rules, self.table(), dialect=self.dialect)

    def table(self) -> tuple[Combination, ...]:
        """The dtypes that go together, by the inputs that choose them."""
        return self._dtypes.table()

    def _rules(self) -> Iterator[Rule]:
        """Formats, dtypes, which inputs are given, shapes, the rest, and outputs."""
        types: dict[str, Rule] = {}
        if not self.dialect.has_table:
            if name := self.format_rule:
                types[name] = aclnn.row_major(f"{self.prefix}.{name}", list(self.inputs))
            typed = {name: t for name, t in self.inputs.items() if t.dtype != ANY}
            for name, slots in by_rule(typed, "dtype_rule"):
                types[name] = self._dtypes.rule(f"{self.prefix}.{name}", slots)
        shapes = {n: self._shape_rule(n, s) for n, s in by_rule(self._patterned, "shape_rule")}
        listed = list(self.rules)
        late = [x for x in listed if self._settled(x) or not self._settled(x, self._optional)]
        early = [rule for rule in listed if rule not in late]
        unplaced = [each for each in (*types, *early, *shapes) if each not in late]
        for rule in (*unplaced, *late):
            yield (types | shapes)[rule] if isinstance(rule, str) else self._built(rule)
        if not self.dialect.has_table:
            yield aclnn.as_inferred(f"{self.prefix}.{self.output_rule}", self.infer)

    def _shape_rule(self, rule: str, names: list[str]) -> Rule:
        tensors = {name: self.inputs[name] for name in names}

        def problem(call: Call) -> Problem:
            vars(call.dims).update(self._unbound(self._shapes(call)))
            found = (
                misfit(call, name, each.axes) for name, each in tensors.items() if name in call
            )
            return next(filter(None, found), None)

        text = ", ".join(f"{name} is {self._dtypes.slot(name).shape}" for name in names)
        fixes = (tensor.fix for tensor in tensors.values() if tensor.fix)
        fix = next(fixes, "Check the order of the inputs and of their axes.")
        return Rule(f"{self.prefix}.{rule}", self.dialect.shape, text, fix, problem)

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        """An output of an input's axes and dtype has that input's format too."""
        sizes = self.axes(call)
        chosen = {name: call[name].dtype for name in self._shapes(call)}
        alike = {(self.inputs[name].axes, chosen[name]): name for name in reversed(chosen)}
        descs = []
        for name, output in self.outputs.items():
            dtype = self._dtypes.allowed(name, chosen)[0]
            if twin := output.in_place or alike.get((output.axes, dtype)):
                descs.append(call[twin])
            else:
                format = output.format if isinstance(output.format, Format) else Format.ND
                descs.append(TensorDesc(dtype, pattern(output.axes).shape(sizes), format))
        return descs

    # What a launch needs.

    @property
    def checks(self) -> tuple[Check, ...]:  # type: ignore[override]
        found = (c for each in self.inputs.values() if each.values for c in each.values.checks)
        return tuple(dict.fromkeys(found))

    def plan(self, call: Call) -> Sizes:
        """The axes. Host inputs are copied now, as every operator's are."""
        for name, tensor in self.inputs.items():
            if tensor.host and name in call:
                call.host(name)
        return self.axes(call)

    def sanitize(self, call: Call, plan: Sizes) -> Iterable[Hazard]:
        for name, values in self._valued:
            for hazard in values.sanitize(call, name, plan) if name in call else ():
                whole = hazard.finding.severity == "error"
                yield hazard._replace(spoils=None) if whole else hazard

    @functools.cached_property
    def _valued(self) -> list[tuple[str, Values]]:
        return [(name, tensor.values) for name, tensor in self.inputs.items() if tensor.values]

    def cost(self, call: Call, plan: Sizes) -> Cost:
        return Cost(self.work.flops(plan), super().cost(call, plan).bytes)

    def work_kind(self, call: Call, cost: Cost) -> str:
        return self.work.kind

    def keywords(self, function: Any, sizes: Sizes, dtype: np.dtype) -> dict[str, Any]:
        """The parameters and axes that `function` names after its inputs."""
        names = list(inspect.signature(function).parameters)[len(self.inputs) :]
        known = sizes | {"dtype": dtype} | self.parameters
        return {name: known[name] for name in names if name in known}

    # What a test needs.

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        if unknown := sizes.keys() - self.sizes.keys():
            problem = f"{self.name} takes no size {min(unknown)!r}."
            raise samples.UnknownSize(f"{problem} {self.sample_help()}")
        return self.draw(rng, dtype, SimpleNamespace(**{**self.sizes, **sizes}))

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """A sample, given every one of `sizes`. Override it where inputs depend on each other."""
        sizes = vars(size)
        shapes = self._sample_shapes(sizes)
        samples.check_shapes(sizes, shapes.values())
        axes, chosen, arrays = self._bound(shapes), dict[str, DType](), {}
        for name, shape in shapes.items():
            tensor, allowed = self.inputs[name], self._dtypes.allowed(name, chosen)
            chosen[name] = own if (own := DType.of(dtype)) in allowed or not allowed else allowed[0]
            fill: Any = formula(tensor.fill)(axes) if isinstance(tensor.fill, str) else tensor.fill
            if isinstance(tensor.values, Groups):
                arrays[name] = tensor.values.draw(rng, shape[0], axes).astype(chosen[name].numpy)
                continue
            if tensor.values and not isinstance(fill, tuple):
                fill = tuple(tensor.values.bounds(axes, shapes))
            arrays[name] = samples.draw(rng, shape, chosen[name].numpy, fill)
        return arrays

    def _sample_shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        drawn = {name: tensor for name, tensor in self.inputs.items() if tensor.fill is not None}
        axes = {axis for tensor in drawn.values() for axis in tensor.axes.split()}
        runs = {name for axis in axes if (name := run_name(axis))}
        if "rows" in sizes and "rows" not in axes:
            sizes = sizes | {"...": sizes["rows"]}
        known = self.parameters | sizes | {n: (sizes[n],) if n in sizes else () for n in runs}
        try:
            return {name: pattern(tensor.axes).shape(known) for name, tensor in drawn.items()}
        except NameError as error:
            raise UnsupportedError(f"{self.name} has no size for {error.name!r}.") from None

    def sample_help(self) -> str:
        if type(self).sample is not Declared.sample:
            return super().sample_help()
        return "Sizes: " + ", ".join(f"`{name}`" for name in self.sizes) + "."

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        if (oracle := type(self).oracle) is None:
            raise UnsupportedError(f"{self.name} declares no oracle, so it cannot be checked.")
        sizes = self._bound({name: array.shape for name, array in inputs.items()})
        exact = {n: a if a.dtype.kind in "iub" else a.astype(float) for n, a in inputs.items()}
        keywords = self.keywords(oracle, sizes, next(iter(inputs.values())).dtype)
        results = oracle(*map(exact.get, self.inputs), **keywords)
        return [results] if isinstance(results, np.ndarray) else list(results)

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        chosen = {name: desc.dtype for name, desc in descs.items() if not desc.is_empty}
        dtype = self._dtypes.allowed(output, chosen)[0]
        once, tensor = Tolerance.of_rounding(dtype), self.outputs[output]
        return tensor.tolerance or once._replace(band=once.band * tensor.roundings)
