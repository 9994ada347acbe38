"""The `wgpu-runtime` command."""

import io
import sys
import warnings

import typer

import wgpu_runtime.custom
from wgpu_runtime.cli.bench import bench
from wgpu_runtime.cli.chat import chat
from wgpu_runtime.cli.check import check
from wgpu_runtime.cli.demo import demo
from wgpu_runtime.cli.devices import devices
from wgpu_runtime.cli.inspect import inspect
from wgpu_runtime.cli.output import printable
from wgpu_runtime.cli.run import run
from wgpu_runtime.cli.trace import trace
from wgpu_runtime.cli.tune import tune
from wgpu_runtime.errors import Error

app = typer.Typer(
    help="Run ONNX models on any GPU through WebGPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (devices, check, run, inspect, bench, tune, trace, chat, demo):
    app.command()(_command)


def main() -> None:
    warnings.formatwarning = lambda message, *where, **more: f"Warning: {message}\n"
    # A model's names may have letters that the output's encoding lacks, as in a pipe on Windows.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="wgpu-runtime")
    except Error as error:
        public = next(kind for kind in type(error).__mro__ if Error in kind.__bases__)
        sys.exit("\n".join(map(printable, f"{public.__name__}: {error}".splitlines())))
