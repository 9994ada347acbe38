"""What kernels and the planner need to know of a device. It exists without an adapter too."""

from dataclasses import dataclass, field

from wgpu_runtime.gpu.tuning import Tuning

MIB = 1 << 20

#: WebGPU's default limits, which every conforming adapter offers.
BASELINE_LIMITS = {
    "max-bind-groups": 4,
    "max-buffer-size": 256 * MIB,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-size-y": 256,
    "max-compute-workgroup-size-z": 64,
    "max-compute-workgroup-storage-size": 16384,
    "max-compute-workgroups-per-dimension": 65535,
    "max-dynamic-storage-buffers-per-pipeline-layout": 4,
    "max-dynamic-uniform-buffers-per-pipeline-layout": 8,
    "max-storage-buffer-binding-size": 128 * MIB,
    "max-storage-buffers-per-shader-stage": 8,
    "max-uniform-buffer-binding-size": 65536,
    "max-uniform-buffers-per-shader-stage": 12,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
}

#: Built-in kernels keep to the baseline in these, on every adapter.
ALIGNMENT = 256
MAX_STORAGE_BUFFERS = 8
MAX_GROUPS_PER_AXIS = 65535
#: The uniforms of one dispatch take at most this.
MAX_PARAM_BYTES = 1024
#: Every kernel has a variant within this.
WORKGROUP_BYTES = 16384

#: Kernels load and store up to this many bytes at once, so storage is padded to it.
VECTOR_BYTES = 16

#: A GPU that drives a display is reset when a submit takes about 2 s. So a dispatch, and a submit,
#: gets at most this much work, in FLOPs: a tenth of a second at 200 GFLOP/s.
MAX_WORK = 20 * 10**9


@dataclass(frozen=True, eq=False)
class Target:
    max_buffer: int = BASELINE_LIMITS["max-buffer-size"]
    max_binding: int = BASELINE_LIMITS["max-storage-buffer-binding-size"]
    workgroup_bytes: int = WORKGROUP_BYTES
    #: Uniforms up to this size travel in the commands, and not in a buffer.
    immediate_bytes: int = 0
    #: Use the kernels tuned for software adapters, where loads and barriers are what costs.
    software: bool = False
    #: Shaders may use subgroup operations.
    subgroups: bool = False
    #: The size of a subgroup, where that is known too; else 0.
    subgroup_size: int = 0
    #: Move vectors as two 64-bit words: llvmpipe pays for each component, whatever its width.
    wide_words: bool = False
    #: The CPU under llvmpipe multiplies and adds eight such words at once, with AVX-512 IFMA.
    wide_products: bool = False
    #: Its own float division rounds correctly, as a CPU's does.
    exact_division: bool = False
    #: Its own conversion from float16 is known to keep subnormals.
    native_halves: bool = False
    #: Its compiler may assume that no float is NaN or infinite, as those of Metal and D3D12 do.
    fast_math: bool = True
    #: Shaders may use f16, and f64.
    float16: bool = False
    float64: bool = False
    #: The driver ends a thread's loops in silence after this many rounds in all.
    max_loop_rounds: int | None = None
    #: The most work in one dispatch or submit.
    max_work: int = MAX_WORK
    tuning: Tuning = field(default_factory=Tuning)

    @property
    def max_span(self) -> int:
        """The most bytes that one binding is sure to reach, wherever they start."""
        return self.max_binding - 2 * ALIGNMENT
