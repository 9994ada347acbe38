import random
import sys

import onnxruntime
import pytest
from conftest import open_device
from graphs import assert_same
from huggingface_hub import hf_hub_download
from samples import MINILM, sentences

import wgpu_runtime as wr
from wgpu_runtime.runtime import latest_run

CONFIGURATIONS = {
    "default": {},
    "baseline": {"limits": "baseline"},
    "hardware kernels": {"kernels": "hardware"},
    **({"OpenGL": {"adapter": "OpenGL"}} if sys.platform == "linux" else {}),
}


@pytest.fixture(scope="module")
def model():
    return wr.load(MINILM)


@pytest.fixture(scope="module")
def reference():
    return onnxruntime.InferenceSession(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    )


@pytest.mark.parametrize("configuration", CONFIGURATIONS)
def test_it_matches_onnx_runtime_at_any_batch_and_length(model, reference, configuration):
    device = open_device(**CONFIGURATIONS[configuration])
    with wr.Worker(model, backend="gpu", device=device, host_fallback=False) as worker:
        for batch, length in ((1, 16), (3, 7), (1, 1)):
            inputs = sentences(batch, length)
            (expected,) = reference.run(None, inputs)
            assert_same(worker.run(inputs)["last_hidden_state"], expected, 1e-4)
        assert worker.host_layers == [] and worker.stats.dispatches <= 64


@pytest.mark.parametrize("options", [{"backend": "cpu"}, {"optimize": False}], ids=str)
def test_it_matches_on_the_cpu_and_unfused(model, reference, options):
    inputs = sentences(2, 5)
    result = wr.Worker(model, **options).run(inputs)["last_hidden_state"]
    assert_same(result, reference.run(None, inputs)[0], 1e-4)


def test_its_plan_is_under_the_live_set_bound(model):
    trace = wr.plan(model, dict.fromkeys(model.inputs, (1, 128)))
    assert trace.peak_bytes < 0.5 * 2.44 * 2**20


@pytest.mark.parametrize("kernels", ["software", "hardware"])
def test_after_three_lengths_fifty_others_build_at_most_five_pipelines(model, kernels):
    device = open_device(kernels=kernels)
    storage, seen = wr.ModelStorage(wr.TensorAllocator(device)), set()
    storage.prepare_storage(model)
    prepared = latest_run(storage).prepared

    def kernels_for(length):
        prepared._plan_ahead(dict.fromkeys(model.inputs, (1, length)))
        *_, bound = prepared.plans.plans.values()
        return {x.kernel for recording in bound.plan.recordings for x in recording.dispatches}

    seen.update(*map(kernels_for, (8, 64, 128)))
    others = set().union(*map(kernels_for, random.Random(0).sample(range(1, 257), 50)))
    assert len(others - seen) <= 5
