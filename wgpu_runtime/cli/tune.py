"""`wgpu-runtime tune`"""

from wgpu_runtime.cli import arguments
from wgpu_runtime.cli.output import print_table
from wgpu_runtime.graph import load
from wgpu_runtime.memory import device_or_default, gpu_of
from wgpu_runtime.profiling import tuner


def tune(
    model: arguments.ModelArgument,
    inputs: arguments.InputOption = None,
    shape: arguments.ShapeOption = None,
    adapter: arguments.AdapterOption = None,
    limits: arguments.LimitsOption = None,
    precision: arguments.PrecisionOption = "float32",
) -> None:
    """Time the kernel variants for a model on this adapter, and keep the winners."""
    loaded = load(model)
    device = device_or_default(arguments.chosen_device(adapter, limits))
    feeds = arguments.read_inputs(loaded, inputs, True, shape)
    print(f"Tuning on {device.summary}. Each variant is compiled, so this can take minutes.")
    findings = tuner.tune(loaded, feeds, device, precision)
    if not findings:
        print("The model has no kernel with variants to choose from.")
        return
    print_table(
        ("Problem", "Default, ms", "Best, ms", "Variant"),
        (
            (x.problem, f"{x.default_seconds * 1000:.3f}", f"{x.best_seconds * 1000:.3f}", x.best)
            for x in findings
        ),
    )
    tuning = gpu_of(device).target.tuning
    tuning.save()
    print(f"Saved to {tuning.path}")
