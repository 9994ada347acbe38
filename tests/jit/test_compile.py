import collections
import gc
import threading

import numpy as np
import onnx
import pytest
from array_checks import assert_equal
from graphs import build, check, floats, ints, node, noise, oracle

import wgpu_runtime as wr

# These tests count traces by appending to a list.
pytestmark = pytest.mark.filterwarnings("ignore:.* changes (calls|traces)")


def classifier(opset=21):
    weights = {"w": noise(64, 40), "b": noise(40)}
    nodes = [node("Gemm", "x w b", "logits"), node("Softmax", "logits", "y")]
    return build(nodes, {"x": ("f4", ["batch", 64])}, "y logits", weights, opset)


def diffuse(u):
    u[1:-1, 1:-1] += 0.2 * (
        u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
    )


def test_it_is_traced_once_fused_and_replayed(fresh_device):
    calls = []

    @wr.compile
    def function(x, y):
        """Its own words."""
        calls.append(x.shape)
        return wr.tanh(x * 2 + y) * wr.exp(-y)

    a, b = noise(3, 4), noise(4)
    x, y = wr.tensor(a, fresh_device), wr.tensor(b, fresh_device)
    function(x, y).numpy()
    before = fresh_device.stats
    assert_equal(function(x, y=y), np.tanh(a * 2 + b) * np.exp(-b))
    assert fresh_device.stats.dispatches == before.dispatches + 1
    assert fresh_device.stats.buffers_created == before.buffers_created
    assert calls == [(3, 4)] and function.__doc__ == "Its own words."
    assert len(fresh_device.live_tensors()) == 2


def test_other_shapes_types_and_arguments_are_traced_anew():
    scale = wr.compile(lambda x, factor: x * factor)
    for x in (ints(1, 2), floats(1, 2), floats(3)):
        for factor in (1, 1.0, True, 2, 0.0, -0.0):
            result = scale(x, factor).numpy()
            assert (result.dtype, result.tobytes()) == ((x * factor).dtype, (x * factor).tobytes())
    with pytest.raises(wr.InputError, match="cannot take a set"):
        scale(x, {1})


def test_arguments_and_results_keep_their_structure():
    Pair = collections.namedtuple("Pair", "low high")

    class Summary:
        @wr.compile
        def of(self, parts, *, options):
            joined = wr.concat(parts) + options["shift"]
            return {"range": Pair(joined.min(), joined.max()), "count": joined.size, "same": joined}

    result = Summary().of([floats(1), floats(5, 3)], options={"shift": np.float32(1)})
    assert (result["range"].low.item(), result["range"].high.item(), result["count"]) == (2, 6, 3)
    assert Summary.of.inputs == ("parts_0", "parts_1", "options_shift")
    assert Summary.of.outputs == ("range_low", "range_high", "same")


def test_results_are_independent_of_inputs_of_each_other_and_of_later_calls():
    function = wr.compile(lambda x, unused: (+x, +x, x + 1, wr.ones(2)))
    x = wr.tensor([1.0, 2.0])
    first = function(x, x)
    first[0][...], first[3][...] = 7, 7
    second = function(x + 1, x)
    assert [t.tolist() for t in (x, *first)] == [[1, 2], [7, 7], [1, 2], [2, 3], [7, 7]]
    assert [t.tolist() for t in second] == [[2, 3], [2, 3], [3, 4], [1, 1]]


def test_writes_to_an_argument_reach_the_caller(device):
    expected, array = noise(9, 12), noise(9, 12)
    tensor, compiled = wr.tensor(expected, device), wr.compile(diffuse)
    for _ in range(3):
        assert (diffuse(expected), compiled(tensor), compiled(array)) == (None, None, None)
    assert_equal(tensor, expected, sums=True)
    np.testing.assert_allclose(array, expected, atol=1e-5)
    assert wr.compile(lambda u: (diffuse(u), u)[1])(tensor) is tensor
    refused = (
        (lambda a, b: diffuse(a), tensor, tensor.reshape(-1)),
        (lambda a: (diffuse(a), a + tensor), tensor),
        (diffuse, array.astype(">f4")),
    )
    for function, *arguments in refused:
        with pytest.raises(wr.InputError, match="shares its data"):
            wr.compile(function)(*arguments)
    for change in (list.reverse, lambda pair: pair.__setitem__(0, pair[0] + 1)):
        with pytest.raises(wr.InputError, match="change a list"):
            wr.compile(lambda pair, change=change: change(pair))([tensor, array])


def test_a_stencil_step_is_one_formula_and_one_copy(fresh_device):
    worker = wr.Worker(wr.compile(diffuse, noise(9, 12)), device=fresh_device)
    worker.run(noise(9, 12))
    assert worker.stats.dispatches == 2


