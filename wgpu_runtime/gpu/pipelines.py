"""One device's caches of pipelines and bind groups."""

from collections import OrderedDict
from typing import Any, NamedTuple

from wgpu_runtime.errors import DeviceError
from wgpu_runtime.gpu import native
from wgpu_runtime.gpu.buffer import Buffer, Window
from wgpu_runtime.gpu.kernel import Kernel, render
from wgpu_runtime.gpu.target import Target

#: The uniforms of one dispatch take at most this.
MAX_PARAM_BYTES = 1024
_MAX_BIND_GROUPS = 8192
_COMPUTE_STAGE = 4

#: For each storage binding, whether it is read-only.
Access = tuple[bool, ...]


class Pipeline(NamedTuple):
    handle: Any
    access: Access


class Pipelines:
    """Shapes and offsets travel in uniforms, so both caches outlive a change of shape."""

    def __init__(self, device: Any, uniforms: Buffer, target: Target) -> None:
        self._device = device
        self._uniforms = uniforms
        self._target = target
        self._pipelines: dict[Kernel, Pipeline] = {}
        self._layouts: dict[Access, tuple[Any, Any]] = {}
        self._bind_groups: OrderedDict[tuple[Access, tuple[Window, ...]], Any] = OrderedDict()
        self.pipelines_created = 0
        self.bind_groups_created = 0

    def pipeline(self, kernel: Kernel) -> Pipeline:
        found = self._pipelines.get(kernel)
        if found is None:
            found = self._pipelines[kernel] = self._compile(kernel)
            self.pipelines_created += 1
        return found

    def _compile(self, kernel: Kernel) -> Pipeline:
        access = tuple(operand.constant for operand in kernel.operands)
        access += (False,) * kernel.reports_faults
        source = render(kernel, self._target)
        try:
            module = native.create_finite_shader(self._device, source)
            handle = self._device.create_compute_pipeline(
                label=kernel.template,
                layout=self._layout(access)[1],
                compute={"module": module, "entry_point": "main"},
            )
        except native.WgpuError as error:
            raise DeviceError(
                f"The kernel {kernel.template} did not compile on this adapter. Please report "
                f"it; another adapter may work.\n{error}"
            ) from error
        return Pipeline(handle, access)

    def _layout(self, access: Access) -> tuple[Any, Any]:
        if access not in self._layouts:
            buffers: list[dict[str, Any]] = [{"type": "uniform", "has_dynamic_offset": True}]
            buffers += [{"type": "read-only-storage" if only else "storage"} for only in access]
            group = self._device.create_bind_group_layout(
                entries=[
                    {"binding": index, "visibility": _COMPUTE_STAGE, "buffer": buffer}
                    for index, buffer in enumerate(buffers)
                ]
            )
            whole = self._device.create_pipeline_layout(bind_group_layouts=[group])
            self._layouts[access] = group, whole
        return self._layouts[access]

    def bind_group(self, access: Access, windows: tuple[Window, ...]) -> Any:
        key = access, windows
        found = self._bind_groups.get(key)
        if found is not None:
            self._bind_groups.move_to_end(key)
            return found
        found = self._bind_groups[key] = self._device.create_bind_group(
            layout=self._layout(access)[0],
            entries=[
                {"binding": index, "resource": {"buffer": b.handle, "offset": at, "size": size}}
                for index, (b, at, size) in enumerate(
                    (Window(self._uniforms, 0, MAX_PARAM_BYTES), *windows)
                )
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

    def _drop(self, key: tuple[Access, tuple[Window, ...]]) -> None:
        del self._bind_groups[key]
        for window in key[1]:
            window.buffer.bind_groups.discard(key)
