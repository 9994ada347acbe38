"""`patch_onnxruntime`: makes `import onnxruntime` give this runtime."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from wgpu_runtime.callers import warn
from wgpu_runtime.ort.errors import EXCEPTIONS, lack
from wgpu_runtime.ort.namespace import MEMBERS, VERSION, TypeHelper
from wgpu_runtime.ort.runner import Runner
from wgpu_runtime.ort.session import PACKAGE_NAME, is_patched

_ROOT = "onnxruntime"
#: The modules of the native library. Each has all the names here, and the exception classes.
_CAPI = ("_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state")


def patch_onnxruntime() -> contextlib.AbstractContextManager[Any]:
    """From here on, `import onnxruntime` gives this runtime. As a context manager, until its end.

    Modules that have already imported the real one switch too. Sessions that exist stay on it.
    """
    undo = contextlib.ExitStack()
    if is_patched():
        return undo
    earlier = _swap_modules(_our_modules(_real_folders()))
    undo.callback(_swap_modules, earlier)
    undo.callback(setattr, Runner, "seed", None)
    if native := earlier.get(f"{_ROOT}.capi._pybind_state"):
        _switch_importers(earlier[_ROOT], native, undo)
    sys.meta_path.append(finder := _Metadata())
    undo.callback(sys.meta_path.remove, finder)
    return undo


def _real_folders() -> list[str]:
    """The real package's tools, such as onnxruntime.quantization, are Python, and run on ours."""
    try:
        real = importlib.util.find_spec(_ROOT)
    except (ImportError, ValueError):
        return []
    return list(real.submodule_search_locations or ()) if real else []


def _our_modules(folders: list[str]) -> dict[str, ModuleType]:
    modules: dict[str, ModuleType] = {}

    def add(name: str, members: Mapping[str, Any], path: list[str] | None = None) -> None:
        spec = ModuleSpec(name, None, origin=__file__)
        spec.submodule_search_locations, spec.has_location = path, True
        module = modules[name] = importlib.util.module_from_spec(spec)
        vars(module).update(members, __getattr__=functools.partial(lack, name))
        if spec.name != _ROOT:
            parent, _, child = name.rpartition(".")
            setattr(modules[parent], child, module)

    about = {"__version__": VERSION, "package_name": PACKAGE_NAME, "cuda_version": ""}
    add(_ROOT, MEMBERS | about, folders)
    add(f"{_ROOT}.capi", {}, [])
    add(f"{_ROOT}.capi.build_and_package_info", about)
    for name in _CAPI:
        add(f"{_ROOT}.capi.{name}", MEMBERS | EXCEPTIONS)
    if not folders:
        add(f"{_ROOT}.transformers", {}, [])
        add(f"{_ROOT}.transformers.io_binding_helper", {"TypeHelper": TypeHelper})
    return modules


def _swap_modules(new: Mapping[str, ModuleType]) -> dict[str, ModuleType]:
    """Put these in the place of all of onnxruntime's imported modules, which it returns."""
    old = {x: sys.modules.pop(x) for x in list(sys.modules) if x.partition(".")[0] == _ROOT}
    sys.modules.update(new)
    return old


def _switch_importers(root: ModuleType, native: ModuleType, undo: contextlib.ExitStack) -> None:
    """Rebind the real package's names, in itself and wherever a module has imported them."""
    theirs = vars(native) | vars(root)
    ours = MEMBERS | EXCEPTIONS | {"capi": sys.modules[f"{_ROOT}.capi"]}
    for module in (root, *list(sys.modules.values())):
        # Looking into any other kind could load a lazy module.
        names = vars(module) if type(module) is ModuleType else {}
        for name in ours.keys() & theirs.keys() & names.keys():
            if names[name] is theirs[name]:
                undo.callback(names.__setitem__, name, theirs[name])
                names[name] = ours[name]
    for subclass in theirs["InferenceSession"].__subclasses__():
        warn(
            f"{subclass.__module__}.{subclass.__name__} derives from the real InferenceSession, so "
            "it stays on ONNX Runtime. Call patch_onnxruntime() before importing it."
        )


class _Metadata(importlib.metadata.Distribution):
    """Answers `importlib.metadata.version("onnxruntime")` if no installed package does."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        return None

    def find_distributions(self, context: Any) -> Iterator["_Metadata"]:
        if context.name == _ROOT:
            yield self

    def read_text(self, filename: str) -> str | None:
        return f"Name: {_ROOT}\nVersion: {VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(path)
