"""DFT and STFT: a mixed-radix FFT, and Bluestein's method for lengths with a large prime factor.

A signal is a view [..., length, 2], or [..., length, 1] if it is real. Narrow floats are
transformed in float32.
"""

import functools
import math

import numpy as np

from wgpu_runtime.dtypes import FLOATS, Array, DType, as_pairs
from wgpu_runtime.errors import InputError
from wgpu_runtime.limits import MAX_HOST_BYTES
from wgpu_runtime.memory import check_size
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.expression import Expression, cast, compute, compute_into
from wgpu_runtime.ops.elementwise.formula import Scalar
from wgpu_runtime.ops.elementwise.kernel import THREADS, dense, fill, reshape
from wgpu_runtime.ops.reals import real_type
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View, normalize_axis, pieces
from wgpu_runtime.sizes import ceil_div

#: Odd radices come first, so that the sums and differences of the last passes cancel exactly.
_RADICES = (7, 5, 3, 4, 2)
#: A longer transform gets its roots of unity from two short tables, not from one as long as itself.
_FINE_ROOTS = 4096


@operator("DFT", types=FLOATS, float64=True, host=["dft_length", "axis"])
def dft(
    ctx: Context,
    x: View,
    dft_length: Array | None = None,
    axis: Array | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> View:
    default = 1 if ctx.opset < 20 else -2
    along = normalize_axis(default if axis is None else _scalar(axis, "axis"), x.ndim)
    if along == x.ndim - 1 or x.shape[-1] not in (1, 2):
        raise InputError("its last axis must hold real and imaginary parts, and is no signal axis")
    is_to_real = bool(inverse and onesided)
    length = 2 * (x.shape[along] - 1) if is_to_real else x.shape[along]
    length = length if dft_length is None else _scalar(dft_length, "dft_length")
    if length < 1:
        raise InputError(f"the length of the transform must be positive, and is {length}")
    order = [*(other for other in range(x.ndim - 1) if other != along), along, x.ndim - 1]
    signal, weights = x.permuted(order), None
    if is_to_real:
        # The missing half mirrors the given one, so it only doubles the real part.
        bins = np.arange(min(length // 2 + 1, x.shape[along]))
        weights = ctx.upload(np.where(2 * bins % length, 2, 1).astype(real_type(x.dtype)))
        signal = _first(signal, len(bins))
    signal = _complex(ctx, signal, length, weights, swapped=bool(inverse))
    out = _transform(ctx, signal)
    # With real and imaginary parts swapped before and after, the transform is its own inverse.
    out = _swapped(out) if inverse else out
    if onesided:
        out = out.sliced(out.ndim - 1, 0, 1) if inverse else _first(out, length // 2 + 1)
    out = out.permuted([order.index(other) for other in range(x.ndim)])
    if not inverse and out.dtype == x.dtype:
        return out
    count = Scalar.of(length, real_type(x.dtype))
    return compute(ctx, cast(("Div", out, count) if inverse else out, x.dtype))


@operator("STFT", types=FLOATS, float64=True, host=["frame_step", "frame_length"])
def stft(
    ctx: Context,
    x: View,
    frame_step: Array,
    window: View | None = None,
    frame_length: Array | None = None,
    *,
    onesided: int = 1,
) -> View:
    x = x.unsqueezed(2) if x.ndim == 2 else x
    if x.ndim != 3 or x.shape[2] not in (1, 2):
        raise InputError("its signal must be [batch, samples, 1] or [batch, samples, 2]")
    batch, samples, parts = x.shape
    step, length = _scalar(frame_step, "frame_step"), window.size if window else samples
    length = length if frame_length is None else _scalar(frame_length, "frame_length")
    if step < 1 or not 0 < length <= samples or (window and window.shape != (length,)):
        raise InputError(f"frames of {length} at steps of {step} do not suit its signal and window")
    frames = x.restrided(
        (batch, (samples - length) // step + 1, length, parts),
        (x.strides[0], min(step, samples) * x.strides[1], *x.strides[1:]),
    )
    out = _transform(ctx, _complex(ctx, frames, length, window))
    return compute(ctx, cast(_first(out, length // 2 + 1) if onesided else out, x.dtype))


def _scalar(value: Array | int, name: str) -> int:
    if np.size(value) != 1:
        raise InputError(f"its {name} must be one number")
    return int(np.asarray(value).item())


def _first(x: View, count: int) -> View:
    return x.sliced(x.ndim - 2, 0, min(count, x.shape[-2]))


def _swapped(x: View) -> View:
    return x.sliced(x.ndim - 1, 1, 2, -1)


def _complex(
    ctx: Context, x: View, length: int, weights: View | None, *, swapped: bool = False
) -> View:
    """`x` times real weights, as a complex signal that is cut or padded to `length`."""
    x = _first(x, length)
    if x.shape[-2:] == (length, 2) and weights is None:
        return _swapped(x) if swapped else x
    out = ctx.empty((*x.shape[:-2], length, 2), real_type(x.dtype))
    if x.shape != out.shape:
        fill(ctx, out, 0)
    given = _first(_swapped(out) if swapped else out, x.shape[-2]).sliced(
        x.ndim - 1, 0, x.shape[-1]
    )
    compute_into(
        ctx, ("Mul", x, weights.unsqueezed(1) if weights else Scalar.of(1, out.dtype)), given
    )
    return out


def _transform(ctx: Context, x: View) -> View:
    if not x.size:
        return x
    # The host makes tables that grow with the length, and no budget can cut a signal.
    check_size("one signal", 2 * x.shape[-2] * x.dtype.itemsize, MAX_HOST_BYTES, "")
    radices, rest = [], x.shape[-2]
    for radix in _RADICES:
        while rest % radix == 0:
            radices.append(radix)
            rest //= radix
    return _stockham(ctx, x, radices) if rest == 1 else _bluestein(ctx, x)


def _stockham(ctx: Context, x: View, radices: list[int]) -> View:
    """One dispatch for each radix, back and forth between two buffers."""
    length, real = x.shape[-2], real_type(x.dtype)
    rows = reshape(ctx, dense(ctx, x), (x.size // (2 * length), 2 * length))
    buffers = [ctx.empty(rows.shape, real) for _ in radices[:2]]
    roots, done = ctx.upload(_root_table(length, real)), 1
    for index, radix in enumerate(radices):
        for source, target in pieces([rows, buffers[index % 2]], ctx.target.max_span, axes=1):
            shape = source.shape[0], length // (done * radix), done
            ctx.dispatch(
                "linalg/fourier",
                ceil_div(math.prod(shape), THREADS),
                {"x": source, "roots": roots},
                {"y": target},
                {"count": math.prod(shape), "shape": shape, "length": length},
                butterfly=tuple(map(tuple, _root_table(radix, real).tolist())),
                fine_roots=_FINE_ROOTS if length > _FINE_ROOTS else 0,
            )
        rows, done = buffers[index % 2], done * radix
    return reshape(ctx, rows, x.shape)


def _bluestein(ctx: Context, x: View) -> View:
    """The transform as a convolution with a chirp, done by FFTs whose length is a power of two."""
    length = x.shape[-2]
    chirp, response = _chirp(length)
    spread = ctx.empty((*x.shape[:-2], len(response), 2), real_type(x.dtype))
    fill(ctx, spread, 0)
    compute_into(ctx, _times(ctx, x, chirp), _first(spread, length))
    compute_into(ctx, _times(ctx, _transform(ctx, spread), response), _swapped(spread))
    return compute(ctx, _times(ctx, _swapped(_first(_transform(ctx, spread), length)), chirp))


def _times(ctx: Context, x: View, factors: Array) -> Expression:
    """The complex product of `x` and host constants."""
    real = ctx.upload(factors.real.astype(real_type(x.dtype))[:, None])
    imaginary = ctx.upload(np.outer(factors.imag, [-1, 1]).astype(real.dtype))
    return "Add", ("Mul", real, x), ("Mul", imaginary, _swapped(x))


@functools.lru_cache(maxsize=16)
def _root_table(length: int, dtype: DType) -> Array:
    """The roots of unity, from float64: a shader's own sine and cosine are far less exact.

    For a long transform: the first roots less 1, which keeps their digits, then every so many.
    """
    turn = -2j * np.pi / length
    if length > _FINE_ROOTS:
        fine, coarse = np.arange(_FINE_ROOTS), np.arange(0, length, _FINE_ROOTS)
        roots = np.concatenate([np.expm1(turn * fine), np.exp(turn * coarse)])
        return as_pairs(roots).astype(dtype)
    parts = as_pairs(np.exp(turn * np.arange(length)))
    return np.where(abs(parts) < 1e-14, 0, parts).astype(dtype)


def _chirp(length: int) -> tuple[Array, Array]:
    """The chirp, and the spectrum of its conjugate, scaled for the inverse transform."""
    chirp = np.exp(-1j * np.pi * (np.arange(length) ** 2 % (2 * length)) / length)
    kernel = np.zeros(1 << (2 * length - 2).bit_length(), complex)
    kernel[:length], kernel[1 - length :] = chirp.conj(), chirp[:0:-1].conj()
    return chirp, np.fft.fft(kernel) / len(kernel)
