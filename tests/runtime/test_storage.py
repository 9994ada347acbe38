import numpy as np
import onnx
import pytest
from graphs import assert_same, build, node, noise
from samples import WIDTH, mlp, mlp_output, mlp_proto, mlp_tensors

import wgpu_runtime as wr
from wgpu_runtime.graph import model_data

X = noise(40, WIDTH)


def prepared(device, shapes=None, **options):
    storage = wr.ModelStorage(wr.TensorAllocator(device))
    storage.prepare_storage(mlp(), shapes, **options)
    return storage


def loop(storage, inside=lambda layer: None, dispose=True):
    storage.dispose_on_execute()
    for layer in storage.layers:
        storage.prepare_layer(layer)
        storage.execute(layer)
        inside(layer)
        if dispose:
            storage.dispose_after_layer(layer)
        storage.allocator.post_layer_cleanup()


@pytest.mark.parametrize("shapes", [None, {"x": X.shape}, {"x": (3, WIDTH)}])
@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"backend": "cpu"}])
def test_a_users_loop_gives_the_workers_results(software_device, shapes, options):
    storage, given = prepared(software_device, shapes, **options), wr.tensor(X, software_device)
    storage.set_input("x", given)
    expected = wr.Worker(mlp(), device=software_device, **options).run({"x": X})["y"]
    for _ in range(2):
        loop(storage)
        np.testing.assert_array_equal(storage.peek_tensor("y").numpy(), expected)
    assert_same(expected, mlp_output(X))
    storage.dispose()
    np.testing.assert_array_equal(given.numpy(), X)


def test_given_shapes_the_loop_runs_in_its_planned_places(fresh_device):
    storage = prepared(fresh_device, {"x": X.shape})
    storage.set_input("x", wr.tensor(X, fresh_device))
    before = storage.allocator.stats
    loop(storage)
    assert storage.allocator.stats == before
    assert before.activation_bytes == wr.plan(mlp(), {"x": X.shape}).peak_bytes


def test_a_loop_that_strays_from_the_plan_loses_nothing(software_device):
    storage, kept = prepared(software_device, {"x": X.shape}, optimize=False), {}
    storage.set_input("x", X)

    def keep(layer):
        kept[layer.outputs[0]] = storage.get_tensor(layer.outputs[0])
        storage.allocate_tensor(kept[layer.outputs[0]].shape, np.float32, "gpu")[...] = 7

    loop(storage, keep, dispose=False)
    for name, expected in mlp_tensors(X).items():
        assert_same(kept[name].numpy(), expected)


def test_tensors_die_after_their_last_reader_and_say_so(software_device):
    storage, seen = prepared(software_device, optimize=False), {}
    storage.set_input("x", X)
    loop(storage, lambda layer: seen.update({layer.name: storage.gather_inputs(layer)}))
    for use in (seen["second"][0].numpy, lambda: storage.get_tensor("hidden")):
        with pytest.raises(wr.TensorDisposedError, match=r"'hidden'.*last reader.*'second'"):
            use()
    output = storage.peek_tensor("y")
    storage.dispose_on_execute()
    with pytest.raises(wr.TensorDisposedError, match=r"'y'.*dispose_on_execute"):
        output.numpy()
    assert storage.allocator.stats.activation_bytes == 0


def test_inputs_come_in_order_and_weights_in_their_own_layout(software_device):
    storage = prepared(software_device, optimize=False)
    storage.set_input("x", given := wr.tensor(X, software_device))
    x, w = storage.gather_inputs(storage.layers[0])
    (constant,) = storage.peek_constants("first")
    assert x is given and storage.peek_constants("relu") == []
    for weight in (w, constant):
        np.testing.assert_array_equal(weight.numpy(), noise(WIDTH, 64) / 8)
    with pytest.raises(wr.InputError, match="read-only"):
        constant[0, 0] = 1
    with pytest.raises(wr.InputError, match="Did you mean 'first'"):
        storage.peek_constants("frist")


