"""Writes LLVM's IR with Python's own operators and `with` blocks.

It makes the text directly, since `llvmlite.ir` has no loops and is several times slower.
"""

import contextlib
import ctypes
import itertools
from collections.abc import Callable, Iterator
from typing import Any

_SUFFIXES = {"float": "f32", "double": "f64"}


def _arithmetic(name: str) -> Callable[["Term", "Term | int"], "Term"]:
    return lambda self, other: self.apply(name, other)


def _comparison(name: str) -> Callable[["Term", "Term | int"], "Term"]:
    return lambda self, other: self.compare(name, other)


class Term:
    """A scalar. Using an operator writes an instruction, which takes integers to be signed."""

    __slots__ = ("code", "text", "type")

    def __init__(self, code: "Code", type: str, text: str) -> None:
        self.code, self.type, self.text = code, type, text

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("A term has no value until the code runs. Use Code.when.")

    def like(self, other: "Term | int") -> "Term":
        return other if isinstance(other, Term) else self.code.number(other, self.type)

    def apply(self, name: str, other: "Term | int") -> "Term":
        return self.code.do(self.type, f"{name} {self}, {self.like(other).text}")

    def compare(self, predicate: str, other: "Term | int") -> "Term":
        name = "fcmp" if self.type in _SUFFIXES else "icmp"
        return self.code.do("i1", f"{name} {predicate} {self}, {self.like(other).text}")

    def intrinsic(self, name: str, *others: "Term | int") -> "Term":
        name = f"llvm.{name}.{_SUFFIXES.get(self.type, self.type)}"
        return self.code.call(self.type, name, self, *map(self.like, others))

    def choose(self, yes: "Term", no: "Term | int") -> "Term":
        return self.code.do(yes.type, f"select {self}, {yes}, {yes.like(no)}")

    def cast(self, name: str, type: str) -> "Term":
        return self if type == self.type else self.code.do(type, f"{name} {self} to {type}")

    def wide(self, *, signed: bool = False) -> "Term":
        return self.cast("sext" if signed and self.type != "i1" else "zext", "i64")

    def clamp(self, low: "Term | int", high: "Term | int") -> "Term":
        return self.intrinsic("smax", low).intrinsic("smin", high)

    def has(self, bits: "Term | int") -> "Term":
        return (self & bits).ne(0)

    def __invert__(self) -> "Term":
        return self ^ -1

    __add__, __sub__, __mul__ = _arithmetic("add"), _arithmetic("sub"), _arithmetic("mul")
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __lt__, __le__, eq = _comparison("slt"), _comparison("sle"), _comparison("eq")
    __gt__, __ge__, ne = _comparison("sgt"), _comparison("sge"), _comparison("ne")


class Array:
    """Elements of one type in memory, at a pointer or at an address that is an integer."""

    def __init__(self, start: Term, type: str) -> None:
        self.start, self.type = start.cast("inttoptr", "ptr"), type

    def at(self, index: Term | int) -> Term:
        offset = index if isinstance(index, Term) else f"i64 {index}"
        return self.start.code.do("ptr", f"getelementptr {self.type}, {self.start}, {offset}")

    def after(self, index: Term | int, type: str = "") -> "Array":
        return Array(self.at(index), type or self.type)

    def __getitem__(self, index: Term | int) -> Term:
        return self.start.code.do(self.type, f"load {self.type}, {self.at(index)}, align 1")

    def __setitem__(self, index: Term | int, value: Term | int) -> None:
        code = self.start.code
        value = value if isinstance(value, Term) else code.number(value, self.type)
        code.write(f"store {value}, {self.at(index)}, align 1")

    def fill(self, byte: Term | int, nbytes: Term | int) -> None:
        code = self.start.code
        byte = byte if isinstance(byte, Term) else code.number(byte, "i8")
        code.call("void", "llvm.memset.p0.i64", self.start, byte, nbytes, code.number(0, "i1"))

    def copy_from(self, source: "Array", nbytes: Term) -> None:
        code, name = self.start.code, "llvm.memcpy.p0.p0.i64"
        code.call("void", name, self.start, source.start, nbytes, code.number(0, "i1"))


class Variable:
    def __init__(self, place: Array) -> None:
        self._place = place

    @property
    def value(self) -> Term:
        return self._place[0]

    @value.setter
    def value(self, value: Term | int) -> None:
        self._place[0] = value


