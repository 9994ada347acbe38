"""Turns a `Model` into a `Program`: folding, fusion, placement and ordering."""

from wgpu_runtime.compiler.inline import run_inline
from wgpu_runtime.compiler.placement import summarize
from wgpu_runtime.compiler.program import HostLayer, Options, Program, Segment, compile_program
from wgpu_runtime.compiler.step import Step, StepInput, Use
from wgpu_runtime.compiler.support import operator_support
