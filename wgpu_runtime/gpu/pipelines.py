"""One device's caches of pipelines and bind groups."""

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from wgpu_runtime.errors import DeviceError
from wgpu_runtime.gpu import native
from wgpu_runtime.gpu.buffer import Buffer, Window
from wgpu_runtime.gpu.kernel import Kernel, render
from wgpu_runtime.gpu.target import ALIGNMENT, Target
from wgpu_runtime.sizes import round_up

#: The uniforms of one dispatch take at most this.
MAX_PARAM_BYTES = 1024
_MAX_BIND_GROUPS = 8192
_MAX_USERS_PIPELINES = 256
_COMPUTE_STAGE = 4


class Layout(NamedTuple):
    """The uniforms come first, each at the next aligned offset of the dispatch's block."""

    #: For each storage binding, whether it is read-only.
    read_only: tuple[bool, ...]
    uniform_sizes: tuple[int, ...] = (MAX_PARAM_BYTES,)
    #: The least size of each storage binding, if they are known.
    least_sizes: tuple[int, ...] = ()


class Pipeline(NamedTuple):
    handle: Any
    access: Layout


class Pipelines:
    """Shapes and offsets travel in uniforms, so both caches outlive a change of shape."""

    def __init__(self, device: Any, uniforms: Buffer, target: Target) -> None:
        self._device = device
        self._uniforms = uniforms
        self._target = target
        self._pipelines: dict[Kernel, Pipeline] = {}
        self._layouts: dict[Layout, tuple[Any, Any]] = {}
        self._bind_groups: OrderedDict[tuple[Layout, tuple[Window, ...]], Any] = OrderedDict()
        self._users_pipelines: OrderedDict[Hashable, Pipeline] = OrderedDict()
        #: The users' kernels that need no more warning, and how far a probe's long loop got.
        self.checked_for_loops: weakref.WeakSet[Any] = weakref.WeakSet()
        self.loop_rounds = 0
        self.pipelines_created = 0
        self.bind_groups_created = 0

    def pipeline(self, kernel: Kernel) -> Pipeline:
        found = self._pipelines.get(kernel)
        if found is None:
            found = self._pipelines[kernel] = self._compile(kernel)
            self.pipelines_created += 1
        return found

    def users_pipeline(self, key: Hashable, make: Callable[[], Pipeline]) -> Pipeline:
        """Users edit their kernels without end, so only the latest stay."""
        found = self._users_pipelines.pop(key, None)
        if found is None:
            found = make()
            self.pipelines_created += 1
        self._users_pipelines[key] = found
        if len(self._users_pipelines) > _MAX_USERS_PIPELINES:
            self._users_pipelines.popitem(last=False)
        return found

    def _compile(self, kernel: Kernel) -> Pipeline:
        access = tuple(operand.constant for operand in kernel.operands)
        access += (False,) * kernel.reports_faults
        source = render(kernel, self._target)
        try:
            module = native.create_finite_shader(self._device, source)
            return self.create(
                kernel.template, Layout(access), {"module": module, "entry_point": "main"}
            )
        except native.WgpuError as error:
            raise DeviceError(
                f"The kernel {kernel.template} did not compile on this adapter. Please report "
                f"it; another adapter may work.\n{error}"
            ) from error

    def create(self, label: str, access: Layout, stage: dict[str, Any]) -> Pipeline:
        layout = self._layout(access)[1]
        handle = self._device.create_compute_pipeline(label=label, layout=layout, compute=stage)
        return Pipeline(handle, access)

    def _layout(self, access: Layout) -> tuple[Any, Any]:
        if access not in self._layouts:
            uniform = {"type": "uniform", "has_dynamic_offset": True}
            buffers = [uniform] * len(access.uniform_sizes) + [
                {"type": "read-only-storage" if only else "storage", "min_binding_size": size}
                for only, size in itertools.zip_longest(access.read_only, access.least_sizes)
            ]
            group = self._device.create_bind_group_layout(
                entries=[
                    {"binding": index, "visibility": _COMPUTE_STAGE, "buffer": buffer}
                    for index, buffer in enumerate(buffers)
                ]
            )
            whole = self._device.create_pipeline_layout(bind_group_layouts=[group])
            self._layouts[access] = group, whole
        return self._layouts[access]

    def bind_group(self, access: Layout, windows: tuple[Window, ...]) -> Any:
        key = access, windows
        found = self._bind_groups.get(key)
        if found is not None:
            self._bind_groups.move_to_end(key)
            return found
        uniforms, start = [], 0
        for size in access.uniform_sizes:
            uniforms.append(Window(self._uniforms, start, round_up(size, 16)))
            start += round_up(size, ALIGNMENT)
        found = self._bind_groups[key] = self._device.create_bind_group(
            layout=self._layout(access)[0],
            entries=[
                {"binding": index, "resource": {"buffer": b.handle, "offset": at, "size": size}}
                for index, (b, at, size) in enumerate((*uniforms, *windows))
            ],
        )
        self.bind_groups_created += 1
        for window in windows:
            window.buffer.bind_groups.add(key)
        if len(self._bind_groups) > _MAX_BIND_GROUPS:
            self._drop(next(iter(self._bind_groups)))
        return found

    def forget(self, buffer: Buffer) -> None:
        for key in list(buffer.bind_groups):
            self._drop(key)

    def _drop(self, key: tuple[Layout, tuple[Window, ...]]) -> None:
        del self._bind_groups[key]
        for window in key[1]:
            window.buffer.bind_groups.discard(key)
