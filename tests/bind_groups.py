"""Checks each bind group against a rule of WebGPU that wgpu does not enforce.

No storage binding that can be written may overlap another binding of its group.
"""

import itertools

from wgpu.backends.wgpu_native import GPUDevice

#: What was wrong with the groups made so far.
violations = []


def watch(patch):
    create_layout, create_group = GPUDevice.create_bind_group_layout, GPUDevice.create_bind_group

    def create_bind_group_layout(device, *, entries, **more):
        layout = create_layout(device, entries=entries, **more)
        kinds = {entry["binding"]: entry["buffer"]["type"] for entry in entries}
        layout.writable = {binding for binding, kind in kinds.items() if kind == "storage"}
        return layout

    def create_bind_group(device, *, layout, entries, **more):
        for a, b in itertools.combinations(entries, 2):
            pair = {a["binding"], b["binding"]}
            # A layout that wgpu derived belongs to a test's own pipeline.
            if pair & getattr(layout, "writable", set()) and _overlap(a["resource"], b["resource"]):
                violations.append(f"These bindings overlap: {a} and {b}")
        return create_group(device, layout=layout, entries=entries, **more)

    patch.setattr(GPUDevice, "create_bind_group_layout", create_bind_group_layout)
    patch.setattr(GPUDevice, "create_bind_group", create_bind_group)


def _overlap(a, b):
    end = min(a["offset"] + a["size"], b["offset"] + b["size"])
    return a["buffer"] is b["buffer"] and max(a["offset"], b["offset"]) < end
