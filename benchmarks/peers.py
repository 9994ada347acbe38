"""Each runtime as a function from a model file to a function from inputs to the first output.

The inputs named "past..." are a key-value cache. Where it can, a runtime uploads them only once.
"""

import functools
import multiprocessing
import os
import shutil
import subprocess
import sys
import venv
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from catalogue import MODELS_FOLDER, Inputs

Run = Callable[[Inputs], np.ndarray]
Start = Callable[[Path, Inputs], Run]

os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"


def ours(path: Path, sample: Inputs, precision: str = "float32") -> Run:
    import wgpu_runtime as wr

    model = wr.load(path)
    worker = wr.Worker(model, backend="gpu", host_fallback=False, precision=precision)
    cache = {name: wr.tensor(x) for name, x in sample.items() if name.startswith("past")}
    first = model.outputs[0]

    def step(inputs: Inputs) -> np.ndarray:
        worker.execute(inputs | cache)
        return worker.peek_output(first).numpy()

    return step if cache else lambda inputs: worker.run(inputs)[first]


def onnxruntime_cpu(path: Path, sample: Inputs) -> Run:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, _options(), providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def onnxruntime_webgpu(path: Path, sample: Inputs) -> Run:
    session = _webgpu_session(path, {})
    return lambda inputs: session.run(None, inputs)[0]


def onnxruntime_bound(path: Path, sample: Inputs, capture: bool = False) -> Run:
    """With I/O binding. Graph capture also needs all of the model's nodes to run on the GPU."""
    import onnxruntime as ort

    session = _webgpu_session(path, {"enableGraphCapture": str(int(capture))})
    memory = _webgpu_device().memory_info(ort.OrtDeviceMemoryType.DEFAULT)
    results = ort.InferenceSession(path, _options()).run(None, sample)
    binding, on_host = session.io_binding(), ort.OrtValue.ortvalue_from_numpy

    def on_device(like: np.ndarray) -> Any:
        return ort.OrtValue.ortvalue_from_shape_and_type(like.shape, like.dtype, memory_info=memory)

    slots, outputs = {name: on_device(x) for name, x in sample.items()}, [*map(on_device, results)]
    ort.copy_tensors([*map(on_host, sample.values())], [*slots.values()])
    for name, slot in slots.items():
        binding.bind_ortvalue_input(name, slot)
    for output, slot in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(output.name, slot)
    fresh = [name for name in sample if not name.startswith("past")]

    def run(inputs: Inputs) -> np.ndarray:
        ort.copy_tensors([on_host(inputs[x]) for x in fresh], [slots[x] for x in fresh])
        session.run_with_iobinding(binding)
        ort.copy_tensors(outputs[:1], [on_host(result := np.empty_like(results[0]))])
        return result

    return run


def _webgpu_session(path: Path, settings: dict[str, str]) -> Any:
    import onnxruntime

    options = _options()
    options.add_provider_for_devices([_webgpu_device()], settings)
    session = onnxruntime.InferenceSession(path, options, enable_fallback=False)
    if session.get_providers()[0] != "WebGpuExecutionProvider":
        raise SystemExit("ONNX Runtime did not take the adapter. Try benchmarks/run --lavapipe.")
    return session


def _options() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Idle threads that spin would take the cores from whoever is timed next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


@functools.cache
def _webgpu_device() -> Any:
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.set_default_logger_severity(4)
    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    for device in onnxruntime.get_ep_devices():
        if device.ep_name == plugin.get_ep_name():
            return device
    raise SystemExit("ONNX Runtime found no WebGPU device. Try benchmarks/run --lavapipe.")


def ncnn_vulkan(path: Path, sample: Inputs) -> Run:
    """For models with one float input. It has no batches, so it takes one item after another."""
    import ncnn

    stem = convert_for_ncnn(path, sample)
    net = ncnn.Net()
    net.opt.use_vulkan_compute = True
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    if not ncnn.get_gpu_count():
        raise SystemExit("ncnn found no Vulkan device. Try benchmarks/run --lavapipe.")
    net.load_param(f"{stem}.param")
    net.load_model(f"{stem}.bin")

    def run_one(item: np.ndarray) -> np.ndarray:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(item))
            return np.array(extractor.extract("out0")[1])

    return lambda inputs: np.stack([*map(run_one, *inputs.values())])


