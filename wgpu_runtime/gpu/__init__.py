"""Adapters, buffers, shaders and the queue: the only package that imports wgpu."""

from wgpu_runtime.gpu import adapters, native
from wgpu_runtime.gpu.adapters import (
    INSTALL_HINT,
    LARGEST_BINDING,
    NoAdapterError,
    choose_adapter,
    is_baseline,
    list_adapters,
)
from wgpu_runtime.gpu.buffer import Buffer, Range, storage_ids
from wgpu_runtime.gpu.gpu import Gpu
from wgpu_runtime.gpu.kernel import (
    Dispatch,
    KernelOperand,
    Param,
    Span,
    make_dispatch,
    render_template,
    split_dispatch,
)
from wgpu_runtime.gpu.lock import LOCK
from wgpu_runtime.gpu.native import Signal
from wgpu_runtime.gpu.observers import notify, observers
from wgpu_runtime.gpu.opening import open_gpu, why_closed
from wgpu_runtime.gpu.pipelines import BindGroupLayout, Pipeline
from wgpu_runtime.gpu.queue import BoundDispatch, Clear, Command, Copy
from wgpu_runtime.gpu.shared import RENDER_USAGE, SharedBuffer, owner_of_buffer
from wgpu_runtime.gpu.stopwatch import stopwatch
from wgpu_runtime.gpu.target import (
    ALIGNMENT,
    BASELINE_LIMITS,
    MAX_GROUPS_PER_AXIS,
    MAX_PARAM_BYTES,
    MAX_STORAGE_BUFFERS,
    MIB,
    VECTOR_BYTES,
    Target,
)
from wgpu_runtime.gpu.textures import Texture, is_texture
from wgpu_runtime.gpu.timing import Lap
from wgpu_runtime.gpu.tuning import Tuning, Variant, variant_name
