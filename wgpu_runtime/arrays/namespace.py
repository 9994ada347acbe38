"""The public array functions."""
# ruff: noqa: F401, F403

from wgpu_runtime.arrays.arguments import result_type
from wgpu_runtime.arrays.complex_math import *
from wgpu_runtime.arrays.creation import *
from wgpu_runtime.arrays.data_types import *
from wgpu_runtime.arrays.elementwise import *
from wgpu_runtime.arrays.float_bits import *
from wgpu_runtime.arrays.histograms import *
from wgpu_runtime.arrays.manipulation import *
from wgpu_runtime.arrays.nan_reductions import *
from wgpu_runtime.arrays.numpy_names import *
from wgpu_runtime.arrays.operations import op
from wgpu_runtime.arrays.products import *
from wgpu_runtime.arrays.searching import *
from wgpu_runtime.arrays.sets import *
from wgpu_runtime.arrays.statistics import *
