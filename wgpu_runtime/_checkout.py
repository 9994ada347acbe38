"""Finds `shaders/` and `widgets/` when the package is imported straight from a checkout.

An install moves the two folders inside the package. Python started in the checkout imports the
checkout's own `wgpu_runtime/` instead, and there they lie beside it.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

_PACKAGE = Path(__file__).parent
_SIBLINGS = {f"wgpu_runtime.{name}": _PACKAGE.parent / name for name in ("shaders", "widgets")}


class _SiblingFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _SIBLINGS:
            return None
        return importlib.util.spec_from_file_location(name, _SIBLINGS[name] / "__init__.py")


def find_sibling_packages() -> None:
    if not (_PACKAGE / "shaders").is_dir():
        sys.meta_path.insert(0, _SiblingFinder())
