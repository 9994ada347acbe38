import concurrent.futures
import warnings

import numpy as np
import pytest
from conftest import open_device
from graphs import assert_same, build, check, floats, ints, node, noise, oracle, run
from samples import WIDTH, lookup, mlp, mlp_output, mlp_tensors

import wgpu_runtime as wr

X = noise(5, WIDTH)


@pytest.fixture(params=["gpu", "cpu"])
def worker(request, software_device):
    with wr.Worker(mlp(), backend=request.param, device=software_device) as worker:
        yield worker


def test_shapes_may_change_between_runs(worker):
    for rows in (5, 1, 70, 0, 5):
        assert_same(worker.run({"x": noise(rows, WIDTH)})["y"], mlp_output(noise(rows, WIDTH)))


def test_any_tensor_of_the_graph_can_be_an_output(worker):
    results = worker.run({"x": X}, outputs=["hidden", "product", "bias", "x"])
    assert list(results) == ["hidden", "product", "bias", "x"]
    expected = {**mlp_tensors(X), "bias": noise(64), "x": X}
    for name, array in results.items():
        assert_same(array, expected[name])
        assert array.flags.writeable and not np.shares_memory(array, X)
    assert worker.stats.dispatches <= 2
    assert_same(worker.run({}, outputs=["bias"])["bias"], noise(64))
    with pytest.raises(wr.InputError, match="Did you mean 'hidden'"):
        worker.run({"x": X}, outputs=["hiden"])


def test_a_peeked_output_lasts_until_the_next_execution_and_may_be_its_input(worker):
    worker.execute({"x": X})
    peeked = worker.peek_output()
    alias = peeked.shallow_reshape(-1)
    worker.execute({"x": peeked})
    assert_same(worker.peek_output("y").numpy(), mlp_output(mlp_output(X)))
    with pytest.raises(wr.TensorDisposedError, match=r"'y'.*next execution"):
        peeked.numpy()
    if worker.stats.dispatches:
        with pytest.raises(wr.TensorDisposedError, match="next execution"):
            alias.numpy()


def test_a_taken_output_outlives_later_runs_and_the_worker(worker):
    worker.set_input("x", array := X.copy())
    array[:] = 0
    worker.execute()
    taken = worker.take_output()
    worker.run({"x": -X})
    worker.execute()
    assert_same(worker.peek_output().numpy(), mlp_output(X))
    worker.dispose()
    worker.dispose()
    assert_same(taken.numpy(), mlp_output(X))
    with pytest.raises(wr.TensorDisposedError, match=r"Worker\.dispose"):
        worker.run({"x": X})


def test_a_tensor_input_is_borrowed_with_its_pending_writes(worker, software_device):
    given, expected = wr.tensor(X, software_device), X.copy()
    worker.set_input("x", given)
    given[0, 0] = expected[0, 0] = 3
    worker.execute()
    assert_same(worker.peek_output().numpy(), mlp_output(expected))
    given.clear_cache()
    np.testing.assert_array_equal(given.numpy(), expected)
    given.dispose()
    with pytest.raises(wr.TensorDisposedError):
        worker.execute()


def test_steps_run_one_layer_at_a_time(worker):
    expected, seen = mlp_tensors(X), []
    for layer in worker.steps({"x": X}):
        seen += layer.sources
        if layer.outputs[0] in expected:
            assert_same(
                worker.storage.peek_tensor(layer.outputs[0]).numpy(), expected[layer.outputs[0]]
            )
    assert seen == [layer.name for layer in mlp().layers]
    assert_same(worker.peek_output().numpy(), expected["y"])


def test_a_user_sees_a_convolutions_result_in_onnx_layout(device):
    x, w = noise(1, 4, 5, 6), noise(8, 4, 1, 1)
    proto = build(
        [node("Conv", "x w", "c"), node("Softmax", "c", "y")], {"x": x}, constants={"w": w}
    )
    worker = wr.Worker(wr.load(proto), device=device)
    next(steps := worker.steps({"x": x}))
    assert_same(
        worker.storage.peek_tensor("c").numpy(), np.einsum("nchw,oc->nohw", x, w[..., 0, 0])
    )
    list(steps)
    assert_same(worker.peek_output().numpy(), oracle(proto, {"x": x})[0])


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x.astype(">f4"),
        lambda x: x.astype(np.float64),
        lambda x: np.frombuffer(x.tobytes(), np.float32).reshape(x.shape),
        np.ndarray.tolist,
    ],
)
def test_untidy_arrays_give_the_same_result(form):
    worker = wr.Worker(mlp())
    np.testing.assert_array_equal(worker.run({"x": form(X)})["y"], worker.run(X)["y"])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, r"input 'x' is missing.*takes 'x' float32\(rows, 32\)"),
        ({"xx": X}, "no input 'xx'. Did you mean 'x'"),
        ({"x": X, "bias": X}, "'bias' is a weight"),
        ({"x": X.T}, r"'x' has shape \(32, 5\), but the model takes \(rows, 32\)"),
        ({"x": X[0]}, r"try x\[None\]"),
        ({"x": X.astype(np.int32)}, "'x' has the type int32.*astype"),
        ({"x": [[1.0], [1.0, 2.0]]}, "'x' is not an array"),
        ({"x": None}, "'x' has the type object"),
        (None, "must be a dict"),
    ],
)
def test_bad_inputs_are_named_with_a_remedy(worker, inputs, message):
    with pytest.raises(wr.InputError, match=message):
        worker.run(inputs)
    assert_same(worker.run({"x": X})["y"], mlp_output(X))


