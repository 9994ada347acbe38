import collections
import copy
import dataclasses
import enum

import ml_dtypes
import numpy as np

from wgpu_runtime.pytrees import flatten, key_of, tree_map, unflatten

Pair = collections.namedtuple("Pair", "low high")
Mode = enum.IntEnum("Mode", "FAST EXACT")


@dataclasses.dataclass
class Options:
    rate: object


def test_leaves_are_taken_out_and_put_back():
    tree = {"a": [1, Pair(2, "text")], "b": collections.OrderedDict(c=(3,))}
    flat = flatten(tree, lambda leaf: isinstance(leaf, int))
    assert (flat.leaves, flat.static) == ([1, 2, 3], ["text"])
    assert flat.paths == [("a", 0), ("a", 1, "low"), ("b", "c", 0)]
    assert repr(unflatten(flat.treedef, flat.leaves)) == repr(tree)
    assert repr(tree_map(str, [Pair(1, {"a": 2})])) == "[Pair(low='1', high={'a': '2'})]"


def test_keys_are_equal_for_copies_and_for_nothing_else():
    large = np.zeros(1 << 16, "f4")
    values = [None, 1, 1.0, True, "1", b"1", 1 + 0j, 0.0, -0.0, float("nan"), Mode.FAST]
    values += [np.float32(1), np.float64(1), np.int32(1), np.dtype("f4"), np.dtype("i4")]
    values += [(1, 2), [1, 2], (1.0, 2), Pair(1, 2), ((1,), 2), {1: 2}, {1.0: 2}, {1}, {True}]
    values += [slice(1, 2), slice(1.0, 2), range(1, 2), Options(1), Options(1.0), Options([large])]
    values += [np.zeros(shape, dtype) for shape in ((), 2, (1, 2)) for dtype in ("f4", "i4")]
    values += [np.ones(2, ml_dtypes.bfloat16), large, -large, np.append(large[1:], np.float32(1))]
    values += [np.array([text * 30], dtype) for text in "ab" for dtype in "OUT"]
    positions = {key_of(value): at for at, value in enumerate(values)}
    assert [positions[key_of(x)] for x in copy.deepcopy(values)] == list(range(len(values)))


def test_a_key_is_a_snapshot_and_the_unknown_equals_only_itself():
    array, unknown = np.zeros(2), collections.deque()
    key = key_of([array, unknown])
    assert key == key_of([array, unknown]) != key_of([array, collections.deque()])
    array[1] = 1
    assert key != key_of([array, unknown])


def test_an_override_gives_keys_at_any_depth():
    def shape(value):
        return value.shape if isinstance(value, np.ndarray) else None

    keys = [key_of({"a": Options(x)}, shape) for x in (np.zeros(2), np.ones(2), np.ones(3))]
    assert keys[0] == keys[1] != keys[2]
