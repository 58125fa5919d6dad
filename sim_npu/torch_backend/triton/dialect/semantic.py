"""What Triton-Ascend's operators mean, and the checks that the verifier would have made."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import triton.language as tl
from triton._C.libtriton import ir
from triton.language.semantic import TritonSemantic

from sim_npu.errors import UnsupportedError


def plain(value: Any) -> Any:
    """Without `constexpr`, and with lists for tuples."""
    if isinstance(value, tl.constexpr):
        return plain(value.value)
    return [*map(plain, value)] if isinstance(value, list | tuple | tl.tuple) else value


def require_alike(x: tl.tensor, y: tl.tensor, name: str) -> None:
    if x.type != y.type:
        raise TypeError(f"{name} needs operands of one type, got {x.type} and {y.type}.")


def require_mask(mask: tl.tensor | None) -> None:
    if mask is not None and not mask.dtype.is_bool():
        raise TypeError(
            f"A mask must be boolean, got {mask.dtype}. A load from a bool tensor gives int8: "
            "cast it with .to(tl.int1)."
        )


def _comparing(compare: Callable[..., tl.tensor]) -> Callable[..., tl.tensor]:
    """A constant takes part in promotion, so that an int8 can be compared with 300."""
    return lambda self, x, y: compare(self, self.to_tensor(x), self.to_tensor(y))


class Semantic(TritonSemantic):
    def __init__(self, generator: Any) -> None:
        super().__init__(generator.builder)
        self.generator = generator
        self.loaded_booleans: list[ir.value] = []
        """The int8 values that came straight from a bool tensor."""

    def unsupported(self, name: str, advice: str) -> NoReturn:
        line = self.generator.begin_line + self.generator.cur_node.lineno
        place = f"{self.generator.file_name}:{line}"
        raise UnsupportedError(f"{name} at {place} is not modelled. {advice}")

    def extern(self, symbol: str, operands: Sequence[tl.tensor], result: tl.dtype) -> tl.tensor:
        """One of the lowering's own operations, whose types nothing verifies."""
        handles, kind = [each.handle for each in operands], result.to_ir(self.builder)
        handle = self.builder.create_extern_elementwise("", "", symbol, handles, kind, True)
        return tl.tensor(handle, result)

    # Types

    def to_tensor(self, x: Any, check_type: bool = True) -> Any:
        """The device has no float64, so no constant is given that type for its size."""
        if isinstance(x, tl.constexpr):
            x = x.value
        if isinstance(x, float):
            return self.scalar_constant(x, tl.float32)
        return super().to_tensor(x, check_type)

    def to_tensor_type(self, x: Any) -> tl.dtype:
        return tl.float32 if isinstance(x, float) else super().to_tensor_type(x)

    def truth(self, x: Any) -> tl.tensor:
        return self.cast(self.to_tensor(x), tl.int1)

    def promoted(self, x: Any) -> tl.tensor:
        """Maxima, minima and scans of bfloat16 give float32."""
        x = self.to_tensor(x)
        return self.cast(x, tl.float32) if x.dtype.is_bf16() else x

    def widened(self, x: tl.tensor) -> tl.tensor:
        if x.dtype.primitive_bitwidth >= 32:
            return x
        return self.cast(x, tl.float32 if x.dtype.is_floating() else tl.int32)

    def cast(self, x: tl.tensor, dtype: tl.dtype, fp_downcast_rounding: Any = None) -> tl.tensor:
        if dtype.scalar.is_ptr() and x.dtype.is_int() and x.dtype.int_bitwidth != 64:
            raise TypeError(f"A pointer is made from a 64-bit integer, got {x.dtype}.")
        return super().cast(x, dtype, fp_downcast_rounding)

    # Operators

    equal = _comparing(TritonSemantic.equal)
    not_equal = _comparing(TritonSemantic.not_equal)
    less_than = _comparing(TritonSemantic.less_than)
    less_equal = _comparing(TritonSemantic.less_equal)
    greater_than = _comparing(TritonSemantic.greater_than)
    greater_equal = _comparing(TritonSemantic.greater_equal)

    def logical_and(self, x: tl.tensor, y: tl.tensor) -> tl.tensor:
        return self.and_(self.truth(x), self.truth(y))

    def logical_or(self, x: tl.tensor, y: tl.tensor) -> tl.tensor:
        return self.or_(self.truth(x), self.truth(y))

    def _restored(self, x: tl.tensor) -> tl.tensor:
        """A loaded boolean as the boolean that it was."""
        return self.truth(x) if any(x.handle is each for each in self.loaded_booleans) else x

    def minus(self, x: tl.tensor) -> tl.tensor:
        if self._restored(x).dtype.is_bool():
            raise TypeError("A boolean cannot be negated with -. Use ~, or cast it first.")
        return super().minus(x)

    def invert(self, x: tl.tensor) -> tl.tensor:
        return super().invert(self._restored(x))

    def not_(self, x: tl.tensor) -> tl.tensor:
        """It flips every bit of an integer, so `not 2` is -3."""
        return self.invert(x)

    def minimum(self, x: Any, y: Any, propagate_nan: Any) -> tl.tensor:
        return super().minimum(self.promoted(x), self.promoted(y), propagate_nan)

    def maximum(self, x: Any, y: Any, propagate_nan: Any) -> tl.tensor:
        return super().maximum(self.promoted(x), self.promoted(y), propagate_nan)

    def clamp(self, x: Any, low: Any, high: Any, propagate_nan: Any) -> tl.tensor:
        result = super().clamp(*map(self.promoted, (x, low, high)), propagate_nan)
        if not result.dtype.is_floating():
            raise TypeError(f"tl.clamp takes floats, got {result.dtype}.")
        return result

    def where(self, condition: tl.tensor, x: Any, y: Any) -> tl.tensor:
        x, y = self.binary_op_type_checking_impl(x, y, True, True)
        require_alike(x, y, "tl.where")
        return super().where(self._restored(condition), x, y)

    # Blocks

    def arange(self, start: int, end: int) -> tl.tensor:
        if not isinstance(start, int) or not isinstance(end, int):
            raise ValueError("The bounds of tl.arange must be constants. Mark them tl.constexpr.")
        if not 0 <= start < end < 2**31:
            raise ValueError(f"tl.arange needs 0 <= start < end < 2**31, got {start} and {end}.")
        kind = tl.block_type(tl.int32, [end - start])
        return tl.tensor(self.builder.create_make_range(kind.to_ir(self.builder), start, end), kind)

    def join(self, x: tl.tensor, y: tl.tensor) -> tl.tensor:
        x, y = self.broadcast_impl_value(x, y)
        require_alike(x, y, "tl.join")
        return super().join(x, y)

    def gather(self, x: tl.tensor, index: tl.tensor, axis: int) -> tl.tensor:
        """The IR's integers have no sign, and an index is read as a signed one."""
        return super().gather(
            x, self.widened(index) if index.dtype.is_int_unsigned() else index, axis
        )

    def _str_to_dot_input_precision(self, precision: str) -> Any:
        """Products are exact here, also where the device may shorten their operands."""
        if precision.lower() not in (known := self.builder.options.allowed_dot_input_precisions):
            raise ValueError(f"input_precision must be one of {known}, got {precision!r}.")
        return ir.INPUT_PRECISION.IEEE

    def dot(self, x: tl.tensor, y: tl.tensor, acc: tl.tensor | None, *options: Any) -> tl.tensor:
        *others, dtype = options
        result = super().dot(x, y, acc, *others, dtype if acc is None else acc.dtype)
        if acc is not None and acc.dtype != result.dtype:
            raise TypeError(f"tl.dot of {x.dtype} adds to {result.dtype}, got {acc.dtype}.")
        return result

    # Atomic operations

    def atom_red_typechecking_impl(
        self, pointer: tl.tensor, value: tl.tensor, mask: Any, name: str
    ) -> tuple[tl.tensor, ...]:
        """The device has these for narrow integers and floats too."""
        if not pointer.dtype.is_ptr() or pointer.dtype.is_const():
            raise TypeError(f"tl.atomic_{name} needs a pointer to write to, got {pointer.type}.")
        dtype = pointer.dtype.element_ty
        if dtype.is_bool() or (dtype.is_floating() and name in ("and", "or", "xor")):
            raise TypeError(f"tl.atomic_{name} does not take {dtype}.")
        require_mask(mask := self.to_tensor(True if mask is None else mask))
        operands = self.broadcast_tensors(pointer, self.cast(value, dtype), mask)
        if operands[0].type != pointer.type:
            raise ValueError(f"tl.atomic_{name} has more values than pointers ({pointer.type}).")
        return operands

    def _atomic_extreme(self, name: str, *arguments: Any) -> tl.tensor:
        """One operation for floats as well, where upstream makes two on their bits."""
        pointer, value, mask, order, scope = arguments
        pointer, value, mask = self.atom_red_typechecking_impl(pointer, value, mask, name)
        kind = getattr(ir.ATOMIC_OP, "U" * value.dtype.is_int_unsigned() + name.upper())
        options = self._str_to_sem(order), self._str_to_scope(scope)
        handles = pointer.handle, value.handle, mask.handle
        return tl.tensor(self.builder.create_atomic_rmw(kind, *handles, *options), value.type)

    def atomic_max(self, *arguments: Any) -> tl.tensor:
        return self._atomic_extreme("max", *arguments)

    def atomic_min(self, *arguments: Any) -> tl.tensor:
        return self._atomic_extreme("min", *arguments)

    def atomic_cas(self, pointer: tl.tensor, old: tl.tensor, new: tl.tensor, *rest: Any) -> Any:
        def signless(kind: tl.dtype) -> str:
            return str(kind).replace("uint", "int")

        wanted = pointer.type.with_element_ty(pointer.dtype.element_ty)
        if {signless(old.type), signless(new.type)} != {signless(wanted)}:
            raise TypeError(f"tl.atomic_cas needs two {wanted}, got {old.type} and {new.type}.")
        return super().atomic_cas(pointer, old, new, *rest)

    # Statements

    def device_assert(self, condition: tl.tensor, message: Any, mask: Any) -> Any:
        mask = None if mask is None else self.truth(mask)
        return super().device_assert(self.truth(condition), str(message), mask)

    def assume(self, condition: tl.tensor) -> Any:
        if condition.type != tl.int1:
            raise TypeError(f"tl.assume takes one boolean, got {condition.type}.")
        return super().assume(condition)
