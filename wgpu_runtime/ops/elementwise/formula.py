"""A formula is a chain of elementwise operators, which becomes one WGSL function."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from wgpu_runtime.dtypes import BOOL, FLOAT64, FLOATS, INT64, OPAQUE, SIGNED, DType, wgsl_type
from wgpu_runtime.gpu import Param


@dataclass(frozen=True)
class Input:
    index: int


@dataclass(frozen=True)
class Intermediate:
    """The result of an earlier instruction."""

    index: int


@dataclass(frozen=True)
class Scalar:
    """A constant. It is passed as a uniform, so formulas that differ in it share a pipeline."""

    bits: bytes
    dtype: DType

    @classmethod
    def of(cls, value: Any, dtype: DType) -> "Scalar":
        return cls(np.asarray(value).astype(dtype).tobytes(), dtype)

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0]


@dataclass(frozen=True)
class Parameter:
    """A float that each replay sets, as the uniform `parameter`. All values share a recording."""

    dtype: DType


Argument: TypeAlias = Input | Intermediate | Scalar | Parameter | None


@dataclass(frozen=True)
class Instruction:
    """One elementwise operator of a formula."""

    #: A key of `RULES`, or the rule itself if it is no ONNX operator.
    op_type: "str | Rule"
    arguments: tuple[Argument, ...]
    attributes: tuple[tuple[str, Hashable], ...] = ()


@dataclass(frozen=True)
class Formula:
    """A straight-line elementwise program. It gives its last result, or else its first input."""

    arity: int = 1
    instructions: tuple[Instruction, ...] = ()
    #: The result has at least this rank: a scalar may stand for a tensor of shape [1, 1].
    rank: int = 0

    @classmethod
    def of(cls, op_type: "str | Rule", *arguments: Argument, **attributes: Hashable) -> "Formula":
        arity = 1 + max((a.index for a in arguments if isinstance(a, Input)), default=-1)
        return cls(arity, (Instruction(op_type, arguments, tuple(attributes.items())),))

    @classmethod
    def over(cls, op_type: "str | Rule", arity: int, **attributes: Hashable) -> "Formula":
        """One instruction on all the inputs, in order."""
        return cls.of(op_type, *map(Input, range(arity)), **attributes)

    def then(self, after: "Formula") -> "Formula":
        """Feed the result to the first input of `after`, whose other inputs follow these."""
        if self is IDENTITY:
            return after
        result = Intermediate(len(self.instructions) - 1) if self.instructions else Input(0)
        arity = self.arity + after.arity - 1
        moved = after.substitute(
            [result, *map(Input, range(self.arity, arity))], len(self.instructions)
        )
        return Formula(arity, self.instructions + moved.instructions, max(self.rank, after.rank))

    def twice_then(self, after: "Formula") -> "Formula":
        """`after` on its results for two first inputs. Each one's other inputs follow the two."""
        others, instructions, results = self.arity - 1, list[Instruction](), list[Argument]()
        for at in (0, 1):
            inputs = map(Input, (at, *range(2 + at * others, 2 + (at + 1) * others)))
            instructions += self.substitute([*inputs], len(instructions)).instructions
            results.append(Intermediate(len(instructions) - 1) if instructions else Input(at))
        instructions += after.substitute(results, len(instructions)).instructions
        return Formula(2 * self.arity, tuple(instructions), max(self.rank, after.rank))

    def substitute(self, inputs: Sequence[Argument], start: int = 0) -> "Formula":
        """With these in place of its inputs, and its results numbered from `start`."""

        def moved(argument: Argument) -> Argument:
            if isinstance(argument, Intermediate):
                return Intermediate(argument.index + start)
            return inputs[argument.index] if isinstance(argument, Input) else argument

        instructions = (
            Instruction(x.op_type, tuple(map(moved, x.arguments)), x.attributes)
            for x in self.instructions
        )
        return Formula(self.arity, tuple(instructions), self.rank)


IDENTITY = Formula()


class Term(NamedTuple):
    """A typed WGSL expression. `known` holds its value if it is a constant."""

    code: str
    dtype: DType
    known: Any = None


class FormulaCode(NamedTuple):
    """A formula as elementwise/formula.wgsl takes it. Its inputs are called x0, x1, ..."""

    input_types: tuple[str, ...]
    lines: tuple[str, ...]
    result: str
    type: str
    #: The files of shaders/elementwise/ that it calls, beside those of `library()`.
    libraries: tuple[str, ...] = ()


class CompiledFormula(NamedTuple):
    """A formula's WGSL for given input types, with its result type and its uniforms."""

    code: FormulaCode
    dtype: DType
    params: dict[str, Param]


