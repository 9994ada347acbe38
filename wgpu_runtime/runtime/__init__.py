"""Runs programs: `Worker`, `ModelStorage`, record and replay."""

from wgpu_runtime.runtime.fitting.foresight import (
    SPILLING_NOTE,
    DependsOnDataError,
    Foresight,
    as_spilled,
    infer_results,
)
from wgpu_runtime.runtime.fitting.pieces import whole_name
from wgpu_runtime.runtime.fitting.schedule import Schedule
from wgpu_runtime.runtime.fitting.search import Ends, Search, beside_arena
from wgpu_runtime.runtime.inputs import (
    DimensionConflictError,
    check_input,
    check_present,
    check_shape,
    check_together,
    declared_input,
    named_inputs,
    stand_ins,
)
from wgpu_runtime.runtime.plan import Plan
from wgpu_runtime.runtime.plan_cache import BoundPlan
from wgpu_runtime.runtime.planner import Bindings, Planner
from wgpu_runtime.runtime.prepared import Prepared, check_precision
from wgpu_runtime.runtime.progress import without_progress
from wgpu_runtime.runtime.record import Recording, Signature, aliases_of, record
from wgpu_runtime.runtime.rehearsal import (
    can_rehearse,
    lasting,
    private_steps,
    rehearsal,
    set_inputs_of,
)
from wgpu_runtime.runtime.replay import Replayed, Replayer, replay_log
from wgpu_runtime.runtime.run import Run
from wgpu_runtime.runtime.scope import Scope
from wgpu_runtime.runtime.storage import ModelStorage, drop_activations, forget_inputs, latest_run
from wgpu_runtime.runtime.weights import Weights, weight_bytes
from wgpu_runtime.runtime.worker import Worker
