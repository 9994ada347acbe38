"""A launch is a dispatch whose operands need not have a place in memory yet."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from wgpu_runtime.gpu.buffer import Buffer
from wgpu_runtime.gpu.kernel import Kernel, Operand, Param, pack_params


class Place(Protocol):
    """Where some storage starts. It is asked only when the launch is bound."""

    @property
    def buffer(self) -> Buffer: ...

    @property
    def offset(self) -> int: ...


class Span(NamedTuple):
    """The bytes that an operand touches, counted from the start of its place."""

    place: Place
    #: Of the element with index 0. With negative strides it is not the lowest.
    origin: int
    low: int


class SelfBinding(Protocol):
    """A launch whose bindings are not those of the built-in kernels."""

    def bind(self, gpu: Any) -> Any: ...


class Launch(NamedTuple):
    kernel: Kernel
    #: One for each operand, then the fault word if the kernel reports faults.
    spans: tuple[Span, ...]
    params: bytes
    groups: int


def make_launch(
    template: str,
    groups: int,
    operands: Sequence[tuple[Operand, Span]],
    params: Mapping[str, Param],
    constants: Mapping[str, Hashable],
    fault_word: Span | None = None,
) -> Launch:
    layout, packed = pack_params(params)
    declared = tuple(operand for operand, _ in operands)
    spans = tuple(span for _, span in operands) + ((fault_word,) if fault_word else ())
    kernel = Kernel(template, declared, layout, tuple(constants.items()), fault_word is not None)
    return Launch(kernel, spans, packed, groups)