@pytest.mark.parametrize(
    "shapes", [((4, 5), (2, 5)), ((4, 5), (2, 1)), ((1, 1), (2, 5)), ((3, 4, 5), (2, 5))]
)
@pytest.mark.parametrize("mask", [[0, 1, 1, 0], [0, 1, 1, 1]])
def test_a_pad_under_a_mask_is_right_whether_or_not_it_is_an_assignment(device, shapes, mask):
    inputs = {"x": noise(*shapes[0]), "v": noise(*shapes[1])}
    constants = {"pads": ints(1, 0, 1, 0), "mask": np.array(mask, bool)[:, None]}
    nodes = [node("Pad", "v pads", "padded"), node("Where", "mask padded x", "y")]
    check(build(nodes, inputs, "y", constants), inputs, device)


def test_a_captured_tensor_is_a_weight_that_never_goes_stale(fresh_device):
    w, traces = wr.ones(2, device=fresh_device), []
    function = wr.compile(lambda x: (traces.append(1), x * w[::-1])[1])

    def written(index, value):
        w[index] = value
        w.upload_if_dirty()

    changes = (
        lambda: None,
        lambda: w.__iadd__(1),
        lambda: written(0, 5),
        lambda: w.__setitem__(1, 6),
        lambda: written(slice(1), 7),
        lambda: w.data.upload([8], 1),
    )
    for change in changes:
        change()
        for _ in range(2):
            result = function(floats(1, 10))
            assert result.device is fresh_device
            np.testing.assert_array_equal(result.numpy(), floats(1, 10) * w.numpy()[::-1])
    assert len(traces) == len(changes) and function.inputs == ("x",)


def test_a_variable_that_is_bound_anew_is_seen_as_in_a_notebook():
    cells = {"wr": wr, "rate": 2.0, "traces": []}
    source = """
def scaled(x): return x * rate
@wr.compile
def function(x):
    traces.append(1)
    return sum(scaled(x) + state["bias"] for _ in range(1))
state = {"bias": wr.zeros(1)}
"""
    changes = "rate = float('2')", "rate = 3.0", "state['bias'] = wr.ones(1)", "scaled = abs"
    results = []
    for cell in (source, *changes):
        exec(cell, cells)
        results.append(cells["function"](floats(5)).item())
    assert results == [10, 10, 15, 16, 6] and len(cells["traces"]) == 4
    cells["state"]["bias"].dispose()
    with pytest.raises(wr.TensorDisposedError):
        cells["function"](floats(5))


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("read", [float, np.abs, lambda w: w.flat[0], lambda w: w])
def test_a_tensor_whose_values_were_read_is_watched(read, on_host):
    w = wr.Tensor(wr.ArrayTensorData(floats(2)), ()) if on_host else wr.tensor(2.0)
    function = wr.compile(lambda x: x * read(w))
    assert function(floats(1)).item() == 2
    w += 2
    assert function(floats(1)).item() == 4


def test_attributes_items_and_helpers_are_watched_but_not_what_plays_no_part():
    cells = {"__name__": "notebook", "wr": wr, "RATE": 1.0, "traces": []}
    source = """
class Net:
    def __init__(self): self.w, self.sizes, self.calls = wr.ones(1), [1.0], 0
    def helper(self, x): return x * RATE
    def __call__(self, x):
        traces.append(wr.TensorFloat(3.0).item())
        return self.helper(x) * self.w * self.sizes[0]
net = Net()
function = wr.compile(lambda x, model: model(x))
"""
    changes = "net.calls += 1", "RATE = 2.0", "old = net.w; net.w = old * 3", "net.sizes[0] = 5.0"
    results = []
    for cell in (source, *changes, "traces.clear()"):
        exec(cell, cells)
        results.append((cells["function"](floats(1), cells["net"]).item(), len(cells["traces"])))
    assert results == [(1, 1), (1, 1), (2, 2), (6, 3), (30, 4), (30, 0)]


def test_many_traces_share_their_constants_and_keep_few_activations(fresh_device):
    table, x = noise(1 << 16), wr.zeros(1 << 16, device=fresh_device)
    function = wr.compile(lambda x, rate: wr.flip(x * table) * rate + table)
    with pytest.warns(UserWarning, match="traced anew in 32 calls"):
        for rate in range(40):
            function(x, rate)
    fresh_device.trim()
    assert fresh_device.stats.weight_bytes == table.nbytes
    assert fresh_device.stats.activation_bytes <= 10 * table.nbytes
    assert_equal(function(x, 30), table)


def test_it_is_a_model_that_runs_plans_and_saves_as_plain_onnx(tmp_path):
    def normalise(x):
        y = wr.zeros_like(x)
        y[:, ::2] = (x - x.mean(1, keepdims=True))[:, 1::2]
        return {"y": y, "best": wr.argmax(x, 1)}

    x = noise(3, 6)
    compiled, expected = wr.compile(normalise, x), normalise(wr.tensor(x))
    assert isinstance(compiled, wr.Model) and wr.plan(compiled).peak_bytes > 0
    worker = wr.Worker(compiled)
    compiled.save(tmp_path / "f.onnx")
    compiled(noise(1, 2))
    assert compiled.inputs[0].shape == (1, 2) and compiled.model_for(x).inputs[0].shape == (3, 6)
    onnx.checker.check_model(tmp_path / "f.onnx", full_check=True)
    for results in (oracle(onnx.load(tmp_path / "f.onnx"), {"x": x}), worker.run(x).values()):
        assert_equal(list(expected.values()), list(results), sums=True)
    assert not hasattr(wr.compile(normalise), "inputs")
    with pytest.raises(wr.InputError, match="no graph yet"):
        wr.Worker(wr.compile(normalise))


