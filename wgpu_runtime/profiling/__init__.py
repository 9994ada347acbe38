"""Traces and their formats, `plan`, `compare` and the tuner."""

from wgpu_runtime.profiling import trace_json, tuner
from wgpu_runtime.profiling.comparison import Comparison, Difference, verdict_of
from wgpu_runtime.profiling.digests import digest, is_numeric, statistics
from wgpu_runtime.profiling.lifetimes import title_of
from wgpu_runtime.profiling.planning import known_layouts, plan
from wgpu_runtime.profiling.rates import Rates, measure_rates
from wgpu_runtime.profiling.trace import (
    Trace,
    TracedTensor,
    recompute_of,
    reserved_bytes,
    title_of_trace,
)
from wgpu_runtime.profiling.tracing import draws_random_numbers, trace_run
from wgpu_runtime.profiling.tuner import planned_launches, seconds_of
