"""Compiles and binds users' shaders. wgpu aborts on some mistakes, so they are caught here."""

import math
import re
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from wgpu_runtime.callers import warn
from wgpu_runtime.custom.reflection import (
    EntryPoint,
    largest_thread_variable,
    reading,
    workgroup_of,
)
from wgpu_runtime.custom.rewriting import ENTRY_POINT, Variant, rewrite
from wgpu_runtime.custom.wgsl_syntax import MAX_CHAIN, MAX_NESTING, first_too_deep
from wgpu_runtime.custom.wgsl_types import glsl_layout
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.gpu import (
    ALIGNMENT,
    LOCK,
    MAX_GROUPS_PER_AXIS,
    BindGroupLayout,
    Dispatch,
    Gpu,
    Pipeline,
    Range,
    Span,
    native,
    render_template,
)
from wgpu_runtime.sizes import ceil_div, round_up

#: Larger variables keep a driver's compiler busy for minutes. WGSL promises the smaller size.
_SOFTWARE_THREAD_BYTES, _THREAD_BYTES = 8 << 10, 512 << 10
_PROBE_ROUNDS = 100_000


@dataclass(frozen=True)
class UserKernel:
    """The `kernel` of a user's `Dispatch`."""

    variant: Variant

    def pipeline(self, gpu: Gpu, ranges: Sequence[Range]) -> Pipeline:
        variant = self.variant
        is_written = [variant.entry.bindings[name].written for name in variant.buffers]
        pairs = list(zip((bound.buffer for bound in ranges), is_written, strict=True))
        if any((buffer, True) in pairs for buffer, written in pairs if not written):
            variant = variant._replace(all_writable=True)
        pipeline = gpu.pipelines.users_pipeline(variant, lambda: _compile(gpu, variant))
        _warn_of_cut_loops(gpu, variant.entry)
        return pipeline

    def refusal(self, error: Exception) -> InputError:
        title = self.variant.entry.title
        return InputError(f"The device refused the tensors of {title}.\n{_tidied(error)}")


def user_dispatch(
    variant: Variant, uniforms: Sequence[bytes], spans: Iterable[Span], grid: Sequence[int]
) -> Dispatch:
    """With one of `uniforms` for each of the variant's, and a span for each of its buffers."""
    x, y, z = grid
    if variant.folded:
        uniforms = *uniforms, struct.pack("<3I", x, y, z)
        rows = ceil_div(x * y * z, MAX_GROUPS_PER_AXIS)
        x, y, z = ceil_div(x * y * z, rows), rows, 1
    block = b"".join(each.ljust(round_up(len(each), ALIGNMENT), b"\0") for each in uniforms)
    return Dispatch(UserKernel(variant), tuple(spans), block, (x, y, z))


def _warn_of_cut_loops(gpu: Gpu, entry: EntryPoint) -> None:
    pipelines = gpu.pipelines
    if entry in pipelines.checked_for_loops:
        return
    if entry.has_loops and gpu.adapter.kind == "software":
        rounds = pipelines.loop_rounds = pipelines.loop_rounds or _count_rounds(gpu)
        if rounds < _PROBE_ROUNDS:
            warn(
                f"This adapter's driver ends a thread's loops in silence after {rounds:,} "
                f"rounds in all, and {entry.title} has loops. If they can run for longer, "
                "spread the work over more threads, or use a newer Mesa or a GPU."
            )
    pipelines.checked_for_loops.add(entry)


def check_source(gpu: Gpu, source: str) -> None:
    """Compile the source as it was written, so that an error shows the user's own lines."""
    gpu.check()
    if line := first_too_deep(source):
        raise InputError(
            f"Line {line} of the kernel nests more than {MAX_NESTING} brackets, or chains more "
            f"than {MAX_CHAIN} operations or branches. Split it into several statements."
        )
    try:
        with LOCK:
            native.create_guarded_shader(gpu.handle, source)
    except native.WgpuError as error:
        message = _tidied(error)
        if re.search(r"[Cc]apabilit|extension is not supported", message):
            raise UnsupportedError(
                f"The kernel needs a feature that this device lacks.\n{message}"
            ) from None
        place = re.search(r"┌─ \w*:(\d+):", message)
        where = f" at line {place[1]}" if place else ""
        raise InputError(f"The kernel does not compile{where}.\n{message}") from None