@pytest.mark.parametrize("backend", ["gpu", "cpu"])
def test_a_user_can_compute_a_layer_and_change_a_tensor(software_device, backend):
    storage = prepared(software_device, {"x": X.shape}, optimize=False)
    storage.set_input("x", X)
    storage.dispose_on_execute()
    for layer in storage.layers:
        storage.prepare_layer(layer)
        if layer.op_type == "Softmax":
            (source,) = storage.gather_inputs(layer)
            storage.allocate_tensor_and_store(layer.outputs[0], source.shape, "f4", backend)[
                ...
            ] = 2
            storage.get_tensor("soft")[0, 0] = 5
        else:
            storage.execute(layer)
        storage.dispose_after_layer(layer)
    expected = X + 2
    expected[0, 0] += 3
    assert_same(storage.get_tensor("y").numpy(), expected)


def test_storing_releases_what_the_name_was_bound_to(software_device):
    storage = prepared(software_device)
    first = storage.allocate_tensor_and_store("mine", 4, np.float32, "gpu")
    second = storage.allocate_tensor(4, np.int32, "cpu")
    storage.store("mine", second)
    storage.store("mine", second)
    storage.store(storage.layers[-1], second)
    with pytest.raises(wr.TensorDisposedError, match="another tensor"):
        first.numpy()
    assert storage.get_tensor("mine") is second and storage.get_tensor("y").data is second.data
    storage.dispose_tensor(second)
    with pytest.raises(wr.TensorDisposedError, match="dispose_tensor"):
        storage.get_tensor("mine")
    assert storage.get_tensor("y").numpy().shape == (4,)


@pytest.mark.parametrize("shapes", [None, {"x": X.shape}])
def test_a_taken_tensor_outlives_later_runs_and_the_storage(software_device, shapes):
    storage = prepared(software_device, shapes)
    storage.set_input("x", X)
    loop(storage)
    taken = storage.take_tensor_ownership("y")
    with pytest.raises(wr.TensorDisposedError, match="take_tensor_ownership"):
        storage.peek_tensor("y")
    storage.set_input("x", storage.take_tensor_ownership("x")[::-1])
    loop(storage)
    assert_same(storage.peek_tensor("y").numpy(), mlp_output(X[::-1]))
    storage.dispose()
    storage.allocator.dispose()
    assert_same(taken.numpy(), mlp_output(X))


def test_misuse_is_explained(software_device):
    storage = wr.ModelStorage()
    with pytest.raises(wr.InputError, match="prepare_storage"):
        storage.get_tensor("y")
    storage = prepared(software_device)
    for call, message in [
        (lambda: storage.execute(storage.layers[0]), "'x' is missing"),
        (lambda: storage.execute(mlp().layers[0]), r"storage\.layers"),
        (lambda: storage.get_tensor("y"), "not been computed"),
        (lambda: storage.get_tensor("sum"), "optimize=False"),
        (lambda: storage.prepare_storage(mlp(), {"x": (1, 2)}), "has shape"),
    ]:
        with pytest.raises(wr.InputError, match=message):
            call()
    storage.dispose()
    with pytest.raises(wr.TensorDisposedError, match="dispose"):
        storage.set_input("x", X)


def test_after_a_takeover_the_file_is_read_again_or_its_absence_explained(tmp_path):
    onnx.save(mlp_proto(), path := tmp_path / "model.onnx")
    for source, change in ((path, None), (mlp_proto(), "no file"), (path, "has changed")):
        model = wr.load(source)
        worker = wr.Worker(model, takeover_weights=True)
        assert "w1" not in model_data(model).weights._arrays
        assert_same(worker.run({"x": X})["y"], mlp_output(X))
        if change is None:
            assert_same(wr.Worker(model, backend="cpu").run({"x": X})["y"], mlp_output(X))
            continue
        path.write_bytes(path.read_bytes() + b"\x32\x01!")
        with pytest.raises(wr.ModelError, match=f"takeover_weights.*{change}"):
            wr.Worker(model, backend="cpu")


def test_a_host_view_outlives_the_pooled_tensor_under_it():
    x = np.arange(4, dtype=np.float32)
    nodes = [node("Relu", "x", "a"), node("Transpose", "a", "y")]
    with wr.ModelStorage() as storage:
        storage.prepare_storage(wr.load(build(nodes, {"x": x})), backend="cpu")
        storage.allocate_tensor_and_store("a", 4, "float32", "cpu").data.upload(x, 4)
        storage.execute(storage.layers[1])
        storage.dispose_after_layer(storage.layers[1])
        storage.allocate_tensor(4, "float32", "cpu").data.upload(-x, 4)
        np.testing.assert_array_equal(storage.get_tensor("y").numpy(), x)
