"""A key-value cache that is fed back from step to step."""

import numpy as np
import pytest
from graphs import assert_same, build, node, noise, oracle
from samples import mlp

import wgpu_runtime as wr


def decoder():
    heads = {"q_num_heads": 4, "kv_num_heads": 2}
    nodes = [
        node("MatMul", "x w", "kv"),
        node("RotaryEmbedding", "x cos sin positions", "q", num_heads=4),
        node("RotaryEmbedding", "kv cos sin positions", "k", num_heads=2),
        node("Attention", "q k kv _ key value", "y new_key new_value", is_causal=1, **heads),
    ]
    cache = np.float32, (1, 2, "past", 8)
    inputs = {"x": (np.float32, (1, "n", 32)), "positions": (np.int64, (1, "n"))}
    weights = {"w": noise(32, 16) / 6, "cos": noise(40, 4), "sin": noise(40, 4, seed=1)}
    return build(
        nodes, {**inputs, "key": cache, "value": cache}, "y new_key new_value", weights, 23
    )


def test_a_growing_cache_gives_one_long_run_and_compiles_nothing_new(device):
    proto, x, positions = decoder(), noise(1, 40, 32), np.arange(40)[None]
    cache = dict.fromkeys(("key", "value"), np.zeros((1, 2, 0, 8), np.float32))
    expected = oracle(proto, {"x": x, "positions": positions, **cache})[0]
    results, pipelines = [], []
    with wr.Worker(wr.load(proto), device=device, host_fallback=False) as worker:
        for span in (slice(0, 5), *(slice(i, i + 1) for i in range(5, 40))):
            worker.execute({"x": x[:, span], "positions": positions[:, span], **cache})
            cache = {name: worker.take_output(f"new_{name}") for name in cache}
            assert all(tensor.data.on_gpu for tensor in cache.values())
            results.append(worker.peek_output("y").numpy())
            pipelines.append(device._gpu.pipelines.pipelines_created)
    assert_same(np.concatenate(results, axis=1), expected)
    assert pipelines[-1] == pipelines[2]


def test_a_fault_travels_with_the_cache_and_is_merged_once(device):
    x, cache = noise(1, 1, 32), dict.fromkeys(("key", "value"), noise(1, 2, 3, 8))
    with wr.Worker(wr.load(decoder()), device=device) as worker:

        def step(position, cache):
            worker.execute({"x": x, "positions": np.array([[position]]), **cache})
            return {name: worker.take_output(f"new_{name}") for name in cache}

        good = step(3, cache)
        bad = step(99, good)
        before = device._gpu.dispatches
        later = step(5, bad)
        assert device._gpu.dispatches - before == worker.stats.dispatches + 1
        for tensor in (*good.values(), *step(4, good).values()):
            tensor.numpy()
        for tensor in (*bad.values(), *later.values()):
            with pytest.raises(wr.InputError, match="position is out of range"):
                tensor.numpy()


def test_a_worker_does_not_keep_the_inputs_of_run_alive(fresh_device):
    with wr.Worker(mlp(), device=fresh_device) as worker:
        worker.run(wr.tensor(noise(2, 32), fresh_device))
        assert fresh_device.live_tensors() == []
