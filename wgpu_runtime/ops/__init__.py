"""Operators, a folder for each family. Importing a module registers its operators."""

import importlib
import pkgutil

#: It imports all of onnx.reference, which waits until a layer needs the host.
_LAZY = {f"{__name__}.host.corrections"}

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    if _module.name not in _LAZY:
        importlib.import_module(_module.name)
