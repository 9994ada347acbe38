"""Weights in files of their own, and what may happen to those files."""

import os
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import assert_same, build, node, noise
from onnx import helper, numpy_helper
from platforms import WINDOWS, needs_links
from processes import script

import wgpu_runtime as wr
from wgpu_runtime.compiler import folding

W, X = noise(40, 64), noise(40, 64, seed=1)


def external(name, shape=W.shape, element=1, location="w.bin", **entries):
    tensor = onnx.TensorProto(name=name, dims=shape, data_type=element, data_location=1)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def sparse(values, indices, shape):
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), shape)


def branch(nodes, **weights):
    graph = helper.make_graph(nodes, "branch", [], [onnx.ValueInfoProto(name="r")])
    graph.MergeFrom(onnx.GraphProto(**weights))
    return graph


def with_weight(place, tensor):
    """y = x + w, where `tensor`, named w, is kept in this place of the model."""
    constant, add = node("Constant", "", "w", value=tensor), node("Add", "x w", "y")
    if place.startswith("subgraph"):
        own = {"initializer": [tensor]} if place == "subgraph" else {}
        then = branch([*[constant] * (not own), node("Add", "x w", "r")], **own)
        other = branch([node("Neg", "x", "r")])
        choice = node("If", "yes", "y", then_branch=then, else_branch=other)
        return build([choice], {"x": X}, constants={"yes": True})
    if place == "function":
        proto = build([node("F", "x", "y", domain="local")], {"x": X})
        imports = [helper.make_opsetid("", 21)]
        proto.functions.append(
            helper.make_function("local", "F", ["x"], ["y"], [constant, add], imports)
        )
        return proto
    proto = build([constant, add] if place == "Constant" else [add], {"x": X})
    if place == "initializer":
        proto.graph.initializer.append(tensor)
    elif place == "sparse":
        flat = onnx.TensorProto()
        flat.CopyFrom(tensor)
        flat.dims[:] = [np.prod(tensor.dims)]
        proto.graph.sparse_initializer.append(sparse(flat, range(W.size), W.shape))
    return proto


def saved(folder, proto, data=W):
    (folder / "w.bin").write_bytes(data.tobytes())
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "m.onnx"


def result(model, backend="cpu"):
    return wr.Worker(model, backend=backend).run({"x": X})["y"]


PLACES = ["initializer", "Constant", "sparse", "subgraph", "subgraph Constant", "function"]


@pytest.mark.parametrize("place", PLACES)
def test_a_weight_is_read_and_checked_wherever_it_is(tmp_path, place):
    assert_same(result(wr.load(saved(tmp_path, with_weight(place, external("w"))))), X + W)
    short = numpy_helper.from_array(W, "w")
    short.raw_data = short.raw_data[:-4]
    (tmp_path / "folder").mkdir()
    odd = {"NUL": "outside|a pipe|cannot be read", "a" * 999: "is missing|cannot be read"}
    if not WINDOWS:
        os.mkfifo(tmp_path / "pipe")
        os.symlink("loop", tmp_path / "loop")
        odd = {"pipe": "a pipe", "loop": "cannot be read", "a" * 999: "cannot be read"}
    for tensor, cause in [
        (short, "does not match its shape"),
        (external("w", length=8), r"8 bytes, and needs 10,240"),
        (external("w", offset="one"), "does not match"),
        (external("w", element=99), "type 99 is unknown"),
        (external("w", element=8), "strings cannot"),
        (external("w", offset=4), "too short"),
        (external("w", offset=-4), "too short"),
        (external("w", shape=(1 << 30, 1 << 30)), "too short"),
        (external("w", location="other.bin"), "is missing"),
        (external("w", location="../w.bin"), "outside the model's folder"),
        (external("w", location="C:\\w.bin"), "outside the model's folder"),
        *((external("w", location=bad), f"({why})") for bad, why in odd.items()),
        (external("w", location="folder"), "a folder"),
        (external("w", location=""), "a folder"),
        (external("w", location="a\0"), "cannot be read"),
    ]:
        with pytest.raises(wr.ModelError, match=rf"(?s)(?=.*'w(__1)?').*{cause}"):
            wr.load(saved(tmp_path, with_weight(place, tensor)))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.float8_e4m3fn, np.complex64])
def test_external_data_of_packed_and_rare_types(tmp_path, dtype):
    values = (np.arange(9001) % 7).astype(dtype)
    stored = numpy_helper.from_array(values, "w")
    proto = build([], {}, "w")
    proto.graph.initializer.append(external("w", values.shape, stored.data_type))
    path = saved(tmp_path, proto, np.frombuffer(stored.raw_data, np.uint8))
    np.testing.assert_array_equal(wr.Worker(wr.load(path), backend="cpu").run({})["w"], values)
    stored.raw_data += bytes(values.itemsize)
    proto.graph.initializer[0].CopyFrom(stored)
    with pytest.raises(wr.ModelError, match="does not match its shape"):
        wr.load(proto)