def test_more_bad_inputs():
    declared = {"a": (np.int32, ("n", 3, 4, 5)), "b": (np.int32, ("n", None, 1, 1))}
    worker = wr.Worker(wr.load(build([node("Add", "a b", "y", name="plus")], declared)))
    a, b = np.ones((2, 3, 4, 5), np.int64), np.ones((2, 3, 1, 1), np.uint8)
    assert worker.run({"a": a, "b": b})["y"].dtype == np.int32
    for inputs, message in [
        ({"a": a.transpose(0, 2, 3, 1), "b": b}, r"channels look last.*\(0, 3, 1, 2\)"),
        ({"a": a, "b": b[:1]}, "dimension 'n' is 1 in the input 'b', but 2 in 'a'"),
        ({"a": a << 40, "b": b}, "'a' holds 1099511627776"),
        ({"a": a, "b": b[:, :2]}, r"'plus' \(Add\).*int32\[2, 2, 1, 1\].*do not broadcast"),
        ({"a": wr.tensor(a), "b": b}, "is a int64 tensor"),
        ({"a": wr.tensor(a.astype("i4"), open_device()), "b": b}, "another device"),
    ]:
        with pytest.raises(wr.InputError, match=message):
            worker.run(inputs)


@pytest.mark.parametrize("option", [{"backend": "cuda"}, {"precision": "int3"}, {"device": "gpu"}])
def test_bad_options_are_named(option):
    with pytest.raises(wr.InputError, match=next(iter(option))):
        wr.Worker(mlp(), **option)


def with_string_layer():
    nodes = [
        node("Neg", "x", "a"),
        node("Cast", "a", "text", to=8, name="write"),
        node("Cast", "text", "b", to=1, name="parse"),
        node("Mul", "b a", "y"),
    ]
    return wr.load(build(nodes, {"x": (np.float32, ("n",))}))


def test_the_host_fallback_is_declared_and_warned_of_once(software_device):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        worker = wr.Worker(with_string_layer(), device=software_device)
        for x in (floats(1, 2), floats(3, 4), floats(5)):
            np.testing.assert_array_equal(worker.run({"x": x})["y"], x * x)
    assert [(w.filename, "'write'" in str(w.message)) for w in caught] == [(__file__, True)]
    assert [(layer.name, layer.op_type) for layer in worker.host_layers] == [
        ("write", "Cast"),
        ("parse", "Cast"),
    ]
    assert "string" in worker.host_layers[1].reason and worker.stats.dispatches == 2
    with pytest.raises(wr.UnsupportedError, match=r"(?s)'write'.*'parse'.*host_fallback=True"):
        wr.Worker(with_string_layer(), host_fallback=False)


@pytest.mark.parametrize("backend", ["gpu", "cpu"])
def test_all_unsupported_operators_are_listed_at_once(backend):
    nodes = [node("Frob", "x", "a", domain="acme"), node("Twiddle", "a", "y", name="second")]
    with pytest.raises(wr.UnsupportedError, match=r"(?s)acme\.Frob.*Twiddle \('second'\).*Export"):
        wr.Worker(wr.load(build(nodes, {"x": X})), backend=backend)


def test_the_cpu_backend_reports_no_gpu_work():
    worker = wr.Worker(mlp(), backend="cpu")
    worker.execute({"x": X})
    assert not worker.peek_output().data.on_gpu and len(worker.host_layers) == len(mlp().layers)
    assert worker.stats.dispatches == worker.stats.total_bytes == 0


def test_a_shape_input_is_part_of_the_plans_key(device):
    inputs = {"x": (np.float32, ()), "shape": (np.int64, (2,))}
    worker = wr.Worker(wr.load(build([node("Expand", "x shape", "y")], inputs)), device=device)
    for shape in (ints(2, 3), wr.tensor(ints(3, 2), device), ints(2, 3)):
        result = worker.run({"x": np.float32(7), "shape": shape})["y"]
        np.testing.assert_array_equal(result, np.full(np.asarray(shape), 7, "f4"), strict=True)


