"""Chooses the next token on the device. Each function gives -1 if the logits are not numbers."""

import math
import numbers
from collections.abc import Callable

import numpy as np

import wgpu_runtime.arrays as xp
from wgpu_runtime.errors import InputError, ModelError
from wgpu_runtime.jit import compile
from wgpu_runtime.memory import Tensor


def _greedy(logits: Tensor) -> Tensor:
    scores = xp.reshape(logits, (-1,))
    return xp.where(xp.isfinite(xp.max(scores)), xp.argmax(scores), -1)


def _sample(logits: Tensor, temperature: Tensor, uniform: Tensor, top_p: Tensor | None) -> Tensor:
    """Inverse transform sampling. Only a nucleus needs the tokens in order."""
    scores = xp.astype(xp.reshape(logits, (-1,)), xp.float32)
    best = xp.max(scores)
    weights = xp.exp((scores - best) / temperature)
    if top_p is not None:
        order = xp.argsort(weights, descending=True)
        weights = xp.take(weights, order)
    ends = xp.cumulative_sum(weights)
    starts, total, is_allowed = ends - weights, ends[-1], weights > 0
    if top_p is not None:
        is_allowed = is_allowed & (starts <= top_p * total)
        total = xp.max(xp.where(is_allowed, ends, 0))
    # The last allowed interval that starts before the draw, so that rounding picks no other token.
    is_reached = is_allowed & (starts <= uniform * total)
    places = xp.arange(weights.shape[0], dtype=xp.int32)
    place = xp.max(xp.where(is_reached, places, 0), keepdims=True)
    return xp.where(xp.isfinite(best), place if top_p is None else xp.take(order, place), -1)


class Sampler:
    """Holds the compiled functions, and so their memory, for one model."""

    def __init__(self) -> None:
        self._greedy, self._sample = compile(_greedy), compile(_sample)

    def chooser(
        self, temperature: float, top_p: float, seed: int | None
    ) -> Callable[[Tensor], int]:
        """A function from one position's logits to a token, for one reply."""
        if not isinstance(temperature, numbers.Real) or not 0 <= temperature < math.inf:
            raise InputError(f"temperature is {temperature!r}, but it must be a number from 0 up.")
        if not isinstance(top_p, numbers.Real) or not 0 < top_p <= 1:
            raise InputError(f"top_p is {top_p!r}, but it must be above 0 and at most 1.")
        if seed is not None and (not isinstance(seed, numbers.Integral) or seed < 0):
            raise InputError(f"seed is {seed!r}, but it must be None or an integer from 0 up.")
        generator = np.random.default_rng(seed)
        # A GPU flushes smaller numbers to zero, and its division is inexact for larger ones.
        divisor = np.float32(min(max(temperature, 1e-30), 1e30))
        nucleus = np.float32(top_p) if top_p < 1 else None

        def choose(logits: Tensor) -> int:
            if temperature:
                uniform = np.float32(generator.random(dtype=np.float32))
                chosen = self._sample(logits, divisor, uniform, nucleus)
            else:
                chosen = self._greedy(logits)
            if (token := int(chosen.numpy().item())) < 0:
                raise ModelError(
                    "The model's logits are NaN or infinite. If it computes in float16, it has "
                    "overflowed: use a float32 variant and precision."
                )
            return token

        return choose
