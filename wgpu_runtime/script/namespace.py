"""The public array functions. `Tensor` calls the private names here too."""
# ruff: noqa: F401, F403

from wgpu_runtime.script.arguments import result_type
from wgpu_runtime.script.creation import *
from wgpu_runtime.script.data_types import *
from wgpu_runtime.script.elementwise import *
from wgpu_runtime.script.float_bits import *
from wgpu_runtime.script.manipulation import *
from wgpu_runtime.script.operations import op
from wgpu_runtime.script.operations import update as _update
from wgpu_runtime.script.products import *
from wgpu_runtime.script.searching import *
from wgpu_runtime.script.statistics import *
from wgpu_runtime.script.subscripts import getitem as _getitem
from wgpu_runtime.script.subscripts import setitem as _setitem