class Record:
    """A structure of 64-bit words that Python shares. Its fields are attributes here too."""

    def __init__(self, start: Term, layout: type[ctypes.Structure]) -> None:
        vars(self).update(address=start, _words=Array(start, "i64"), _layout=layout)

    def __getattr__(self, name: str) -> Any:
        return self._words[getattr(self._layout, name).offset // 8]

    def __setattr__(self, name: str, value: Term | int) -> None:
        self._words[getattr(self._layout, name).offset // 8] = value


class Code:
    """One module."""

    def __init__(self) -> None:
        self.known: dict[Any, Term] = {}
        """For the caller's own use: what has been computed since the last label."""
        self._declared: dict[str, str] = {}
        self._done: list[str] = []
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._names = itertools.count()
        self._obstacles = 0
        """Labels and calls so far."""

    def __str__(self) -> str:
        return "\n".join([*self._declared.values(), *self._done])

    def declare(self, name: str, text: str) -> None:
        self._declared[name] = text

    @contextlib.contextmanager
    def function(self, result: str, name: str, *types: str) -> Iterator[list[Term]]:
        """Its body ends with `leave`, unless it gives nothing."""
        parameters = [Term(self, type, f"%a{n}") for n, type in enumerate(types)]
        self._declared[name] = ""
        self._entry = [f"define {result} @{name}({', '.join(map(str, parameters))}) nounwind {{"]
        self._lines = []
        yield parameters
        self._done += [
            *self._entry,
            *self._lines,
            "ret void" if result == "void" else "unreachable",
        ]
        self._done.append("}")

    @contextlib.contextmanager
    def at_entry(self) -> Iterator[None]:
        lines, self._lines = self._lines, self._entry
        yield
        self._lines = lines

    # Instructions.

    def write(self, line: str) -> None:
        self._lines.append(line)

    def do(self, type: str, text: str) -> Term:
        name = f"%v{next(self._names)}"
        self._lines.append(f"{name} = {text}")
        return Term(self, type, name)

    def number(self, value: int, type: str = "i64") -> Term:
        if type in _SUFFIXES:
            return Term(self, type, f"{value}.0")
        half = 1 << int(type[1:]) - 1
        return Term(self, type, str((value + half) % (2 * half) - half))

    def call(self, result: str, name: str, *arguments: Term | int) -> Term:
        terms = [each if isinstance(each, Term) else self.number(each) for each in arguments]
        types = ", ".join(each.type for each in terms)
        self._declared.setdefault(name, f"declare {result} @{name}({types}) nounwind")
        self._obstacles += not name.startswith("llvm.")
        text = f"call {result} @{name}({', '.join(map(str, terms))})"
        if result != "void":
            return self.do(result, text)
        self.write(text)
        return Term(self, result, "")

    def room(self, type: str) -> Array:
        """For one scalar."""
        with self.at_entry():
            return Array(self.do("ptr", f"alloca {type}"), type)

    def variable(self, first: Term | int, type: str = "i64") -> Variable:
        variable = Variable(self.room(first.type if isinstance(first, Term) else type))
        variable.value = first
        return variable

    # Control.

    def label(self) -> str:
        return f"b{next(self._names)}"

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self.known = {}
        self._obstacles += 1

    def jump(self, target: str, then: str = "", note: str = "") -> None:
        """What is written next is at the label `then`, which by default is the target."""
        self.write(f"br label %{target}{note}")
        self._start(then or target)

    def branch(self, condition: Term, yes: str, no: str, then: str = "") -> None:
        self.write(f"br {condition}, label %{yes}, label %{no}")
        self._start(then or yes)

    def leave(self, result: Term | None = None) -> None:
        self.write(f"ret {'void' if result is None else result}")
        self._start(self.label())

    @contextlib.contextmanager
    def when(self, condition: Term) -> Iterator[None]:
        self.branch(condition, self.label(), end := self.label())
        yield
        self.jump(end)

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Term], *, width: int = 1) -> Iterator[None]:
        """It is vectorised at this `width`, unless its body branches or calls a function.

        LLVM is never left to choose, since its cost model can end the process with an assertion.
        A plain loop is marked too, or it would inherit the hints of a last loop in it that goes.
        """
        self.jump(test := self.label())
        self.branch(condition(), self.label(), end := self.label())
        obstacles, hints = self._obstacles, {"isvectorized": "i32 1"}
        yield
        if width > 1 and obstacles == self._obstacles:
            hints = {"vectorize.enable": "i1 true", "vectorize.width": f"i32 {width}"}
        name = f"!{next(self._names)}"
        nodes = ", ".join(f'!{{!"llvm.loop.{key}", {value}}}' for key, value in hints.items())
        self.declare(name, f"{name} = distinct !{{{name}, {nodes}}}")
        self.jump(test, end, f", !llvm.loop {name}")

    @contextlib.contextmanager
    def loop(self, start: Term | int, stop: Term | int, *, width: int = 1) -> Iterator[Term]:
        counter = self.variable(start)
        with self.repeat(lambda: counter.value < stop, width=width):
            yield (index := counter.value)
            counter.value = index.apply("add nsw", 1)
