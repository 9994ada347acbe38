"""Runs float64 models: on the GPU where the device has that type, else on the host."""

import warnings

import wgpu_runtime as wr


def run_float64(proto, inputs, device):
    needs_host = not device._gpu.target.float64
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "These layers run on the host")
        worker = wr.Worker(wr.load(proto), backend="gpu", device=device, host_fallback=needs_host)
    with worker:
        return list(worker.run(inputs).values())
