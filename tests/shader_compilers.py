"""Puts the shaders that WGPU_RUNTIME_DUMP_SHADERS collected through other platforms' compilers.

    python tests/shader_compilers.py COMMAND FOLDER [ARGUMENT]

scripts/test-platforms runs each command. `fxc` and `dxc` need Windows or Wine.
"""

import contextlib
import ctypes
import json
import re
import subprocess
import sys
import time
import uuid
import warnings
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
#: wgpu has these types beyond the standard. Metal and most D3D12 devices lack the first.
FLOAT64, ANY_64 = r"\bf64\b", r"\b[fiu]64\b"
UNIFORM = "@group(0) @binding(0) var<uniform>"
SUBGROUPS = r"\bsubgroup([A-Z]|_id)"
#: Without the guards against fast math, which FXC always gets.
FOR_LLVMPIPE = re.escape("fn opaque(bits: u32) -> u32 { return bits; }")


def sources(folder, without):
    found = {path: path.read_text("utf-8") for path in sorted(folder.rglob("*.wgsl"))}
    # Only Vulkan gets immediates.
    found = {path: x.replace("var<immediate>", UNIFORM) for path, x in found.items()}
    kept = {path: x for path, x in found.items() if not re.search(without, re.sub("//.*", "", x))}
    print(f"{len(found) - len(kept)} of {len(found)} shaders are for devices with other features.")
    return kept


def tint(folder):
    """Chromium's, the strictest reader of WGSL."""
    from browsing import chromium

    shaders = sources(folder, ANY_64)
    enabled = ["enable subgroups;" * bool(re.search(SUBGROUPS, x)) + x for x in shaders.values()]
    with chromium("--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader") as browser:
        page = browser.new_page()
        page.goto(folder.resolve().as_uri())  # A blank page has no WebGPU.
        script = """async sources => {
            const adapter = await navigator.gpu.requestAdapter();
            const device = await adapter.requestDevice({requiredFeatures: [...adapter.features]});
            device.pushErrorScope("validation");
            const modules = sources.map(code => device.createShaderModule({code}));
            const infos = await Promise.all(modules.map(x => x.getCompilationInfo()));
            return infos.map(info => info.messages.filter(x => x.type == "error")
                .map(x => `line ${x.lineNum}: ${x.message}`).join("; "));
        }"""
        return dict(zip(shaders, page.evaluate(script, enabled), strict=True))


def naga(folder, module):
    """wgpu's own translator. It leaves HLSL and MSL beside each shader."""
    shaders, errors = sources(folder, FLOAT64), {}
    command = ["node", Path(__file__).with_name("naga.mjs"), module]
    output = subprocess.check_output(command, input=json.dumps([*shaders.values()]).encode())
    for path, result in zip(shaders, json.loads(output), strict=True):
        errors[path] = result.pop("error", "")
        for language, code in result.items():
            path.with_suffix(f".{language}").write_text(code, "utf-8")
    return errors


def some_of_each(paths, most):
    """These compilers take seconds, so `most` can bound the variants of each template."""
    seen = Counter()
    return [x for x in paths if seen.update([x.parent]) or seen[x.parent] <= float(most)]


def fxc(folder, most="inf"):
    """Through wgpu's D3D12 backend, as on a user's machine."""
    import wgpu

    from wgpu_runtime.gpu import choose_adapter, native

    device = choose_adapter("D3D12").handle.request_device_sync()
    shaders = sources(folder, f"{ANY_64}|{SUBGROUPS}|{FOR_LLVMPIPE}")
    errors, seconds = {}, Counter()
    for path in some_of_each(shaders, most):
        start, errors[path] = time.process_time(), ""
        try:
            module = native.create_finite_shader(device, shaders[path])
            device.create_compute_pipeline(layout="auto", compute={"module": module})
        except wgpu.GPUError as error:
            errors[path] = str(error)
        seconds[path] = time.process_time() - start
    for path, spent in seconds.most_common(5):
        print(f"Slowest: {spent:.1f} s for {path}")
    return errors


