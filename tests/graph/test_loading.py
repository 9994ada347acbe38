import gzip
import io
import json
import os
import pickle
import shutil
import struct
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import assert_same, build, check, floats, node, noise, run
from onnx import helper
from platforms import WINDOWS, needs_links, pipe_at
from samples import WIDTH, mlp_output, mlp_proto

import wgpu_runtime as wr
from wgpu_runtime.graph.model import model_data

X = noise(5, WIDTH)


def assert_is_the_mlp(source):
    assert_same(wr.Worker(wr.load(source)).run({"x": X})["y"], mlp_output(X))


def save_external(folder, location="weights.bin"):
    folder.mkdir(exist_ok=True)
    onnx.save(mlp_proto(), folder / "m.onnx", save_as_external_data=True, location="weights.bin")
    proto = onnx.load(folder / "m.onnx", load_external_data=False)
    for entry in (entry for t in proto.graph.initializer for entry in t.external_data):
        entry.value = location if entry.key == "location" else entry.value
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "m.onnx"


def test_a_model_is_the_plain_graph_and_immutable():
    proto = mlp_proto()
    before, model = proto.SerializeToString(), wr.load(proto)
    assert proto.SerializeToString() == before
    (x,) = model.inputs
    assert (x, x.name, x.dtype, x.shape, model.outputs) == ("x", "x", "f4", ("rows", 32), ("y",))
    layer = model.layers[1]
    assert (layer.name, layer.op_type) == ("bias", "Add")
    assert (layer.inputs, layer.outputs) == (("product", "bias"), ("sum",))
    for target, field in ((model, "layers"), (layer, "name")):
        with pytest.raises(AttributeError):
            setattr(target, field, None)


def test_every_kind_of_source_loads(tmp_path, monkeypatch):
    content, path = mlp_proto().SerializeToString(), tmp_path / "mödel one.JSON"
    path.write_bytes(content)
    monkeypatch.setenv("USERPROFILE" if WINDOWS else "HOME", str(tmp_path))
    with path.open("rb") as file:
        for source in (path, str(path), f"~/{path.name}", content, io.BytesIO(content), file):
            assert_is_the_mlp(source)


@needs_links
def test_external_data_loads_also_through_the_links_of_a_hub_cache(tmp_path):
    assert_is_the_mlp(save_external(tmp_path / "blobs"))
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "weights.bin"):
        os.symlink(f"../blobs/{name}", snapshot / name)
    assert_is_the_mlp(snapshot / "m.onnx")


@needs_links
def test_bad_external_data_is_explained(tmp_path):
    path = save_external(tmp_path / "a")
    with pytest.raises(wr.ModelError, match="Pass the model's path"):
        wr.load(path.read_bytes())
    data = tmp_path / "a/weights.bin"
    for index, location in enumerate(["../a/weights.bin", str(data), "link.bin"]):
        outside = save_external(tmp_path / str(index), location)
        os.symlink(data, outside.with_name("link.bin"))
        with pytest.raises(wr.ModelError, match="outside the model's folder"):
            wr.load(outside)
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(wr.ModelError, match=r"too short.*'w2'"):
        wr.load(path)
    data.unlink()
    with pytest.raises(wr.ModelError, match=r"weights\.bin.*missing"):
        wr.load(path)


def test_untidy_graphs_run():
    proto = mlp_proto()
    graph = proto.graph
    nodes = list(graph.node)[::-1]
    graph.ClearField("node")
    graph.node.extend(nodes)
    for index, each in enumerate(graph.node):
        each.name = "twin" * (index % 2)
    graph.input.append(helper.make_tensor_value_info("bias", 1, [64]))
    graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    graph.value_info.append(helper.make_tensor_value_info("hidden", 7, [9, 9, 9]))
    graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, [1]))
    model = wr.load(proto)
    assert model.inputs == ("x",) and model.inputs[0].shape == (None, WIDTH)
    assert len({layer.name for layer in model.layers}) == len(nodes)
    assert_is_the_mlp(proto)


