"""Traces and their formats, `plan`, `compare` and the tuner."""

from wgpu_runtime.profiling import trace_json, tuner
from wgpu_runtime.profiling.comparison import Comparison, Difference, verdict_of
from wgpu_runtime.profiling.diff import Diff, DiffRow
from wgpu_runtime.profiling.digests import digest, is_numeric, statistics
from wgpu_runtime.profiling.journal import Journal
from wgpu_runtime.profiling.lifetimes import title_of
from wgpu_runtime.profiling.modules import totals_by_name
from wgpu_runtime.profiling.planning import known_layouts, plan
from wgpu_runtime.profiling.rates import Rates, measure_rates
from wgpu_runtime.profiling.rows import TracedLayer, TracedTensor
from wgpu_runtime.profiling.stepping import Stop, Walk
from wgpu_runtime.profiling.trace import (
    Trace,
    adapter_of,
    details_of,
    rerun_of,
    reserved_bytes,
    snapshots_of,
    title_of_trace,
)
from wgpu_runtime.profiling.tracing import add_snapshots, trace_run
from wgpu_runtime.profiling.tuner import planned_launches, seconds_of