def _tidied(error: Exception) -> str:
    text = re.sub(r"\AValidation Error\s+Caused by:\s+In .*\s+(Shader '' )?", "", str(error))
    return re.sub(r" naga::.*", "", text.split("\n\n\n")[0]).strip()


def _compile(gpu: Gpu, variant: Variant) -> Pipeline:
    entry = variant.entry
    check_source(gpu, entry.module.source)
    _check_limits(gpu, variant)
    for name, of, *_ in entry.bindings.values() if gpu.adapter.backend == "OpenGL" else ():
        if not glsl_layout(of, name in variant.uniforms):
            raise UnsupportedError(
                f"OpenGL would misread {name!r} of {entry.title}: it ignores @size and @align, and "
                "pads a uniform's inner structs. Spell out the padding with "
                "members and vec4s, or use a Vulkan, Metal or D3D12 adapter."
            )
    bindings = [entry.bindings[name] for name in variant.buffers]
    layout = BindGroupLayout(
        tuple(not (binding.written or variant.all_writable) for binding in bindings),
        (*(entry.bindings[name].type.size for name in variant.uniforms), *[12] * variant.folded),
        # Given these, wgpu refuses a short binding at once, and not with a whole batch of work.
        tuple(binding.type.size for binding in bindings),
    )
    with reading():
        source = rewrite(variant)
    try:
        module = native.create_guarded_shader(gpu.handle, source)
        stage = {"module": module, "entry_point": ENTRY_POINT, "constants": dict(variant.constants)}
        return gpu.pipelines.create(entry.function.name, layout, stage)
    except native.WgpuError as error:
        raise UnsupportedError(f"This device cannot run {entry.title}.\n{_tidied(error)}") from None


def _check_limits(gpu: Gpu, variant: Variant) -> None:
    most = _SOFTWARE_THREAD_BYTES if gpu.adapter.kind == "software" else _THREAD_BYTES
    limits = {**gpu.handle.limits, "max-thread-variable-size": most}
    size, variables = workgroup_of(variant.entry, variant.constants)
    needs = [
        (len(variant.buffers), "storage-buffers-per-shader-stage", "bindings in buffers"),
        (math.prod(size), "compute-invocations-per-workgroup", "threads in a workgroup"),
        *(
            (count, f"compute-workgroup-size-{axis}", f"threads along {axis} of a workgroup")
            for count, axis in zip(size, "xyz", strict=True)
        ),
        (
            sum(round_up(of.size, 16) for of in variables.values()),
            "compute-workgroup-storage-size",
            "bytes of workgroup memory",
        ),
        (
            largest_thread_variable(variant.entry, variant.constants),
            "thread-variable-size",
            "bytes in a variable of one thread",
        ),
    ]
    for needed, key, what in needs:
        if needed > (limit := limits[f"max-{key}"]):
            raise UnsupportedError(
                f"This device allows {limit:,} {what}, and {variant.entry.title} has {needed:,}. "
                "Use fewer, or a device with higher limits."
            )


def _count_rounds(gpu: Gpu) -> int:
    """How far a long loop gets."""
    device = gpu.handle
    source = render_template("common/loop_probe", {"rounds": _PROBE_ROUNDS})
    stage = {"module": native.create_guarded_shader(device, source), "entry_point": "main"}
    pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
    result = device.create_buffer(size=4, usage="STORAGE|COPY_SRC")
    staging = device.create_buffer(size=4, usage="MAP_READ|COPY_DST")
    group = device.create_bind_group(
        layout=pipeline.get_bind_group_layout(0),
        entries=[{"binding": 0, "resource": {"buffer": result}}],
    )
    encoder = device.create_command_encoder()
    compute_pass = encoder.begin_compute_pass()
    compute_pass.set_pipeline(pipeline)
    compute_pass.set_bind_group(0, group)
    compute_pass.dispatch_workgroups(1)
    compute_pass.end()
    encoder.copy_buffer_to_buffer(result, 0, staging, 0, 4)
    device.queue.submit([encoder.finish()])
    gpu.wait(native.map_for_reading(staging, 4))
    return int.from_bytes(native.copy_mapped(staging, 4).tobytes(), "little")
