"""Which tensors fit which bindings of a user's kernel. The bytes are bound as they are."""

import itertools
import math
import operator

from wgpu_runtime.custom.reflection import Binding
from wgpu_runtime.custom.wgsl_types import SCALARS, Type
from wgpu_runtime.dtypes import INT32, UINT8, UINT32, DType, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.sizes import round_up

_WGSL_NAMES = {dtype: name for name, dtype in SCALARS.items()}


def _innermost(of: Type) -> Type:
    return _innermost(of.element) if of.kind == "array" and of.element else of


def _is_packed(binding: Binding, dtype: DType) -> bool:
    """Narrow elements share words. Bytes may also spell out a struct of mixed types."""
    if binding.is_uniform or dtype in binding.type.scalars or dtype.itemsize >= 4:
        return False
    return binding.type.scalars == {UINT32} or (dtype == UINT8 and len(binding.type.scalars) > 1)


def _is_split(binding: Binding, dtype: DType) -> bool:
    """A 64-bit element as its low and high words."""
    element = _innermost(binding.type)
    is_pair = (element.kind, element.count) == ("vector", 2) and not binding.is_uniform
    return is_pair and dtype.itemsize == 8 and element.scalars <= {UINT32, INT32}


def takes_type(binding: Binding, dtype: DType) -> bool:
    return dtype in binding.type.scalars or _is_packed(binding, dtype) or _is_split(binding, dtype)


def fit(binding: Binding, title: str, dtype: DType, shape: Shape) -> tuple[int, int]:
    """The bytes to bind, and how many elements of an open array in them lie past the tensor."""
    of = binding.type

    def refusal(remedy: str) -> InputError:
        return InputError(
            f"{binding.name!r} of {title} is {of.name}, and was given {dtype}{list(shape)}. "
            + remedy
        )

    if not takes_type(binding, dtype):
        wanted = " or ".join(sorted(map(str, of.scalars)))
        own = _WGSL_NAMES.get(dtype) if dtype.itemsize >= 4 else "u32, which packs several elements"
        raise refusal(f"Convert the tensor to {wanted} with astype, or declare it with {own}.")
    if _is_split(binding, dtype) and len(shape) > 1 and shape[-1] == 2:
        raise refusal(
            "Each 64-bit element would fill a whole vector. Convert it to 32 bits with astype, or "
            "flatten it if that is meant."
        )
    if binding.is_uniform and (of.has("struct") or of.has("matrix")):
        raise refusal("Pass a struct as a dict and a matrix as a NumPy array, not as a tensor.")
    nbytes = math.prod(shape) * dtype.itemsize
    nbytes = round_up(nbytes, 4) if _is_packed(binding, dtype) else nbytes
    bound = round_up(max(nbytes, of.size), 4)
    if not (open_end := of.open_end()):
        if nbytes not in (of.size, of.stride):
            raise refusal(f"Pass {max(of.size // dtype.itemsize, 1)} elements.")
        return bound, 0
    offset, element = open_end
    # Rows of three would be read as if they had four, wherever the total happens to divide.
    rows = itertools.accumulate(reversed(shape), operator.mul, initial=dtype.itemsize)
    is_askew = element.filled < element.stride and len(shape) > 1 and element.stride not in rows
    if nbytes < offset or (nbytes - offset) % element.stride or (is_askew and not offset):
        header = f", after the first {offset}" if offset else ""
        padding = " with its padding" * (element.filled < element.stride)
        raise refusal(
            f"Each {element.name} takes {element.stride} bytes{padding}{header}. Pass whole "
            "elements, or declare an array of scalars."
        )
    return bound, (bound - nbytes) // element.stride
