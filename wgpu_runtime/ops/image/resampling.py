"""Which input positions each output position of Resize reads, and with what weights.

These derive from shapes alone, so the host works them out, in float32 like ONNX Runtime: a
position that rounds the other way would pick another pixel, and shaders cannot promise rounding.
Data that float32 cannot hold is blended by positions and weights in float64.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wgpu_runtime.dtypes import Array
from wgpu_runtime.errors import InputError

#: A position this close to the middle between two pixels is a tie.
_TIE = 1e-6


class Axis(NamedTuple):
    """How one axis is resized."""

    length: int
    resized: int
    #: The tap weights get this number's type.
    scale: np.floating
    #: The region of interest, as shares of the length.
    start: np.floating = np.float32(0)
    end: np.floating = np.float32(1)
    #: For a tile: its outputs. Its input then starts at the first position that they read.
    part: range | None = None

    @property
    def is_kept(self) -> bool:
        return self == Axis(self.length, self.length, np.float32(1))


class Taps(NamedTuple):
    """The input positions and weights of one axis, both [output positions, taps].

    A weight of NaN marks an output that lies outside the input.
    """

    positions: Array
    weights: Array

    @property
    def width(self) -> int:
        return self.positions.shape[1]

    def repeats(self, length: int) -> bool:
        """Whether it just repeats each of `length` inputs equally often."""
        times, rest = divmod(len(self.positions), length)
        if rest or self.width > 1 or (self.weights != 1).any():
            return False
        return np.array_equal(self.positions[:, 0], np.arange(length).repeat(times))


@dataclass(frozen=True)
class Sampling:
    """The attributes of Resize. The rounding "legacy" is that before opset 11."""

    mode: str
    transformation: str
    rounding: str
    antialias: bool = False
    cubic_a: float = -0.75
    exclude_outside: bool = False

    def taps(self, axis: Axis) -> Taps:
        real = np.float32 if self.mode == "nearest" else type(axis.scale)
        axis = axis._replace(scale=real(axis.scale), start=real(axis.start), end=real(axis.end))
        centres = self._centres(axis)[axis.part or slice(None), None]
        if self.mode == "nearest":
            positions, weights = self._nearest(centres, axis), np.ones(centres.shape)
        else:
            positions, weights = self._filter(centres.astype(np.float64), axis)
        if self.transformation == "tf_crop_and_resize":
            weights = np.where((centres < 0) | (centres > axis.length - 1), np.nan, weights)
        positions = positions.clip(0, axis.length - 1).astype(np.int64)
        return Taps(positions - positions.min() if axis.part else positions, weights.astype(real))

    def _centres(self, axis: Axis) -> Array:
        length, resized, scale, start, end, _ = axis
        real = type(scale)
        at, last = np.arange(resized, dtype=real), real(length - 1)
        match self.transformation:
            case "align_corners" | "pytorch_half_pixel" if resized == 1:
                return at
            case "half_pixel" | "pytorch_half_pixel":
                return (at + 0.5) / scale - 0.5
            case "half_pixel_symmetric":
                shift = real(length / 2) * (1 - real(resized) / (scale * (last + 1)))
                return (shift + (at.astype(np.float64) + 0.5) / scale - 0.5).astype(real)
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / scale
            case "asymmetric":
                return at / scale
            case "align_corners":
                return at * last / (resized - 1)
            case "tf_crop_and_resize" if resized == 1:
                return at + (start + end) / 2 * last
            case "tf_crop_and_resize":
                return start * last + at * (end - start) * last / (resized - 1)
        raise InputError(f"there is no coordinate_transformation_mode {self.transformation!r}")

    def _nearest(self, centres: Array, axis: Axis) -> Array:
        below = np.floor(centres)
        match self.rounding:
            case "round_prefer_floor":
                return below + (centres - below - 0.5 > _TIE)
            case "round_prefer_ceil":
                return below + (centres - below - 0.5 >= -_TIE)
            case "legacy":
                return np.ceil(centres) if axis.scale < 1 else below
            case "floor":
                return below
            case "ceil":
                return np.ceil(centres)
        raise InputError(f"there is no nearest_mode {self.rounding!r}")

    def _filter(self, centres: Array, axis: Axis) -> tuple[Array, Array]:
        if self.mode not in ("linear", "cubic"):
            raise InputError(f"there is no mode {self.mode!r}")
        sharpness = min(float(axis.scale), 1.0) if self.antialias else 1.0
        reach = math.ceil((1 if self.mode == "linear" else 2) / sharpness)
        positions = np.floor(centres) + np.arange(1 - reach, reach + 1)
        d, a = np.abs(positions - centres) * sharpness, self.cubic_a
        if self.mode == "linear":
            weights = np.maximum(1 - d, 0)
        else:
            near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
            weights = np.where(d <= 1, near, np.where(d < 2, far, 0))
        if self.exclude_outside:
            weights = np.where((positions < 0) | (positions >= axis.length), 0, weights)
        total = weights.sum(1, keepdims=True)
        return positions, weights / np.where(total == 0, 1, total)
