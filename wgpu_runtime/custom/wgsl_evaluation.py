"""Evaluates the types and constant expressions that size a shader's bindings and workgroups.

Concrete numbers are NumPy's and abstract ones Python's, which mix by the same rules as in WGSL.
"""

import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from wgpu_runtime.custom import wgsl_types as types
from wgpu_runtime.custom.wgsl_syntax import Declaration, Module
from wgpu_runtime.custom.wgsl_types import SCALARS, Type
from wgpu_runtime.errors import UnsupportedError

_SUFFIXES = {"i": "i32", "u": "u32", "f": "f32", "h": "f16", "li": "i64", "lu": "u64", "lf": "f64"}
_SHAPED = re.compile(r"(?:vec([234])|mat([234])x([234]))([iufh]?)")
_NUMBER = re.compile(r"(0[xX][\da-fA-F]+|[\d.]+(?:[eE][+-]?\d+)?)(l?[iufh])?")


def _divide(a: Any, b: Any) -> Any:
    return a / b if np.result_type(a, b).kind == "f" else (a - np.fmod(a, b)) // b


#: From the loosest binding to the tightest.
_LEVELS: tuple[dict[str, Callable[[Any, Any], Any]], ...] = (
    {"||": operator.or_, "&&": operator.and_},
    {"|": operator.or_, "&": operator.and_, "^": operator.xor},
    {"==": operator.eq, "!=": operator.ne, "<": operator.lt, ">": operator.gt}
    | {"<=": operator.le, ">=": operator.ge},
    {"<<": operator.lshift, ">>": operator.rshift},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": np.fmod},
)
_UNARY: dict[str, Callable[[Any], Any]] = {
    "-": operator.neg,
    "~": operator.inv,
    "!": np.logical_not,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "ceil", "floor", "round", "sqrt", "trunc")},
    **{"min": np.minimum, "max": np.maximum, "clamp": np.clip},
    "select": lambda no, yes, condition: np.choose(condition, [no, yes]),
}


