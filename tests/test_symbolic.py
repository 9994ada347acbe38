"""A specialized function gives the function's own result, or declines."""

import functools
import math
import operator
import struct
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wgpu_runtime import symbolic
from wgpu_runtime.symbolic import Specializer, call_pure, specialize

LENGTHS = range(-3, 40)


def outcome(function, argument):
    try:
        return repr(function(argument))
    except (ArithmeticError, ValueError, LookupError, TypeError) as error:
        return type(error)


def lengths_served(function, example=12):
    """Where its variant applies, once that is checked. None if it has none."""
    variant = specialize(function, (example, 5), function((example, 5)), [(example + 1, 5)])
    if variant is None:
        return None
    assert variant((example, 6)) is None
    served = [n for n in LENGTHS if outcome(variant, (n, 5)) != "None"]
    for n in served:
        assert outcome(variant, (n, 5)) == outcome(function, (n, 5))
    return served


class Box(NamedTuple):
    size: int
    name: str


@pytest.mark.parametrize(
    ("function", "served"),
    [
        (lambda n, k: Box(math.prod((n, k)) + sum((n, 1)), "a"), LENGTHS),
        (lambda n, k: (0 - n, n - 0, 0 * n, -n, abs(n), 1 / (n + 0.5), n.bit_length()), LENGTHS),
        (lambda n, k: call_pure(struct.pack, "<i", call_pure(max, n, k)), LENGTHS),
        (lambda n, k: n if isinstance(n, int) and n is not None else 0, LENGTHS),
        (lambda n, k: min(n, 20), range(-3, 21)),
        (lambda n, k: n + 1 if n % 4 else n, range(0, 40, 4)),
        (lambda n, k: (n, 1).count(None) + (n in (1, 2)), [n for n in LENGTHS if n not in (1, 2)]),
        (lambda n, k: tuple(sorted([n, k, 15])), range(6, 16)),
        (lambda n, k: len([0] * (n // 4)), range(12, 16)),
        (lambda n, k: (n, f"{n // 10}"), range(10, 20)),
        (lambda n, k: str(n), [12]),
        (lambda n, k: sum(range(n)), [12]),
        (lambda n, k: math.sqrt(n), [12]),
        (lambda n, k: int(n / 10), [12]),
        (lambda n, k: np.zeros(n).size, [12]),
        (lambda n, k: int(np.int64(3) * n), [12]),
        (lambda n, k: np.array([n], np.int32).tobytes(), [12]),
    ],
)
def test_a_variant_serves_the_arguments_that_take_its_path(function, served):
    assert lengths_served(lambda x: (function(*x),)) == list(served)


@pytest.mark.parametrize(
    "function",
    [
        lambda n: len({n, 12}),
        functools.cache(lambda n: n + 1),
        lambda n: [n],
        lambda n: {"n": n},
        lambda n: np.arange(3) * n,
        lambda n: type(n) is int,
    ],
)
def test_what_cannot_be_followed_gets_no_variant(function):
    assert lengths_served(lambda x: (function(x[0]),)) is None


def test_a_symbol_that_is_kept_is_of_no_use_later():
    kept = []
    lengths_served(lambda x: kept.append(x[0]) or x)
    with pytest.raises(TypeError, match="outlived"):
        kept[1] + 1


OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]
OPERATIONS += [operator.truediv, operator.and_, operator.or_, operator.le, operator.ne]
OPERATIONS += [lambda a, b: a or b, lambda a, b: -a, lambda a, b: a >> 2, lambda a, b: int(a)]
STEP = st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 20), st.integers(0, 20))


@settings(max_examples=settings().max_examples * 20)
@given(st.lists(STEP, max_size=10), st.lists(st.tuples(*[st.integers(-2, 9)] * 2), min_size=12))
def test_random_arithmetic_has_the_same_results_and_errors(steps, arguments):
    def function(argument):
        values = [*argument, 0, 1, 4, -0.0]
        for operation, a, b in steps:
            values.append(operation(values[a % len(values)], values[b % len(values)]))
        return tuple(values)

    specializer = Specializer(function, (3, 3))
    for argument in arguments:
        assert outcome(specializer.call, argument) == outcome(function, argument)


def test_other_kinds_of_arguments_go_to_the_function():
    specializer = Specializer(lambda x: (len(x), x[0] * 2), (1, 2))
    for argument in [(2, 2), (3, 2), (4, 2), (5, 2, 2), (5,), ("a", 2), ((1,), 2), (2.5, 2)]:
        assert specializer.call(argument) == (len(argument), argument[0] * 2)


def test_tries_that_do_not_help_get_rare(monkeypatch):
    tries = []
    monkeypatch.setattr(symbolic, "specialize", lambda *a: tries.append(a) or specialize(*a))
    specializer = Specializer(lambda n: (str(n),), 0)
    assert [specializer.call(n) for n in range(1, 900)] == [(str(n),) for n in range(1, 900)]
    assert len(tries) == 30