@needs_links
def test_the_hub_cache_with_its_hashed_blobs(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (folder := tmp_path / "snapshots/0a1b/onnx").mkdir(parents=True)
    saved(blobs, with_weight("initializer", external("w")))
    for name, blob in (("m.onnx", "5e1f"), ("w.bin", "c0de")):
        (blobs / name).rename(blobs / blob)
        os.symlink(f"../../../blobs/{blob}", folder / name)
    with (folder / "m.onnx").open("rb") as file:
        for source in (folder / "m.onnx", file):
            assert_same(result(wr.load(source)), X + W)


def hub_snapshot(cache, shared):
    """A repository in a Hugging Face cache. The files named in `shared` lie in the shared store."""
    (blobs := cache / "models--owner--name/blobs").mkdir(parents=True)
    (folder := blobs.parent / "snapshots/0a1b/onnx").mkdir(parents=True)
    saved(blobs, with_weight("initializer", external("w")))
    for name, blob in (("m.onnx", "5e1f"), ("w.bin", "c0de")):
        (blobs / name).rename(blobs / blob)
        os.symlink(f"../../../blobs/{blob}", folder / name)
        if name in shared:
            (cache / "blobs" / blob[:2]).mkdir(parents=True)
            (blobs / blob).rename(cache / "blobs" / blob[:2] / blob)
            os.symlink(f"../../blobs/{blob[:2]}/{blob}", blobs / blob)
    return folder


@pytest.mark.parametrize("shared", ["m.onnx", "w.bin", "m.onnx w.bin"])
@needs_links
def test_the_hub_cache_with_its_shared_store(tmp_path, shared):
    assert_same(result(wr.load(hub_snapshot(tmp_path, shared) / "m.onnx")), X + W)


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("blobs/c0de", "private.bin"),
        ("snapshots/0a1b/onnx/w.bin", "private.bin"),
        ("snapshots/0a1b/onnx/w.bin", "blobs/c0/c0de"),
    ],
)
@needs_links
def test_any_other_link_in_the_hub_cache_is_refused(tmp_path, link, target):
    folder = hub_snapshot(tmp_path, "m.onnx w.bin")
    W.tofile(tmp_path / "private.bin")
    (path := tmp_path / "models--owner--name" / link).unlink()
    path.symlink_to(tmp_path / target)
    with pytest.raises(wr.ModelError, match="outside the model's folder"):
        wr.load(folder / "m.onnx")


@pytest.mark.parametrize("data", [W[:1], -W], ids=["truncated", "overwritten"])
def test_a_file_that_changes_under_a_model_is_an_error_and_no_other_weights(tmp_path, data):
    path = saved(tmp_path, with_weight("initializer", external("w")))
    os.utime(tmp_path / "w.bin", (0, 0))
    unread, model = wr.load(path), wr.load(path)
    workers = [wr.Worker(model, backend=backend) for backend in ("gpu", "cpu")]
    (tmp_path / "w.bin").write_bytes(data.tobytes())
    for worker in workers:
        assert_same(worker.run({"x": X})["y"], X + W)
    for use in (result, lambda x: result(x, "gpu"), lambda x: x.save(tmp_path / "copy.onnx")):
        with pytest.raises(wr.ModelError, match=r"w\.bin has changed.*'w'"):
            use(unread)


def test_a_model_outlives_the_removal_or_replacement_of_its_files(tmp_path):
    model = wr.load(saved(tmp_path, with_weight("initializer", external("w"))))
    wr.Worker(model, takeover_weights=True).dispose()
    for file in list(tmp_path.iterdir()):
        # Wine, like old versions of Windows, keeps the name of a deleted file while that is open.
        (file.rename(f"{file}.old") if WINDOWS else file).unlink()
    saved(tmp_path, with_weight("initializer", external("w")), -W)
    assert_same(result(model), X + W)


@pytest.mark.skipif(WINDOWS, reason="it counts the entries of /dev/fd")
def test_a_file_for_each_weight_needs_few_descriptors(tmp_path):
    proto = build([node("Sum", "x " + " ".join(f"w{i}" for i in range(100)), "y")], {"x": X})
    for index in range(100):
        proto.graph.initializer.append(external(f"w{index}", location=f"w{index}"))
        (tmp_path / f"w{index}").write_bytes(W.tobytes())
    before = len(os.listdir("/dev/fd"))
    unread = wr.load(path := saved(tmp_path, proto))
    assert len(os.listdir("/dev/fd")) <= before + 16
    assert_same(result(wr.load(path)), X + 100 * W)
    (tmp_path / "w99").unlink()
    with pytest.raises(wr.ModelError, match="'w99' cannot be read"):
        result(unread)


