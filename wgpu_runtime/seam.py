"""The one way in which a package reaches one above it.

Imports point down the layers. But some conveniences of low classes are built on higher packages:
Python's operators on a `Tensor`, calling or pickling a `Model`, `Worker.trace`, and what a notebook
shows. They ask for their function here by name, and it is imported on first use.
"""

import functools
from importlib import import_module
from typing import Any


@functools.cache
def above(package: str, name: str) -> Any:
    return getattr(import_module(f"wgpu_runtime.{package}"), name)
