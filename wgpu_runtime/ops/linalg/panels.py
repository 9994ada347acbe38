"""Panels: how the weights of matrix products lie on the device."""

import abc
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from wgpu_runtime.dtypes import Array, Shape
from wgpu_runtime.graph import Constant, Slicer, spans
from wgpu_runtime.sizes import ceil_div, round_up

#: The columns of a panel: 128 bytes a row, which eight neighbouring threads load together.
PANEL = 32


def panel_shape(k: int, n: int) -> Shape:
    width = min(round_up(n or 1, 4), PANEL)
    return ceil_div(n, width), round_up(k, 4), width


class Panels(abc.ABC):
    """Packs each K by N matrix as [panels, K, width], zero-padded, so a panel is a linear read."""

    @abc.abstractmethod
    def matrices(self, source: Shape) -> Shape:
        """[K, N], or [groups, K, N]."""

    @abc.abstractmethod
    def columns(self, source: Constant) -> Slicer:
        """Gives columns as [count, K]. Their numbers run on from one group to the next."""

    def shape(self, source: Shape) -> Shape:
        *groups, k, n = self.matrices(source)
        return *groups, *panel_shape(k, n)

    def pieces(self, source: Constant) -> Iterator[Array]:
        *groups, k, n = self.matrices(source.shape)
        columns, (_, depth, width) = self.columns(source), panel_shape(k, n)
        for group in range(math.prod(groups)):
            for span in spans(source, n, width):
                given = columns(range(group * n + span.start, group * n + span.stop))
                panels = np.zeros((ceil_div(len(span), width), depth, width), source.dtype)
                for panel, first in zip(panels, range(0, len(span), width), strict=True):
                    panel[:k, : len(span) - first] = given[first : first + width].T
                yield panels


@dataclass(frozen=True)
class MatrixPanels(Panels):
    transposed: bool = False

    def matrices(self, source: Shape) -> Shape:
        return source[::-1] if self.transposed else source

    def columns(self, source: Constant) -> Slicer:
        read = source.slicer(0 if self.transposed else 1)
        return read if self.transposed else lambda span: read(span).T


@dataclass(frozen=True)
class FilterPanels(Panels):
    """For each group of a convolution, [taps × input channels, output channels]."""

    groups: int

    def matrices(self, source: Shape) -> Shape:
        return self.groups, math.prod(source[1:]), source[0] // self.groups

    def columns(self, source: Constant) -> Slicer:
        read = source.slicer(0)
        return lambda span: np.moveaxis(read(span), 1, -1).reshape(len(span), -1)