class Evaluator:
    """`overrides` replace the defaults of the module's `override` declarations."""

    def __init__(self, module: Module, overrides: Mapping[str, float]) -> None:
        self._module = module
        self._tokens = module.tokens
        self._overrides = overrides
        self._known: dict[str, Any] = {}
        self._at = 0

    def type_at(self, position: int) -> Type:
        return self._from(position, self._type)

    def list_at(self, position: int) -> list[Any]:
        """The values from here to the closing parenthesis."""
        return self._from(position, self._arguments)

    def type_of_override(self, declaration: Declaration) -> Type:
        if self._tokens[declaration.at + 1] == ":":
            return self.type_at(declaration.at + 2)
        default = self._from(declaration.at + 2, self._expression)
        kind = np.asarray(default).dtype.kind
        is_half = np.asarray(default).dtype == np.float16
        return types.scalar("bool" if kind == "b" else f"{kind}{16 if is_half else 32}")

    def fields(self, opener: int) -> list[tuple[str, Type, dict[str, Any]]]:
        """The name, type and attributes of each member or parameter after this bracket."""

        def read() -> list[tuple[str, Type, dict[str, Any]]]:
            found = []
            while self._tokens[self._at] not in ("}", ")"):
                attributes, at = self._module.attributes_at(self._at)
                self._at = at + 2
                found.append((self._tokens[at], self._type(), attributes))
                self._accept(",")
            return found

        return self._from(opener + 1, read)

    def _from(self, position: int, read: Callable[[], Any]) -> Any:
        saved, self._at = self._at, position
        with np.errstate(all="ignore"):
            found = read()
        self._at = saved
        return found

    def _next(self) -> str:
        self._at += 1
        return self._tokens[self._at - 1]

    def _accept(self, token: str) -> bool:
        is_next = self._tokens[self._at] == token
        self._at += is_next
        return is_next

    def _refusal(self) -> UnsupportedError:
        return UnsupportedError(
            f"In line {self._module.line_of(self._at - 1)} of the kernel, the runtime cannot work "
            f"out {self._tokens[self._at - 1]!r}. Bindings must be buffers, not textures or "
            "samplers, and their sizes and the workgroup's must be plain arithmetic."
        )

    def _declared(self, declaration: Declaration) -> Any:
        """The type or value that a name stands for."""
        name, at = declaration.name, declaration.at
        if name in self._known:
            return self._known[name]
        found: Any
        if declaration.keyword == "alias":
            found = self.type_at(at + 2)
        elif declaration.keyword == "struct":
            found = types.structure(name, [self._laid_out(*x) for x in self.fields(at + 1)])
        elif name in self._overrides:
            found = _converted(self._overrides[name], self.type_of_override(declaration))
        else:
            start = self._tokens.index("=", at, declaration.end) + 1
            found = self._from(start, self._expression)
            if self._tokens[at + 1] == ":":
                found = _converted(found, self.type_at(at + 2))
        self._known[name] = found
        return found

    def _laid_out(
        self, name: str, of: Type, attributes: dict[str, Any]
    ) -> tuple[str, Type, int, int]:
        align, size = (
            int(self.list_at(attributes[key].argument)[0]) if key in attributes else default
            for key, default in (("align", of.align), ("size", of.size))
        )
        return name, of, align, size

    def _type(self) -> Type:
        name = self._next()
        declaration = self._module.declarations.get(name)
        if declaration and declaration.keyword in ("alias", "struct"):
            return self._declared(declaration)
        if name in SCALARS:
            return types.scalar(name)
        shaped, count = _SHAPED.fullmatch(name), None
        if shaped and shaped[4]:
            element = types.scalar(_SUFFIXES[shaped[4]])
        elif (shaped or name in ("array", "atomic")) and self._accept("<"):
            element = self._type()
            if self._accept(",") and self._tokens[self._at] != ">":
                if (count := int(self._expression(in_template=True))) < 1:
                    raise ValueError(f"an array has {count} elements")
                self._accept(",")
            if not self._accept(">"):
                raise self._refusal()
        else:
            raise self._refusal()
        if not shaped:
            return types.array(element, count) if name == "array" else types.atomic(element)
        if shaped[1]:
            return types.vector(element, int(shaped[1]))
        return types.matrix(element, int(shaped[2]), int(shaped[3]))

    def _expression(self, level: int = 0, in_template: bool = False) -> Any:
        if level == len(_LEVELS):
            return self._operand()
        value = self._expression(level + 1, in_template)
        while True:
            first, second = self._tokens[self._at : self._at + 2]
            symbol = first + second if first in "<>" and second in (first, "=") else first
            if symbol not in _LEVELS[level] or (in_template and first == ">"):
                return value
            self._at += 1 + (symbol != first)
            value = _LEVELS[level][symbol](value, self._expression(level + 1, in_template))

    def _operand(self) -> Any:
        if self._tokens[self._at] in _UNARY:
            return _UNARY[self._next()](self._operand())
        value = self._primary()
        while self._tokens[self._at] in (".", "["):
            if self._next() == "[":
                value = value[int(self._expression())]
                self._next()
            elif isinstance(value, dict):
                value = value[self._next()]
            else:
                picked = value[["xyzwrgba".index(letter) % 4 for letter in self._next()]]
                value = picked[0] if len(picked) == 1 else picked
        return value

    def _primary(self) -> Any:
        token = self._next()
        declaration = self._module.declarations.get(token)
        if declaration and declaration.keyword in ("const", "override"):
            return self._declared(declaration)
        if token == "(":
            return self._arguments()[0]
        if token in ("true", "false"):
            return np.bool_(token == "true")
        if number := _NUMBER.fullmatch(token):
            digits = number[1]
            value = int(digits, 0) if digits.isdigit() or "x" in digits.lower() else float(digits)
            return SCALARS[_SUFFIXES[number[2]]].type(value) if number[2] else value
        if token in _FUNCTIONS and self._accept("("):
            return _FUNCTIONS[token](*self._arguments())
        if token == "array" and self._accept("("):
            return np.array(self._arguments())
        if token in ("vec2", "vec3", "vec4") and self._accept("("):
            return np.resize(np.hstack(self._arguments() or [0]), int(token[3]))
        self._at -= 1
        return self._constructed(self._type())

    def _constructed(self, made: Type) -> Any:
        if not self._accept("(") or made.kind == "matrix":
            raise self._refusal()
        values = self._arguments()
        if made.kind == "struct":
            pairs = zip(made.members, values, strict=True)
            return {member.name: _converted(value, member.type) for member, value in pairs}
        if made.kind == "vector":
            return _converted(np.resize(np.hstack(values or [0]), made.count or 0), made)
        return _converted(values if made.kind == "array" else (values or [0])[0], made)

    def _arguments(self) -> list[Any]:
        values = []
        while not self._accept(")"):
            values.append(self._expression())
            self._accept(",")
        return values


def _converted(value: Any, to: Type) -> Any:
    return value if to.has("struct") else np.asarray(value).astype(to.dtype)[()]
