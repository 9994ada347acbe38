"""Specializes a pure function: runs it once on symbolic integers, and keeps their arithmetic.

The result is straight-line Python for any argument on which the function would take the same path.
Each comparison that it made is a guard, as in PyTorch's dynamic shapes.
"""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "truediv": "/", "mod": "%"}
_ARITHMETIC |= {"and": "&", "or": "|", "lshift": "<<", "rshift": ">>"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_IDENTITIES = {"+": 0, "-": 0, "*": 1, "//": 1}
_MOST_VARIANTS = 8


class _Code:
    """The function that is being written. No text of the caller's goes into its source."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        #: The names of expressions and guards, so that none is repeated, and of objects by id.
        self.known: dict[str | int, str] = {}
        self.is_open = True

    def assign(self, expression: str, line: str = "{name} = {expression}") -> str:
        if not self.is_open:
            raise TypeError("A symbol has outlived its function.")
        if expression not in self.known:
            self.known[expression] = name = f"v{len(self.known)}"
            self.lines.append(line.format(name=name, expression=expression))
        return self.known[expression]

    def guard(self, condition: str, holds: bool = True) -> bool:
        self.assign(f"not ({condition})" if holds else f"({condition})", "if {expression}: return")
        return holds

    def name(self, value: Any) -> str:
        return self._computed(value) or self._constant(value)

    def _constant(self, value: Any) -> str:
        if value is None or type(value) in (int, bool) or (type(value) is tuple and not value):
            return f"({value})"
        self.constants[name := f"c{id(value)}"] = value
        return name

    def _computed(self, value: Any) -> str | None:
        """The name of a symbol, or of a tuple with symbols, which is built here."""
        if type(value) is Symbol:
            return value.name
        if not isinstance(value, tuple) or id(value) in self.known:
            return self.known.get(id(value))
        if not any(names := list(map(self._computed, value))):
            return None
        names = [name or self._constant(x) for name, x in zip(names, value, strict=True)]
        items = f"({', '.join(map(str, names))},)"
        is_named = type(value) is not tuple
        return self.assign(f"new({self.name(type(value))}, {items})" if is_named else items)


class Symbol:
    """A number that a specialized function computes, with its `value` in the example.

    It is no subclass of int, so C code cannot read it unseen. To convert it fixes its value.
    """

    __slots__ = ("code", "name", "value")
    __array_ufunc__ = None

    def __init__(self, code: _Code, name: str, value: Any) -> None:
        self.code, self.name, self.value = code, name, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # For isinstance.

    def fixed(self) -> Any:
        self.code.guard(f"{self.name} == {self.code.name(self.value)}")
        return self.value

    __index__ = fixed

    def __int__(self) -> int:
        return int(self.fixed())

    def __float__(self) -> float:
        return float(self.fixed())

    def __format__(self, spec: str) -> str:
        return format(self.fixed(), spec)

    def __repr__(self) -> str:
        return repr(self.fixed())

    def __hash__(self) -> NoReturn:
        raise TypeError("A cache would keep the symbol.")

    def __bool__(self) -> bool:
        return self.code.guard(self.name, bool(self.value))

    def __neg__(self) -> Any:
        return call_pure(operator.neg, self)

    def __abs__(self) -> Any:
        return call_pure(abs, self)

    def bit_length(self) -> Any:
        return call_pure(int.bit_length, self)


def _method(name: str, sign: str, order: int = 1) -> Callable[[Symbol, Any], Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, int | float):
            is_numpy = hasattr(other, "__array__")
            return function(*(self.fixed(), other)[::order]) if is_numpy else NotImplemented
        if type(self.value) is type(other) is int:
            if (sign, other) == ("*", 0):
                return 0
            if _IDENTITIES.get(sign) == other and (order > 0 or sign in "+*"):
                return self
        code, pair = self.code, (self, other)[::order]
        value, text = function(*map(_value, pair)), f" {sign} ".join(map(code.name, pair))
        if name in _COMPARISONS:
            return code.guard(text, value)
        return Symbol(code, code.assign(text), value)

    return method


for _name, _sign in (_ARITHMETIC | _COMPARISONS).items():
    setattr(Symbol, f"__{_name}__", _method(_name, _sign))
for _name, _sign in _ARITHMETIC.items():
    setattr(Symbol, f"__r{_name}__", _method(_name, _sign, -1))


def _value(x: Any) -> Any:
    return x.value if type(x) is Symbol else x


def has_symbols(values: Sequence[Any]) -> bool:
    return Symbol in map(type, values)


def call_pure(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a pure function. On symbols that is one step, which fixes none and needs no guard."""
    if not has_symbols(arguments):
        return function(*arguments)
    code = next(x.code for x in arguments if type(x) is Symbol)
    call = f"{code.name(function)}({', '.join(map(code.name, arguments))})"
    return Symbol(code, code.assign(call), function(*map(_value, arguments)))


def _lift(code: _Code, name: str, example: Any, others: Sequence[Any], same: dict[str, Any]) -> Any:
    """The example with a symbol for each integer in which others differ. `same` gets the rest."""
    others = [x for x in others if type(x) is type(example) and x != example]
    if others and type(example) is int:
        return Symbol(code, name, example)
    is_plain = type(example) is tuple or hasattr(example, "_fields")
    if not (is_plain and (others := [x for x in others if len(x) == len(example)])):
        same[name] = example
        return example
    names = [f"{name}_{at}" for at in range(len(example))]
    code.lines.append(f"{', '.join(names)}, = {name}")
    columns = zip(names, example, zip(*others, strict=True), strict=True)
    lifted = tuple.__new__(type(example), [_lift(code, *column, same) for column in columns])
    code.known[id(lifted)] = name
    return lifted


def specialize(
    function: Callable[[Any], Any], example: Any, result: Any, others: Sequence[Any]
) -> Callable[[Any], Any] | None:
    """A faster `function`, for arguments that differ from `example` where the `others` do.

    Arguments and results are nested tuples, and `result` is that of the example. What comes back
    returns None or raises where it does not apply. None if the function cannot work on symbols.
    """
    code, same = _Code(), dict[str, Any]()
    lifted = _lift(code, "x", example, others, same)
    code.guard(f"({''.join(f'{name}, ' for name in same)}) == {code.name((*same.values(),))}")
    with contextlib.suppress(Exception):
        try:
            code.lines.append(f"return {code.name(function(lifted))}")
        finally:
            code.is_open = False
        scope = {"new": tuple.__new__, **code.constants}
        exec("\n ".join(["def specialized(x):", *code.lines]), scope)
        # This also finds a symbol in a part of the result that is no tuple.
        if scope["specialized"](example) == result:
            return scope["specialized"]
    return None


class Specializer:
    """Calls `function`, or a specialized variant of it once its arguments keep changing."""

    def __init__(self, function: Callable[[Any], Any], first: Any, delay: int = 0) -> None:
        """`first` is an argument that it has had. It starts `delay` calls later than it might."""
        self._function, self._examples = function, [first]
        self._variants: list[Callable[[Any], Any]] = []
        self._misses, self._tries = -delay, 0

    def call(self, argument: Any) -> Any:
        for variant in self._variants:
            try:
                if result := variant(argument):
                    return result
            except Exception:  # The function itself tells what is wrong, if anything is.
                pass
        result = self._function(argument)
        self._misses += 1
        # A try costs about ten calls, so they get rarer where they do not help.
        if self._misses > self._tries**2 + 1:
            self._tries += 1
            if made := specialize(self._function, argument, result, self._examples):
                self._variants = [made, *self._variants][:_MOST_VARIANTS]
        self._examples = [argument, *self._examples][:_MOST_VARIANTS]
        return result
