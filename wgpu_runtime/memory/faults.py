"""Faults that only a kernel can see, such as an index out of range.

The kernel stores a code in a word on the device. The word is read back with the results.
"""

from wgpu_runtime.dtypes import UINT32, Array
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu.lock import LOCK

_codes: dict[str, int] = {}


def fault_code(message: str) -> int:
    with LOCK:
        return _codes.setdefault(message, len(_codes) + 1)


def raise_fault(word: Array) -> None:
    if code := int(word.view(UINT32)[0]):
        raise InputError(list(_codes)[code - 1])