def method(instance, index, *arguments):
    """Call a COM object's method by its place in the table."""
    table = ctypes.cast(instance, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
    return ctypes.CFUNCTYPE(ctypes.c_size_t)(table[index])(instance, *arguments)


def dxc(folder, library, most="inf"):
    """The HLSL that `naga` left, with the options that wgpu gives DXC."""
    pointer, size, out = ctypes.c_void_p, ctypes.c_size_t, ctypes.byref
    dxc_class = uuid.UUID("73e22d93-e6ce-47f3-b5bf-f0664f39c1b0").bytes_le
    compiler3 = uuid.UUID("228b4687-5a6a-4730-900c-9702b2203f54").bytes_le
    result_type = uuid.UUID("58346cda-dde7-4497-9461-6f87af5e0659").bytes_le
    ctypes.OleDLL(library).DxcCreateInstance(dxc_class, compiler3, out(compiler := pointer()))
    words = ["-E", "main", "-T", "cs_6_0", "-HV", "2018", "-no-warnings", "-Ges"]
    options, errors = (ctypes.c_wchar_p * len(words))(*words), {}
    for path in some_of_each(sorted(folder.rglob("*.hlsl")), most):
        code = path.read_bytes()
        text = (size * 3)(ctypes.cast(code, pointer).value, len(code), 65001)  # UTF-8
        method(compiler, 3, text, options, len(words), None, result_type, out(result := pointer()))
        method(result, 3, out(status := ctypes.c_int32()))
        errors[path] = ""
        if status.value:
            method(result, 5, out(log := pointer()))
            errors[path] = f"{status.value}: {ctypes.string_at(method(log, 3), method(log, 4))}"
        method(result, 2)  # Release
    return errors


def collect(folder):
    """Adds the shaders of all ONNX node cases for a baseline GPU. Planning them needs no device."""
    import onnx
    from node_cases import all_cases

    import wgpu_runtime as wr
    from wgpu_runtime.gpu import Target, kernel, pipelines

    kernels, make = set(), kernel._kernel
    kernel._kernel = lambda *key: kernels.add(made := make(*key)) or made
    for case in all_cases().values():
        # Sizes that are inputs would be unknown to a plan, so they become constants.
        graph, given = case.model.graph, case.data_sets[0][0]
        for declared, x in zip(list(graph.input), given, strict=False):
            if declared != graph.input[0] and getattr(x, "dtype", None) == "int64":
                graph.initializer.append(onnx.numpy_helper.from_array(x[...], declared.name))
                graph.input.remove(declared)
        with contextlib.suppress(wr.Error), warnings.catch_warnings(action="ignore"):
            wr.plan(wr.load(case.model))
    for each in kernels:
        pipelines.dump_shader(folder / each.template, kernel.render(each, Target()))
    return dict.fromkeys(kernels, "")


def reached(folder):
    """Whether each template with an entry point has a variant in the folder."""
    errors = {}
    for path in (ROOT / "shaders").rglob("*.wgsl"):
        name = path.relative_to(ROOT / "shaders").with_suffix("")
        is_kernel = re.search("@compute|call for_each_", path.read_text("utf-8"))
        # These are parts of other kernels, or of a user's.
        if is_kernel and name.parts[0] != "common" and name.name != "entry_point":
            lack = "no case reaches it. Add one to wgpu_runtime/checking/kernel_cases.py."
            errors[name] = "" if (folder / name).is_dir() else lack
    return errors


def main(command, folder, *arguments):
    commands = {x.__name__: x for x in (collect, tint, naga, fxc, dxc, reached)}
    errors = commands[command](Path(folder), *arguments)
    failed = {path: error for path, error in errors.items() if error}
    for path, error in failed.items():
        print(f"{path}: {error[-1000:]}")
    print(f"{command}: {len(errors) - len(failed)} shaders are fine, and {len(failed)} are not.")
    sys.exit(bool(failed) or not errors)


if __name__ == "__main__":
    main(*sys.argv[1:])