def test_a_model_over_4_gib_loads_and_runs_without_being_read_whole(tmp_path):
    """Each of 80 outputs has a table of its own. The file is sparse but for its last row."""
    shape, count = (16384, 1024), 80
    nbytes, row = 4 * np.prod(shape), noise(1024)
    nodes = [node("Gather", f"w{i} ids", f"y{i}") for i in range(count)]
    proto = build(nodes, {"ids": (np.int64, (2,))}, f"y{count - 1}")
    proto.graph.initializer.extend(
        external(f"w{i}", shape, offset=i * nbytes) for i in range(count)
    )
    path = saved(tmp_path, proto)
    with (tmp_path / "w.bin").open("wb") as file:
        file.seek(count * nbytes - row.nbytes)
        file.write(row.tobytes())
    script(f"""
        import tracemalloc
        import numpy as np
        import wgpu_runtime as wr
        from graphs import noise

        wr.default_device()
        tracemalloc.start()
        model = wr.load({str(path)!r})
        assert wr.plan(model).weight_bytes == {nbytes}
        assert tracemalloc.get_traced_memory()[1] < {nbytes} / 2
        rows = wr.Worker(model, backend="gpu").run({{"ids": [0, -1]}})["y79"]
        assert np.array_equal(rows, [np.zeros(1024), noise(1024)])
        held, peak = tracemalloc.get_traced_memory()
        assert held < {nbytes} / 2 and peak < 3 * {nbytes}
    """)


def test_a_weight_that_the_device_cannot_hold_is_refused_unread(tmp_path, hardware_device):
    proto = build([node("Gather", "w ids", "y")], {"ids": (np.int64, (2,))})
    proto.graph.initializer.append(external("w", (1 << 20, 1024)))
    path = saved(tmp_path, proto)
    os.truncate(tmp_path / "w.bin", 4 << 30)
    model = wr.load(path)
    os.truncate(tmp_path / "w.bin", 0)  # Now a read would be another error.
    with pytest.raises(wr.OutOfMemoryError, match=r"'w'.*4,294,967,296 bytes.*268,435,456"):
        wr.Worker(model, device=hardware_device)


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        ([1, 5], [[0, 7, 0], [0, 0, 8]]),
        ([[0, 1], [1, 2]], [[0, 7, 0], [0, 0, 8]]),
        *((bad, None) for bad in ([1, 6], [-1, 0], [[0, 3], [1, 0]], [1], [[0], [1]], [0.0, 1.0])),
    ],
)
def test_sparse_weights(indices, expected):
    weight = sparse(numpy_helper.from_array(np.float32([7, 8]), "w"), indices, (2, 3))
    proto = build([node("Constant", "", "y", sparse_value=weight)], {})
    if expected is None:
        with pytest.raises(wr.ModelError, match=r"sparse weight 'y'.*does not fit"):
            wr.load(proto)
    else:
        assert wr.Worker(wr.load(proto), backend="cpu").run({})["y"].tolist() == expected


def test_an_attribute_may_be_external_within_the_limit(tmp_path):
    def filled(shape):
        fill = node("ConstantOfShape", "shape", "y", value=external("value", shape))
        return saved(tmp_path, build([fill], {}, constants={"shape": [2]}))

    worker = wr.Worker(wr.load(filled((1,))), backend="cpu")
    assert worker.run({})["y"].tolist() == [W[0, 0]] * 2
    path = filled((1 << 30,))
    os.truncate(tmp_path / "w.bin", 4 << 30)
    with pytest.raises(wr.UnsupportedError, match=r"4,294,967,\d+ bytes.*2,147,483,647"):
        wr.load(path)


def test_folded_weights_do_not_pile_up_on_the_host(tmp_path, monkeypatch):
    monkeypatch.setattr(folding, "_MAX_WAITING_BYTES", 1 << 20)
    table, count = noise(512, 512), 32
    nodes = [node("Transpose", f"w{i}", f"t{i}") for i in range(count)]
    nodes += [node("Gather", f"t{i} ids", f"y{i}") for i in range(count)]
    proto = build(nodes, {"ids": (np.int64, ())}, " ".join(f"y{i}" for i in range(count)))
    proto.graph.initializer.extend(external(f"w{i}", table.shape) for i in range(count))
    path = saved(tmp_path, proto, table)
    wr.Worker(wr.load(path)).dispose()  # Imports take memory too.
    tracemalloc.start()
    worker = wr.Worker(wr.load(path))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < count * table.nbytes / 4
    np.testing.assert_array_equal(list(worker.run(7).values()), [table[:, 7]] * count)