@pytest.mark.parametrize("opset", [9, 21, 23])
def test_a_model_is_called_at_once_or_becomes_part_of_the_graph(device, opset, tmp_path):
    proto, pixels = classifier(opset), noise(2, 8, 8, dtype="u1")
    model = wr.load(proto)

    def best(pixels):
        shares, _ = model(pixels.reshape(-1, 64) / 255)
        again, _ = model(x=wr.flip(pixels, 0).reshape(-1, 64) / 255)
        return wr.argsort(shares, descending=True)[:, :3], shares + again

    shares = oracle(proto, {"x": (pixels.reshape(-1, 64) / 255).astype("f4")})[0]
    expected = np.argsort(-shares)[:, :3], shares + shares[::-1]
    compiled = wr.compile(best)
    assert_equal(best(wr.tensor(pixels, device)), expected, sums=True)
    assert_equal(compiled(wr.tensor(pixels, device)), expected, sums=True)
    compiled.save(tmp_path / "f.onnx")
    assert_equal(compiled(pixels), oracle(onnx.load(tmp_path / "f.onnx"), {"pixels": pixels}), True)


def test_an_old_opset_keeps_its_meaning_inside():
    model = wr.load(build([node("Softmax", "x", "y", axis=1)], {"x": noise(1, 2, 2)}, opset=12))
    assert_equal(wr.compile(model)(wr.zeros((1, 2, 2))), np.full((1, 2, 2), 0.25, "f4"))


def test_what_onnx_would_convert_wrongly_is_refused():
    nodes = [node("Abs", "s", "scales"), node("Resize", "x scales", "y")]
    model = wr.load(build(nodes, {"x": noise(1, 1, 5)}, "y", {"s": floats(1, 1, 0.6)}, opset=10))
    with pytest.raises(wr.UnsupportedError, match="call it outside"):
        wr.compile(model)(noise(1, 1, 5))


def test_a_constant_shape_is_known_after_the_model():
    model = wr.load(build([node("Reshape", "x s", "y")], {"x": noise(6), "s": ints(1, 1)}))
    assert_equal(wr.compile(lambda x: model(x, [2, 3]).T)(noise(6)), noise(6).reshape(2, 3).T)


def test_traces_share_a_models_weights_and_free_them_when_dropped(fresh_device):
    model = wr.load(classifier())
    function = wr.compile(lambda x, model=model: model(x + 1))
    gc.disable()
    try:
        model(wr.zeros((1, 64), device=fresh_device))
        weight_bytes = fresh_device.stats.weight_bytes
        for batch in (1, 2, 3):
            function(wr.zeros((batch, 64), device=fresh_device))
        assert fresh_device.stats.weight_bytes == weight_bytes > 0
        del function, model
        assert fresh_device.stats.weight_bytes == 0
    finally:
        gc.enable()


def test_a_shape_that_depends_on_data_can_be_returned_but_not_asked_for():
    model = wr.load(build([node("NonZero", "x", "y")], {"x": ("f4", ["n"])}))
    function = wr.compile(lambda x: model(x - 1) * 10)
    assert [function(x).tolist() for x in (floats(1, 2, 3), floats(0, 1, 1))] == [[[10, 20]], [[0]]]
    for asks in (lambda x: model(x).shape, lambda x: x[x > 0][0]):
        with pytest.raises(wr.UnsupportedError, match="depends on data"):
            wr.compile(asks)(floats(1, 2))


def test_what_cannot_be_traced_is_refused_and_eager_work_goes_on():
    outside, kept = wr.zeros(2), []
    model = wr.load(classifier())
    cases = {
        "no values": [lambda x: x if x[0] > 0 else -x, np.exp, lambda x: x.numpy(), float],
        "from outside": [outside.__iadd__, lambda x: outside.reshape(-1).__setitem__(0, x[0])],
        "nothing to compile": [kept.append],
        "exists only there": [lambda x: x + kept[0]],
        "model takes": [model, lambda x: model(x, x)],
    }
    cases["no values"][-1] = lambda x: float(x[0])
    for message, functions in cases.items():
        for function in functions:
            with pytest.raises(wr.InputError, match=message):
                wr.compile(function)(floats(1, 2))
    with pytest.raises(wr.InputError, match="exists only there"):
        kept[0] + 1
    assert (outside + 1).tolist() == [1, 1]


def test_threads_trace_and_call_at_once():
    shared, results = wr.compile(lambda x: wr.compile(wr.square)(x) + 1), {}

    def work(n):
        results[n] = [(shared(wr.full(1 + n % 2, n)) - 1).tolist() for _ in range(10)]

    threads = [threading.Thread(target=work, args=(n,)) for n in range(8)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    assert results == {n: [[n * n] * (1 + n % 2)] * 10 for n in range(8)}
