"""Random numbers on the device, as in `numpy.random`."""

from functools import partial as _partial

from wgpu_runtime.arrays import refuse_name as _refuse_name
from wgpu_runtime.arrays.random import *  # noqa: F403
from wgpu_runtime.arrays.random import __all__ as __all__

# Out of a type checker's sight, which would accept any misspelt name.
globals()["__getattr__"] = _partial(_refuse_name, __name__)