#: `rule(writer, *terms, **attributes)` writes one operator.
Rule: TypeAlias = Callable[..., Term]
RULES: dict[str, Rule] = {}


class Writer:
    """Collects the WGSL lines, uniforms and libraries of one formula."""

    def __init__(self, prefix: str) -> None:
        self.lines: list[str] = []
        self.params: dict[str, Param] = {}
        self.libraries: set[str] = set()
        self._prefix = prefix

    def let(self, code: str, dtype: DType) -> Term:
        """Name an expression. Narrow integers wrap here, as they would in memory."""
        if dtype.itemsize < 4 and dtype not in FLOATS and dtype != BOOL:
            unused = 32 - 8 * dtype.itemsize
            code = f"(({code}) << {unused}u) >> {unused}u"
        name = f"t{len(self.lines)}"
        self.lines.append(f"let {name}: {wgsl_type(dtype)} = {code};")
        return Term(name, dtype)

    def scalar(self, value: Any, dtype: DType) -> Term:
        name = f"{self._prefix}{len(self.params)}"
        code = f"p.{name}"
        if dtype in FLOATS:
            self.params[name] = float(value)
        elif dtype.itemsize == 8:
            bits = int(np.asarray(value, dtype).view(INT64))
            self.params[name], code = (bits, bits >> 32), f"vec2u({code}_0, {code}_1)"
        elif dtype in OPAQUE:
            self.params[name] = np.asarray(value, dtype).tobytes()[0]
        else:
            self.params[name] = int(value)
            code = f"bitcast<i32>({code})" if dtype in SIGNED else f"{wgsl_type(dtype)}({code})"
        return Term(code, dtype, value)

    def like(self, term: Term, value: Any) -> Term:
        """A constant that can be combined with `term`. Narrow floats are not rounded."""
        return self.scalar(value, term.dtype)

    def opaque(self, term: Term, copy: int) -> Term:
        """The same value, of which the shader compiler knows nothing, not even that it is equal to
        another `copy`. Its bits gain a multiple of a uniform that is zero.
        """
        zero = f"{self._prefix}zero"
        nothing = f"{copy}u * p.{zero}"
        if term.dtype in FLOATS:
            code = f"bitcast<f32>(bitcast<u32>({term.code}) + {nothing})"
        elif term.dtype == FLOAT64:
            code = f"{term.code} + vec2u({nothing})"
        elif term.dtype == BOOL:
            code = f"{term.code} != bool({nothing})"
        else:
            return term  # Integer algebra is exact.
        self.params[zero] = 0
        return self.let(code, term.dtype)

    def apply(self, op_type: str | Rule, *terms: Term | None, **attributes: Any) -> Term:
        write = RULES[op_type] if isinstance(op_type, str) else op_type
        return write(self, *terms, **attributes)


@functools.lru_cache(maxsize=4096)
def compile_formula(
    formula: Formula, dtypes: tuple[DType, ...], prefix: str = "s", is_stored: bool = False
) -> CompiledFormula:
    """Raises UnsupportedError for types that an instruction lacks. Uniforms start with `prefix`.

    If the result `is_stored` in its type, the store does the rounding of a final Cast.

    Drivers simplify as if floats were real numbers: `x - x` to 0, `(a + b) - a` to `b`. So each
    instruction gets operands that look unrelated, as they would if it loaded them from memory.
    """
    writer = Writer(prefix)
    inputs = [Term(f"x{index}", dtype) for index, dtype in enumerate(dtypes)]
    results: list[Term] = []
    reads: Counter[Argument] = Counter()

    def term(argument: Argument) -> Term | None:
        if isinstance(argument, Scalar):
            return writer.scalar(argument.value, argument.dtype)
        if isinstance(argument, Parameter):
            writer.params["parameter"] = 0.0
            return Term("p.parameter", argument.dtype)
        if argument is None:
            return None
        reads[argument] += 1
        if isinstance(argument, Input) and reads[argument] == 1:
            return inputs[argument.index]
        value = (inputs if isinstance(argument, Input) else results)[argument.index]
        return writer.opaque(value, reads[argument])

    for instruction in formula.instructions:
        terms = [term(argument) for argument in instruction.arguments]
        results.append(writer.apply(instruction.op_type, *terms, **dict(instruction.attributes)))
    result = results[-1] if results else inputs[0]
    source = terms[0] if is_stored and results and instruction.op_type == "Cast" else None
    if source and {source.dtype, result.dtype} <= FLOATS:
        result = Term(source.code, result.dtype)
    types = tuple(wgsl_type(dtype) for dtype in dtypes)
    libraries = tuple(sorted(writer.libraries))
    code = FormulaCode(types, tuple(writer.lines), result.code, wgsl_type(result.dtype), libraries)
    return CompiledFormula(code, result.dtype, writer.params)
