"""A key-value cache that is fed back from step to step."""

import numpy as np
from graphs import assert_same, build, node, noise, oracle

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
