"""Groups a segment's values and layers into classes, so that a revision visits each class once.

This is optimistic value numbering. Values that have been equal in every plan so far are taken to
stay so. Layers that turn the same classes into the same classes by the same recording then do the
same at any shapes. A transformer has as many classes as one of its blocks.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from wgpu_runtime.compiler import Segment, Step, Use
from wgpu_runtime.gpu import Target
from wgpu_runtime.ops import CUSTOM, Value
from wgpu_runtime.pytrees import key_of
from wgpu_runtime.runtime.record import InputSpec, Recording, Signature, input_of, record_step
from wgpu_runtime.symbolic import Specializer

#: Records a layer, given those of its inputs that are no constants.
Recorder = Callable[[tuple[InputSpec, ...]], Recording]
#: A class takes a millisecond to specialize, so a large model spreads that over several plans.
_AT_ONCE = 32


class DivergedError(Exception):
    """Values of one class have become different."""


class LayerClass(NamedTuple):
    #: Of its first layer, which stands for all.
    position: int
    #: The class and the use of each input that is no constant.
    reads: tuple[int, ...]
    uses: tuple[Use, ...]
    #: The position and class of each output that is not left out.
    writes: tuple[tuple[int, int], ...]
    record: Recorder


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
        target: Target,
    ) -> None:
        self._by_shape = segment.by_shape
        numbers: dict[Hashable, int] = {}
        self.class_of = class_of = dict[str, int]()
        for name, value in values.items():
            key = earlier.get(name), value_key(value, name in segment.by_shape)
            class_of[name] = numbers.setdefault(key, len(numbers))
        members = defaultdict(list)
        for position, (step, recording) in enumerate(zip(segment.steps, recordings, strict=True)):
            reads = tuple([class_of[name] for _, name, _ in variables[position]])
            uses = tuple([use for _, _, use in variables[position]])
            writes = tuple([(at, class_of[x]) for at, x in enumerate(step.layer.outputs) if x])
            places = tuple([at for at, _, _ in variables[position]])
            alike = step.call, recording.signature._replace(overwritable=recording.overwritten)
            members[alike, places, reads, uses, writes].append(position)
        #: In the order of their first layers, and the number there of each layer's.
        self.layers: list[LayerClass] = []
        self._of_layers = [0] * len(recordings)
        for (_, places, reads, uses, writes), positions in members.items():
            # What any of them may write over, though all write over the same.
            overwritable = set[int]()
            for position in positions:
                self._of_layers[position] = len(self.layers)
                overwritable.update(recordings[position].signature.overwritable)
            first = positions[0]
            signature = recordings[first].signature._replace(overwritable=(*overwritable,))
            record = _recorder(segment.steps[first], signature, places, target, len(self.layers))
            self.layers.append(LayerClass(first, reads, uses, writes, record))

    def follow(
        self, imports: Mapping[str, Value], old: Mapping[int, Value], before: Sequence[Recording]
    ) -> tuple[dict[int, Value], tuple[Recording, ...]] | None:
        """The values by class and the recordings for new imports. None if a lifetime changes."""
        values: dict[int, Value] = {}
        changed: set[int] = set()
        by_class = []

        def settle(number: int, value: Value, by_shape: bool = False) -> None:
            known = values.get(number) or old[number]
            if value is not known and (
                value.spec != known.spec
                or (
                    value.host is not known.host
                    and value_key(value, by_shape) != value_key(known, by_shape)
                )
            ):
                if number in values:
                    raise DivergedError
                changed.add(number)
            values[number] = value

        for name, value in imports.items():
            settle(self.class_of[name], value, name in self._by_shape)
        for position, reads, uses, writes, record in self.layers:
            recording = before[position]
            if not changed.isdisjoint(reads):
                try:
                    recording = record(tuple(map(input_of, map(values.__getitem__, reads), uses)))
                except Step.ERRORS:
                    return None  # A walk through all layers will explain it.
                if recording.structure != before[position].structure:
                    return None
            by_class.append(recording)
            for at, number in writes:
                settle(number, recording.results[at])
        return values, tuple(map(by_class.__getitem__, self._of_layers))


def _recorder(
    step: Step, first: Signature, places: Sequence[int], target: Target, number: int
) -> Recorder:
    def record(given: tuple[InputSpec, ...]) -> Recording:
        inputs = list(first.inputs)
        for at, value in zip(places, given, strict=True):
            inputs[at] = value
        return record_step(step, target, Signature(tuple(inputs), *first[1:]))

    # NumPy cannot work on symbols, and a user's code must never meet one.
    if step.is_on_host or step.bodies or step.layer.domain.startswith(CUSTOM):
        return record
    return Specializer(record, tuple([first.inputs[at] for at in places]), number // _AT_ONCE).call


def value_key(value: Value, by_shape: bool = False) -> Hashable:
    """Equal for values that no operator can tell apart. One `by_shape` has no elements."""
    if value.host is None:
        return value.spec
    return value.spec, (value.dtype, value.shape) if by_shape else key_of(value.host)
