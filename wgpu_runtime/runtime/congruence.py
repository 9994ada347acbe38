"""Groups a segment's values and layers into classes, so that a revision visits each class once.

This is optimistic value numbering. Values that have been equal in every plan so far are taken to
stay so. Layers that turn the same classes into the same classes by the same recording then do the
same at any shapes. A transformer has as many classes as one of its blocks.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from wgpu_runtime.compiler import Segment, Use
from wgpu_runtime.ops import Value
from wgpu_runtime.pytrees import key_of
from wgpu_runtime.runtime.record import Recording


class LayerClass(NamedTuple):
    positions: list[int]
    #: The position, class and use of each input that is no constant.
    reads: tuple[tuple[int, int, Use], ...]
    read_classes: tuple[int, ...]
    #: The class of each output, or None if it is left out.
    writes: tuple[int | None, ...]
    #: The inputs that any of them may write over, though all write over the same ones.
    overwritable: set[int]


class Congruence:
    """Of a plan with these values and recordings. It keeps apart all that `earlier` does.

    `variables` has for each layer the position, name and use of each input that is no constant.
    """

    def __init__(
        self,
        segment: Segment,
        variables: Sequence[Sequence[tuple[int, str, Use]]],
        values: Mapping[str, Value],
        recordings: Sequence[Recording],
        earlier: Mapping[str, int],
    ) -> None:
        numbers: dict[Hashable, int] = {}
        self.class_of: dict[str, int] = {}
        for name, value in values.items():
            key = earlier.get(name), value_key(value, name in segment.by_shape)
            self.class_of[name] = numbers.setdefault(key, len(numbers))
        classes: dict[Hashable, int] = {}
        #: In the order of their first layers, and the number there of each layer's.
        self.layers: list[LayerClass] = []
        self.of_layers: list[int] = []
        for position, (step, recording) in enumerate(zip(segment.steps, recordings, strict=True)):
            reads = tuple([(at, self.class_of[name], use) for at, name, use in variables[position]])
            writes = tuple(map(self.class_of.get, step.layer.outputs))
            alike = step.call, recording.signature._replace(overwritable=recording.overwritten)
            number = classes.setdefault((alike, reads, writes), len(classes))
            if number == len(self.layers):
                self.layers.append(
                    LayerClass([], reads, tuple([x[1] for x in reads]), writes, set())
                )
            self.layers[number].positions.append(position)
            self.layers[number].overwritable.update(recording.signature.overwritable)
            self.of_layers.append(number)


def value_key(value: Value, by_shape: bool = False) -> Hashable:
    """Equal for values that no operator can tell apart. One `by_shape` has no elements."""
    if value.host is None:
        return value.spec
    return value.spec, (value.dtype, value.shape) if by_shape else key_of(value.host)