def convert_for_ncnn(path: Path, sample: Inputs) -> Path:
    stem = path.with_suffix(".ncnn")
    if not Path(f"{stem}.bin").exists():
        import importlib.util

        (batch,) = sample.values()
        package = importlib.util.find_spec("pnnx").submodule_search_locations[0]
        converter = Path(package, "pnnx.exe" if sys.platform == "win32" else "pnnx")
        shape = str([1, *batch.shape[1:]]).replace(" ", "")
        command = [converter, path.name, f"inputshape={shape}", "fp16=0"]
        subprocess.run(command, cwd=path.parent, check=True, capture_output=True)
    return stem


def litert_webgpu(path: Path, sample: Inputs) -> Run:
    """For models with one picture as their input."""
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.hardware_accelerator import HardwareAccelerator
    from ai_edge_litert.options import GpuOptions, Options

    options = Options(HardwareAccelerator.GPU, gpu_options=GpuOptions(enforce_f32=True))
    model = CompiledModel.from_file(str(convert_for_litert(path)), options=options)
    sources, targets = model.create_input_buffers(0), model.create_output_buffers(0)
    count = onnxruntime_cpu(path, sample)(sample).size

    def run(inputs: Inputs) -> np.ndarray:
        (batch,) = inputs.values()
        sources[0].write(np.ascontiguousarray(batch.transpose(0, 2, 3, 1)))
        model.run_by_index(0, sources, targets)
        return targets[0].read(count, np.float32)

    return run


def convert_for_litert(path: Path) -> Path:
    """The converter pins old versions of onnx and NumPy, so it gets an environment of its own."""
    folder, home = path.with_suffix(".litert"), MODELS_FOLDER.parent / "onnx2tf_env"
    if not (converted := folder / f"{path.stem}_float32.tflite").exists():
        venv.create(home, with_pip=True)
        folder.mkdir(exist_ok=True)
        shutil.copy(path, folder)  # It writes over the file that it is given.
        # It would download these sample pictures, if its folder had none.
        pictures = np.random.default_rng(0).random((20, 128, 128, 3), np.float32)
        np.save(folder / "calibration_image_sample_data_20x128x128x3_float32.npy", pictures)
        for command in (("pip", "install", "onnx2tf"), ("onnx2tf", "-i", path.name, "-o", ".")):
            arguments = [home / "bin/python", "-m", *command]
            subprocess.run(arguments, cwd=folder, check=True, capture_output=True)
    return converted


def checkout(folder: Path, path: Path, sample: Inputs) -> Run:
    """Another version of this runtime. Start it `in_child`."""
    sys.path.insert(0, str(folder))
    return ours(path, sample)


_in_child: list[Run] = []


def _start_here(start: Start, path: Path, sample: Inputs) -> None:
    run = start(path, sample)
    _in_child.append(lambda inputs: run(sample))


def _run_here() -> np.ndarray:
    return _in_child[0]({})


def in_child(start: Start, path: Path, sample: Inputs) -> Run:
    """For a runtime that cannot share a process with the others. It always runs on `sample`."""
    child = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    child.submit(_start_here, start, path, sample).result()
    return lambda inputs: child.submit(_run_here).result()


#: Each peer's settings. The fastest counts.
PEERS: dict[str, dict[str, Start]] = {
    "ORT WebGPU": {
        "default": onnxruntime_webgpu,
        "I/O binding": onnxruntime_bound,
        "graph capture": functools.partial(onnxruntime_bound, capture=True),
    },
    "ncnn": {"": ncnn_vulkan},
    "LiteRT": {"": functools.partial(in_child, litert_webgpu)},
}
