"""Each runtime as a function from a model file to a function from inputs to the first output."""

import functools
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from catalogue import Inputs

Run = Callable[[Inputs], np.ndarray]

os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"


def ours(path: Path, sample: Inputs, precision: str = "float32") -> Run:
    import wgpu_runtime as wr

    worker = wr.Worker(wr.load(path), backend="gpu", host_fallback=False, precision=precision)
    return lambda inputs: next(iter(worker.run(inputs).values()))


def onnxruntime_cpu(path: Path, sample: Inputs) -> Run:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, _options(), providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def onnxruntime_webgpu(path: Path, sample: Inputs) -> Run:
    import onnxruntime

    options = _options()
    options.add_provider_for_devices([_webgpu_device()], {})
    session = onnxruntime.InferenceSession(path, options, enable_fallback=False)
    if session.get_providers()[0] != "WebGpuExecutionProvider":
        raise SystemExit("ONNX Runtime did not take the adapter. Try benchmarks/run --lavapipe.")
    return lambda inputs: session.run(None, inputs)[0]


def _options() -> object:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Idle threads that spin would take the cores from whoever is timed next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


@functools.cache
def _webgpu_device() -> object:
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    for device in onnxruntime.get_ep_devices():
        if device.ep_name == plugin.get_ep_name():
            return device
    raise SystemExit("ONNX Runtime found no WebGPU device. Try benchmarks/run --lavapipe.")


def ncnn_vulkan(path: Path, sample: Inputs) -> Run:
    """For models with one float input whose batch is 1."""
    import ncnn

    stem = convert_for_ncnn(path, sample)
    net = ncnn.Net()
    net.opt.use_vulkan_compute = True
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    if not ncnn.get_gpu_count():
        raise SystemExit("ncnn found no Vulkan device. Try benchmarks/run --lavapipe.")
    net.load_param(f"{stem}.param")
    net.load_model(f"{stem}.bin")

    def run(inputs: Inputs) -> np.ndarray:
        (batch,) = inputs.values()
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(batch[0]))
            return np.array(extractor.extract("out0")[1])[None]

    return run


def convert_for_ncnn(path: Path, sample: Inputs) -> Path:
    stem = path.with_suffix(".ncnn")
    if not Path(f"{stem}.bin").exists():
        import importlib.util

        (batch,) = sample.values()
        package = importlib.util.find_spec("pnnx").submodule_search_locations[0]
        converter = Path(package, "pnnx.exe" if sys.platform == "win32" else "pnnx")
        shape = str(list(batch.shape)).replace(" ", "")
        command = [converter, path.name, f"inputshape={shape}", "fp16=0"]
        subprocess.run(command, cwd=path.parent, check=True, capture_output=True)
    return stem


RUNTIMES = {
    runtime.__name__: runtime
    for runtime in (ours, onnxruntime_webgpu, ncnn_vulkan, onnxruntime_cpu)
}
