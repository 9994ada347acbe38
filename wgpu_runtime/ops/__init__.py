"""Operators, a module for each family. Importing a module registers its operators."""

import importlib
import pkgutil

#: It imports all of onnx.reference, which waits until a layer needs the host.
_LAZY = {"host_corrections"}

for _module in pkgutil.iter_modules(__path__):
    if _module.name not in _LAZY:
        importlib.import_module(f"{__name__}.{_module.name}")
