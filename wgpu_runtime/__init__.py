"""Run ONNX models and tensor scripts on any GPU through WebGPU.

The names in `__all__` are the public API. They load on first use, so that the pytest plugin costs
other projects' tests nothing.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from wgpu_runtime import _finder

__version__ = "0.1.0"
__array_api_version__ = "2025.12"

_finder.install()


def load_ipython_extension(shell: object) -> None:
    """`%load_ext wgpu_runtime` adds the `%%wgsl` cell magic."""
    _import_module("wgpu_runtime.widgets.magic").register(shell)


def __array_namespace_info__() -> _Any:
    """The devices, types and capabilities, as the array API standard asks for them."""
    return _import_module("wgpu_runtime.arrays.inspection").NamespaceInfo()


if _TYPE_CHECKING:  # With __getattr__, a type checker would accept any misspelt name.
    from wgpu_runtime import fft as fft
    from wgpu_runtime import linalg as linalg
    from wgpu_runtime import random as random
    from wgpu_runtime._api import *
else:

    def _load_api() -> None:
        members = vars(_import_module("wgpu_runtime._api"))
        # pytest adds names such as "@py_builtins" to the modules of a package with a plugin.
        public = {name: value for name, value in members.items() if name[0].isalpha()}
        globals().update(public, __all__=sorted(public))

    def __getattr__(name: str) -> object:
        if name in ("backend", "fft", "linalg", "random", "ray", "widgets"):
            return _import_module(f"wgpu_runtime.{name}")
        if name == "__all__" or not name.startswith("_"):
            _load_api()
        if name in globals():
            return globals()[name]
        if not name.startswith("_"):
            _import_module("wgpu_runtime.arrays").refuse_name(__name__, name)
        raise AttributeError(f"module 'wgpu_runtime' has no attribute {name!r}")

    def __dir__() -> list[str]:
        _load_api()
        return list(globals())
