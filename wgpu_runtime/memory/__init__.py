"""Tensors, their storage, and the pools and plans that place it."""

from wgpu_runtime.memory.access import (
    Watch,
    adopt,
    allocation_of,
    check_writable,
    dispose_allocator,
    gpu_of,
    has_aliases,
    host_values,
    is_baseline_device,
    is_owned,
    is_polled,
    is_valid,
    mark_written,
    on_reset,
    open_allocator,
    open_untuned,
    pending_readbacks,
    pool_of,
    release,
    run_lock_of,
    shares_memory,
    tensor_over,
    title_of_tensor,
)
from wgpu_runtime.memory.aliases import Pairs, Part, retyped
from wgpu_runtime.memory.allocation import Allocation, FaultWord, Owner, allocate, fault_code
from wgpu_runtime.memory.allocator import DeviceType, TensorAllocator, check_tensor
from wgpu_runtime.memory.array_data import ArrayTensorData
from wgpu_runtime.memory.arrays import (
    as_array,
    as_count,
    as_shape,
    convert,
    is_python_data,
    with_default_type,
)
from wgpu_runtime.memory.device import (
    Device,
    as_default,
    default_device,
    default_if_open,
    device_or_default,
    device_over,
    usable_devices,
)
from wgpu_runtime.memory.idle import size_class
from wgpu_runtime.memory.leak_report import LISTED_LINES, LiveTensor, by_line, held_bytes
from wgpu_runtime.memory.leaks import LeakWatch
from wgpu_runtime.memory.planner import Request, live_bytes, plan_layout
from wgpu_runtime.memory.pool import Lease, Pool, check_size
from wgpu_runtime.memory.readback import Readback, Staging, at_next_wait
from wgpu_runtime.memory.stats import MemoryStats
from wgpu_runtime.memory.tensor import Tensor, active_trace, note_use, note_write, reshaped
