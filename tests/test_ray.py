import os
import re

import numpy as np
import pytest
from graphs import assert_same, build, node, noise
from local_ray import on_local_ray
from processes import ROOT
from samples import MINILM, WIDTH, lookup, mlp, mlp_output, mlp_proto, mlp_tensors

import wgpu_runtime as wr
from wgpu_runtime.ray import Predictor

X = noise(7, WIDTH)

pytestmark = pytest.mark.usefixtures("no_tensor_leaks")


def objects(rows):
    return np.fromiter(rows, object, len(rows))


class Witness(Predictor):
    """Also says which worker ran each row."""

    def __call__(self, batch):
        assert self._worker.host_layers == []
        rows = len(batch["id"])
        place = f"{os.getpid()} {id(self._worker)}"
        return super().__call__(batch) | {"worker": [place] * rows, "rows": [rows] * rows}


def check_on_ray():
    import ray

    x = noise(23, WIDTH)
    items = [{"id": index, "features": row.tolist()} for index, row in enumerate(x)]
    rows = (
        ray.data.from_items(items, override_num_blocks=4)
        .map_batches(
            Witness,
            fn_constructor_args=[mlp()],
            fn_constructor_kwargs={"inputs": {"x": "features"}, "backend": "gpu"},
            batch_size=4,
            compute=ray.data.ActorPoolStrategy(size=2),
        )
        .take_all()
    )
    rows.sort(key=lambda row: row["id"])
    assert [row["id"] for row in rows] == list(range(23))
    assert_same(np.stack([row["y"] for row in rows]), mlp_output(x))
    workers = {row["worker"] for row in rows}
    processes = {int(worker.split()[0]) for worker in workers}
    assert len(workers) == len(processes) <= 2 and os.getpid() not in processes
    assert min(row["rows"] for row in rows) < 4

    # Through the object store, whose memory the weights then share.
    assert_same(wr.Worker(ray.get(ray.put(mlp()))).run(x)["y"], mlp_output(x))
    with pytest.raises(wr.InputError, match="no column 'x'"):
        ray.get(ray.remote(lambda model: Predictor(model)({"id": [1]})).remote(mlp()))


def test_on_a_local_ray_instance():
    """One test, since starting Ray takes most of its time."""
    wr.load(MINILM)  # Into the cache.
    (example,) = re.findall(
        r"```py\n(.*?)```", (ROOT / "docs/ecosystem.md").read_text("utf-8"), re.DOTALL
    )
    on_local_ray("import test_ray; test_ray.check_on_ray()", example)


def test_columns_are_mapped_and_kept():
    batch = {"id": np.arange(7), "features": X, "text": objects("abcdefg")}
    result = Predictor(mlp_proto(), inputs={"x": "features"})(batch)
    assert list(result) == ["id", "text", "y"] and result["text"] is batch["text"]
    assert_same(result["y"], mlp_output(X))
    options = {"outputs": {"hidden": "embedding"}, "keep": ["features"]}
    result = Predictor(mlp(), inputs={"x": "features"}, **options)(batch)
    assert list(result) == ["features", "embedding"]
    assert_same(result["embedding"], mlp_tensors(X)["hidden"])


@pytest.mark.parametrize("rows", [0, 1, 3, 7])
@pytest.mark.parametrize("size", [1, 3, "rows"])
def test_any_batch_fits_a_model_of_any_batch_size(size, rows):
    proto = build([node("Softmax", "x", "y")], {"x": (np.float32, (size, WIDTH))})
    powers = np.exp(X[:rows])
    assert_same(Predictor(proto)({"x": X[:rows]})["y"], powers / powers.sum(1, keepdims=True))


def test_columns_of_lists_are_stacked():
    images = noise(2, 3, 4)
    proto = build([node("Neg", "x", "y")], {"x": (np.float32, ("rows", 3, 4))})
    for column in (objects(images), objects([objects(x) for x in images]), images.tolist()):
        assert_same(Predictor(proto)({"x": column})["y"], -images)


def test_a_compiled_function_takes_any_number_of_rows():
    function = wr.compile(lambda x: wr.sum(x, axis=1), X[:3])
    (result,) = Predictor(function)({"x": X}).values()
    assert_same(result, X.sum(1))


def test_options_reach_the_device_and_the_worker():
    predictor = Predictor(lookup(), limits="baseline", host_fallback=False)
    assert "baseline" in repr(predictor._worker.storage.allocator._given_device)
    assert predictor({"ids": np.array([2, 0])})["y"].tolist() == [60, 20]
    assert "the CPU" in repr(Predictor(lookup(), backend="cpu")._worker)


@pytest.mark.parametrize(
    "options, batch, message",
    [
        ({}, {"xs": X}, "no column 'x'. Did you mean 'xs'"),
        ({}, [X], "batch_format"),
        ({}, {"x": X, "y": X}, "already has a column 'y'"),
        ({}, {"x": X, "id": [1]}, "one length"),
        ({}, {"x": objects([X[0], X[0, :3]])}, "differ in shape"),
        ({}, {"x": objects([X[0], None])}, "missing values"),
        ({"keep": ["id"]}, {"x": X}, "no column 'id'"),
        ({"keep": "id"}, None, "list or dict of names"),
        ({"inputs": {"features": "x"}}, None, "no input 'features'"),
        ({"outputs": {"y": "a", "hidden": "a"}}, None, "distinct"),
        ({"outputs": ["bias"]}, {"x": X}, "cannot be a column"),
    ],
)
def test_mistakes_are_named(options, batch, message):
    with pytest.raises(wr.InputError, match=message):
        Predictor(mlp(), **options)(batch)