def test_constant_nodes_and_local_functions_run():
    body = [node("Constant", "", "two", value_float=2.0), node("Mul", "a two", "b")]
    double = helper.make_function(
        "mine", "Double", ["a"], ["b"], body, [helper.make_opsetid("", 21)]
    )
    nodes = [
        node("Constant", "", "shape", value_ints=[-1, 1]),
        node("Double", "x", "twice", domain="mine"),
        node("Reshape", "twice shape", "y"),
    ]
    proto = build(nodes, {"x": X})
    proto.functions.append(double)
    for optimize in (True, False):
        check(proto, {"x": X}, optimize=optimize)


def test_a_long_chain_needs_no_recursion():
    nodes = [node("Neg", f"c{i}", f"c{i + 1}") for i in range(1500)] + [
        node("Add", "x c1500", "t0")
    ]
    nodes += [node("Neg", f"t{i}", f"t{i + 1}") for i in range(1501)]
    proto = build(nodes, {"x": floats(1)}, "t1501", {"c0": np.full(2000, 2, "f4")})
    np.testing.assert_array_equal(run(proto, {"x": floats(1)})[0], np.full(2000, -3))


def torch_checkpoint():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02}.")
    return buffer.getvalue()


def safetensors():
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(4)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (mlp_proto().SerializeToString()[:999], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html></html>", "HTML page"),
        (torch_checkpoint(), "PyTorch"),
        (safetensors(), "safetensors"),
        (None, "(No such file|not found|cannot find)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_named_with_its_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(wr.ModelError, match=rf"model\.onnx.*{cause}"):
        wr.load(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([node("Add", "x y", "a"), node("Neg", "a", "y")], "cycle"),
        ([node("Add", "x ghost", "y")], "'ghost', which is undefined"),
        ([node("Neg", "x", "z")], "output 'y'.*undefined"),
        ([node("Neg", "x", "y"), node("Abs", "x", "y")], "'y' is defined twice"),
        ([node("Add", "x", "y", name="lonely")], "'lonely'.*not valid"),
        ([node("Transpose", "x", "y", perm="abc")], "not valid"),
    ],
)
def test_a_broken_graph_is_explained(nodes, cause):
    with pytest.raises(wr.ModelError, match=cause):
        wr.load(build(nodes, {"x": X}))


def test_an_ort_file_is_named_with_its_remedy(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(mlp_proto().SerializeToString(), options)
    with pytest.raises(wr.ModelError, match=r"\.ort format.*Load the \.onnx"):
        wr.load(tmp_path / "model.ort")


@pytest.mark.parametrize(
    ("address", "repo_type", "revision"),
    [
        ("owner/name", "model", None),
        ("models/owner/name@v1", "model", "v1"),
        ("owner/name@refs/pr/1", "model", "refs/pr/1"),
        ("datasets/owner/name@a%2Fb", "dataset", "a/b"),
    ],
)
def test_hub_addresses(tmp_path, monkeypatch, address, repo_type, revision):
    remote, local, asked = save_external(tmp_path / "remote"), tmp_path / "local", []
    local.mkdir()

    def download(repository, file, **options):
        asked.append((repository, os.path.dirname(file), options))
        return shutil.copy(remote.with_name(os.path.basename(file)), local)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_is_the_mlp(f"hf://{address}/onnx/{remote.name}")
    assert asked == [("owner/name", "onnx", {"repo_type": repo_type, "revision": revision})] * 2


def test_other_things_that_cannot_load():
    proto = mlp_proto()
    proto.graph.initializer[0].dims[0] += 1
    with pytest.raises(wr.ModelError, match=r"'w1'.*does not match its shape"):
        wr.load(proto)
    with pytest.raises(wr.UnsupportedError, match="opset 999"):
        wr.load(build([node("Neg", "x", "y")], {"x": X}, opset=999))
    for source, remedy in (
        (42, "Pass a path"),
        ("hf://owner", "OWNER/NAME"),
        ("hf://models/owner/name", "OWNER/NAME"),
        ("hf://buckets/owner/name/m.onnx", "OWNER/NAME"),
        (io.StringIO("a"), "rb"),
    ):
        with pytest.raises(wr.ModelError, match=remedy):
            wr.load(source)


def test_a_path_that_is_no_plain_file_is_refused_without_blocking(tmp_path):
    for path, cause in [
        (pipe_at(tmp_path / "pipe"), "a pipe"),
        (tmp_path, "a folder"),
        ("", "a folder"),
        ("a\0", "null"),
    ]:
        with pytest.raises(wr.ModelError, match=cause):
            wr.load(path)


@pytest.mark.parametrize(
    ("head", "cause"),
    [(b"\x08", "8,589,934,592 bytes.*at most 2,147,483,647"), (safetensors(), "safetensors")],
    ids=["unknown", "safetensors"],
)
def test_a_file_too_long_for_protobuf_is_not_read(tmp_path, head, cause):
    (path := tmp_path / "model.onnx").write_bytes(head)
    os.truncate(path, 8 << 30)
    with pytest.raises(wr.ModelError, match=cause):
        wr.load(path)


def test_every_truncation_is_refused():
    content = build([node("Add", "x w", "y")], {"x": X}, constants={"w": X[0]}).SerializeToString()
    for length in range(len(content)):
        with pytest.raises(wr.ModelError, match=r"empty|truncated"):
            wr.load(content[:length])


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_nothing_is_unpickled(tmp_path, protocol):
    (path := tmp_path / "model.pt").write_bytes(pickle.dumps(Trap(tmp_path / "sprung"), protocol))
    for read in (wr.load, wr.Trace.load):
        with pytest.raises(wr.Error):
            read(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_stream_that_is_not_its_whole_file_is_not_read_again(tmp_path):
    (path := tmp_path / "model.gz").write_bytes(gzip.compress(mlp_proto().SerializeToString()))
    with gzip.open(path) as file:
        model = wr.load(file)
    wr.Worker(model, takeover_weights=True).dispose()
    with pytest.raises(wr.ModelError, match="no file to read again"):
        wr.Worker(model, backend="cpu")


def branch(*nodes, output="r"):
    return helper.make_graph(nodes, "branch", [], [onnx.ValueInfoProto(name=output)])


def choice(then):
    other = branch(node("Abs", "x", "r"))
    nodes = [node("If", "go", "y", then_branch=then, else_branch=other)]
    return build(nodes, {"x": X, "go": np.array(True)})


def function(*nodes, inputs="a", outputs="b", opset=21, **options):
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("mine", 1)]
    return helper.make_function(
        "mine", "F", inputs.split(), outputs.split(), nodes, imports, **options
    )


def calling(body, inputs="x", outputs="y", **attributes):
    proto = build([node("F", inputs, outputs, domain="mine", **attributes)], {"x": X}, outputs)
    proto.functions.append(body)
    return proto


def test_names_that_are_not_utf8_are_spelled_out(tmp_path):
    then = branch(node("F", "@@x", "@@r", domain="mine", name="@@call"), output="@@r")
    other = branch(node("Add", "@@x @@w", "r"))
    nodes = [node("If", "go", "@@y", then_branch=then, else_branch=other, name="@@if")]
    inputs = {"@@x": (np.float32, ("@@rows", WIDTH)), "go": np.array(True)}
    proto = build(nodes, inputs, "@@y", {"@@w": X})
    proto.functions.append(function(node("Neg", "@@a", "b"), inputs="@@a"))
    content = proto.SerializeToString().replace(b"@@", b"\xb5\xff")
    given = onnx.ModelProto.FromString(content)
    for model in map(wr.load, (content, given)):
        assert model.inputs[0].shape == (r"\xb5\xffrows", WIDTH)
        worker = wr.Worker(model)
        for go, expected in ((True, -X), (False, 2 * X)):
            assert_same(worker.run({r"\xb5\xffx": X, "go": go})[r"\xb5\xffy"], expected)
    assert given.SerializeToString() == content
    worker.trace({r"\xb5\xffx": X, "go": True}).save(tmp_path / "trace.html")


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([node("Add", "x r", "a"), node("Neg", "a", "r")], "cycle"),
        ([node("Add", "x ghost", "r")], "'ghost.*which is undefined"),
        ([node("Neg", "x", "z")], "undefined"),
        ([node("Neg", "x", "r"), node("Abs", "x", "r")], "defined twice"),
        ([node("Add", "x", "r")], "not valid"),
        ([node("Constant", "", "r")], "must have one value"),
        ([node("Constant", "", "r", value_int="one")], "must have one value"),
        ([node("Constant", "", "r", value_strings=[1, 2])], "must have one value"),
        ([node("Cast", "x", "r", to=999)], "999"),
        ([node("Loop", "x x", "r", other=branch(output="x"))], "no subgraph"),
        ([node("Conv", "x", "r", body=branch(output="x"))], "Conv.*not valid"),
        ([node("Scan", "x", "r", body=branch(output="x"), num_scan_inputs="one")], "wrong type"),
        ([node("Scan", "x", "r", body=branch(output="x"), scan_input_axes=0.5)], "wrong type"),
    ],
)
@pytest.mark.parametrize("place", ["subgraph", "function"])
def test_a_fault_within_a_subgraph_or_function_is_explained(place, nodes, cause):
    if place == "subgraph":
        proto = choice(branch(*nodes))
    else:
        proto = calling(function(*nodes, inputs="x", outputs="r"))
    with pytest.raises(wr.ModelError, match=cause):
        wr.Worker(wr.load(proto), backend="cpu")


