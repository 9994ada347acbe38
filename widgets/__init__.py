"""Jupyter views. Each is imported on first use, so that exports and reprs need no Jupyter."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

__all__ = ["LifetimeExplorer", "PoolMonitor", "Stepper"]

if _TYPE_CHECKING:
    from .explorer import LifetimeExplorer
    from .monitor import PoolMonitor
    from .stepper import Stepper
else:
    _MODULES = {"LifetimeExplorer": ".explorer", "PoolMonitor": ".monitor", "Stepper": ".stepper"}

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_import_module(_MODULES[name], __name__), name)

    def __dir__() -> list[str]:
        return __all__
