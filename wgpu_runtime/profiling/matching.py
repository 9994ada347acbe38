"""Finds the layers of two traces that stand for the same part of a model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from wgpu_runtime.profiling.modules import common_path, path_of
from wgpu_runtime.profiling.rows import TracedLayer

#: The indices of some layers of the first trace, and of the second.
Group = tuple[list[int], list[int]]


def match_layers(first: Sequence[TracedLayer], second: Sequence[TracedLayer]) -> list[Group]:
    """The smallest groups that share no node, so that fusion may differ between the two.

    Where an export has renamed nodes, layers match by their results, or else by their module.
    """
    layers, split = [*first, *second], len(first)
    modules = _without_wrappers(first) + _without_wrappers(second)
    parents = list(range(len(layers)))

    def root(at: int) -> int:
        while parents[at] != at:
            parents[at] = at = parents[parents[at]]
        return at

    def is_related(a: int, b: int) -> bool:
        """Two exports may give one numbered name to different things."""
        paths = (modules[a], modules[b]), (path_of(layers[a]), path_of(layers[b]))
        return any(x[: len(y)] == y[: len(x)] for x, y in paths)

    def pairs(keys: Callable[[int], Iterable[object]]) -> Iterator[tuple[int, int]]:
        firsts: dict[object, int] = {}
        for at in range(len(layers)):
            for key in keys(at):
                if is_related(other := firsts.setdefault(key, at), at):
                    yield other, at

    def join(found: Iterable[tuple[int, int]]) -> list[Group]:
        for a, b in found:
            low, high = sorted((root(a), root(b)))
            parents[high] = low
        groups = defaultdict[int, Group](lambda: ([], []))
        for at in range(len(layers)):
            groups[root(at)][at >= split].append(at - split * (at >= split))
        return list(groups.values())

    by_result = list(pairs(lambda at: layers[at].outputs))
    # Nodes without names are numbered at loading, so one more node renames all that follow.
    across = [(layers[a].sources, layers[b].sources) for a, b in by_result if a < split <= b]
    is_renumbered = 2 * sum(set(a).isdisjoint(b) for a, b in across) > len(across)

    def nodes(at: int) -> Iterator[object]:
        return ((x, is_renumbered and at < split) for x in layers[at].sources or [layers[at].name])

    lonely = defaultdict[tuple[str, ...], Group](lambda: ([], []))
    for ours, theirs in join([*by_result, *pairs(nodes)]):
        working = [at for at in ours or [split + x for x in theirs] if layers[at].dispatches]
        if working and not (ours and theirs) and modules[working[0]]:
            lonely[modules[working[0]]][not ours].append(working[0])
    return _in_order(join((a[0], at) for a, b in lonely.values() if a and b for at in (*a, *b)))


def _in_order(groups: list[Group]) -> list[Group]:
    """That of the first trace. What only the second has follows what came before it there."""
    owners = {at: group for group in groups for at in group[1]}
    anchors, latest = {}, -1
    for at in sorted(owners):
        anchors[at] = latest = owners[at][0][0] if owners[at][0] else latest
    return sorted(groups, key=lambda x: (x[0][0], -1) if x[0] else (anchors[x[1][0]], x[1][0]))


def _without_wrappers(layers: Sequence[TracedLayer]) -> list[tuple[str, ...]]:
    """Each layer's module, less those that are around all of the model."""
    paths = list(map(path_of, layers))
    shared = len(common_path([path for path in paths if path]))
    return [path[shared:] for path in paths]