def test_an_untidy_subgraph_runs():
    then = branch(node("Softmax", "a", "r"), node("Neg", "x", "a"))
    then.value_info.append(helper.make_tensor_value_info("a", 7, [9]))
    then.output[0].CopyFrom(helper.make_tensor_value_info("r", 1, [1, 2, 3]))
    powers = np.exp(-X)
    (y,) = run(choice(then), {"x": X, "go": True})
    assert_same(y, powers / powers.sum(1, keepdims=True))


def test_a_function_has_defaults_and_may_return_its_input():
    leaky = node("LeakyRelu", "a", "b")
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=1)
    default = [helper.make_attribute("slope", 0.5)]
    body = function(leaky, outputs="b a b", attribute_protos=default)
    for slope, given in ((0.5, {}), (2.0, {"slope": 2.0})):
        y, same, again = run(calling(body, outputs="y same again", **given), {"x": X})
        assert_same(y, np.where(X < 0, slope * X, X))
        np.testing.assert_array_equal([same, again], [X, y])


def test_a_call_that_does_not_fit_its_function():
    with pytest.raises(wr.ModelError, match="more inputs or outputs than the function 'F'"):
        wr.load(calling(function(node("Neg", "a", "b")), inputs="x x"))
    with pytest.raises(wr.UnsupportedError, match=r"opset 11 and its model 21.*Softmax changed"):
        wr.load(calling(function(node("Softmax", "a", "b"), opset=11)))


def test_inputs_that_cannot_be_told_apart():
    proto = mlp_proto()
    proto.graph.input.append(proto.graph.input[0])
    with pytest.raises(wr.ModelError, match="the input 'x' twice"):
        wr.load(proto)


def test_types_survive_a_node_whose_shapes_onnx_objects_to():
    """PyTorch exports STFT with a signal of rank 2."""
    nodes = [node("STFT", "x step _ length", "spectrum"), node("Neg", "spectrum", "y")]
    types = model_data(wr.load(build(nodes, {"x": X}, constants={"step": 4, "length": 8}))).types
    assert types["y"].dtype == np.float32
