"""Finds the modules that are not where their names say.

- An install moves `shaders/` and `widgets/` inside the package. In a checkout they lie beside it.
- A pickle names the module of its class, so modules that have moved answer to their old names.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

_PACKAGE = Path(__file__).parent
_SIBLINGS = () if (_PACKAGE / "shaders").is_dir() else ("shaders", "widgets")
_MOVED = {
    "execution": "profiling",
    "execution.comparison": "profiling.comparison",
    "execution.program": "compiler.program",
    "execution.trace": "profiling.trace",
    "script": "custom",
    "script.kernels": "custom.kernels",
    "session_metadata": "ort.metadata",
    "session_options": "ort.options",
}


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package == __package__ and module in _SIBLINGS:
            source = _PACKAGE.parent / module / "__init__.py"
            return importlib.util.spec_from_file_location(name, source)
        if package == __package__ and module in _MOVED:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        moved = importlib.import_module(
            f"{__package__}.{_MOVED[module.__name__.partition('.')[2]]}"
        )
        vars(module).update({k: v for k, v in vars(moved).items() if not k.startswith("__")})


def install() -> None:
    sys.meta_path.insert(0, _Finder())