def test_a_shape_that_derives_from_data_is_computed_on_the_device_and_read_back(device):
    nodes = [
        node("Neg", "x", "negated"),
        node("Add", "sizes sizes", "shape"),
        node("Reshape", "negated shape", "shaped"),
        node("Shape", "shaped", "dims"),
        node("Transpose", "shaped", "y"),
    ]
    proto = build(nodes, {"x": noise(24), "sizes": ints(0, 0)}, "y dims")
    worker = wr.Worker(wr.load(proto), device=device, host_fallback=False)
    for sizes in (ints(2, 3), ints(1, 6), ints(2, 3)):
        results = worker.run({"x": noise(24), "sizes": sizes})
        np.testing.assert_array_equal(results["y"], -noise(24).reshape(2 * sizes).T)
        np.testing.assert_array_equal(results["dims"], 2 * sizes)
        assert worker.stats.dispatches == 3


def test_outputs_may_be_inputs_constants_or_each_others_views(device):
    nodes = [node("Identity", "x", "same"), node("Flatten", "w", "flat"), node("Neg", "same", "y")]
    inputs = {"x": X, "unused": X}
    proto = build(nodes, inputs, "y same x w flat", {"w": noise(2, 3, 4)})
    for optimize in (True, False):
        check(proto, inputs, device, optimize=optimize)
    assert len(run(proto, {"x": X}, device)) == 5


def test_an_index_out_of_range_raises_at_every_kind_of_read(software_device):
    worker = wr.Worker(lookup(), device=software_device)
    follower = wr.Worker(
        wr.load(build([node("Neg", "x", "y")], {"x": floats(0)})), device=software_device
    )
    raises = pytest.raises(wr.InputError, match=r"'embedding'.*out of range")
    for bad in (3, -4, 2**32, -(2**32)):
        with raises:
            worker.run({"ids": [0, bad]})
    worker.execute({"ids": [3]})
    with raises:
        worker.peek_output().numpy()
    taken = worker.take_output()
    np.testing.assert_array_equal(worker.run({"ids": [-1, 0]})["y"], [60, 20])
    for read in (
        taken.numpy,
        taken.deep_copy().numpy,
        taken[:1].numpy,
        lambda: follower.run(taken),
    ):
        with raises:
            read()
    assert follower.run(floats(1))["y"] == -1
    taken.data.upload([5], 1)
    assert taken.numpy() == 5


@pytest.mark.parametrize("shared", [True, False])
def test_eight_threads_each_get_their_own_result(software_device, shared):
    model = mlp()
    common = wr.Worker(model, device=software_device)

    def work(seed):
        worker = common if shared else wr.Worker(model, device=software_device)
        for rows in range(5, 15):
            x = noise(rows, WIDTH, seed=seed)
            assert_same(worker.run({"x": x})["y"], mlp_output(x))

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


def test_outputs_may_be_a_generator_and_stream_needs_an_iterable():
    inputs = {"x": noise(2)}
    worker = wr.Worker(wr.load(build([node("Relu", "x", "y")], inputs)))
    assert list(worker.run(inputs, (name for name in "y"))) == ["y"]
    with pytest.raises(wr.InputError, match="iterable"):
        worker.stream(3)


@pytest.mark.parametrize("backend", ["gpu", "cpu"])
@pytest.mark.parametrize("by_steps", [False, True])
@pytest.mark.parametrize("written", ["y", "z", "same", "x"])
def test_a_write_to_a_peeked_output_stays_there(software_device, backend, by_steps, written):
    nodes = [node("Neg", "x", "y"), node("Identity", "y", "z"), node("Identity", "x", "same")]
    x, expected = noise(4), {"y": -noise(4), "z": -noise(4), "same": noise(4), "x": noise(4)}
    model = wr.load(build(nodes, {"x": x}, "y z same x"))
    with (
        wr.Worker(model, backend=backend, device=software_device) as worker,
        wr.tensor(x, software_device) as given,
    ):
        list(worker.steps(given)) if by_steps else worker.execute(given)
        peeked = worker.peek_output(written)
        peeked.data.upload(np.zeros(4), 4)
        assert worker.peek_output(written) is peeked
        for name, values in (expected | {written: 0 * x}).items():
            assert np.array_equal(worker.peek_output(name).numpy(), values)
        assert np.array_equal(given.numpy(), x)


def test_names_that_are_no_strings(software_device):
    with wr.Worker(mlp(), device=software_device) as worker:
        storage = worker.storage
        for call in (storage.get_tensor, worker.peek_output, lambda x: worker.set_input(x, 1)):
            with pytest.raises(wr.InputError):
                call(["y"])
