"""Calls in which one argument is of the wrong kind. They may succeed, or raise a `wr.Error`.

They work on things of their own, since nothing says what such a call leaves in them.
"""

import ast
import contextlib
import functools
import re
import types

import numpy as np
from samples import WIDTH, mlp_proto

import wgpu_runtime as wr
from fuzzing.array_steps import scale_kernel
from fuzzing.world import step

STEPS = {}
#: The errors of protocols: `len` of a scalar, a call's arity, and an array's own `bool` and `==`.
_PROTOCOL = re.compile(
    r"has no length|positional argument|missing a required argument"
    r"|The truth value of an|Cannot compare structured"
)

#: Each line is a valid call. `t` is a tensor, and the other names are those of `_Things`.
_CALLS = """
wr.tensor(array, device)
wr.TensorFloat((2, 2), [1, 2, 3, 4, 5], 1, device=device)
wr.TensorInt(3)
wr.TensorInt.zeros((2,), device=device)
wr.Tensor(t.data, (2,))
wr.BufferTensorData(4, "f4", device)
wr.ArrayTensorData(4, "f4")
wr.ArrayTensorData(array, 1, 2, False)
t.data.reserve(100)
t.data.upload(array, 2, 1)
t.data.download((2,))
t.data.schedule_async_download(2)
host.data.reserve(100)
host.data.upload(array, 2, 1)
t.shallow_reshape((-1,))
t.prepare_cache_for_access(True)
t.__getitem__(0)
t.__setitem__(0, 1.0)
t.__setitem__((0, 1), 1.0)
host.__getitem__(0)
host.__setitem__(0, 1.0)
t.flat.__getitem__(0)
t.flat.__setitem__(0, 1.0)
t.to_device(device)
wr.TensorAllocator(device, 4096)
allocator.alloc((2,), "f4", "gpu", "layer_output", data=None)
allocator.release(t)
allocator.move_to_device(t, host.data, False)
allocator.waive_ownership(t)
allocator.reset(True)
wr.load(model_bytes)
wr.Worker(model, backend="gpu", device=device, precision="float32", allocator=allocator)
wr.Worker(model, host_fallback=True, optimize=True)
wr.plan(model, {"x": (2, WIDTH)}, "baseline", "float32")
wr.quantize(model, "int8")
wr.compare(model, inputs, tolerance=0.1, device=device, optimize=True)
model(array)
worker.run(inputs, ["y"])
worker.run(dict(x=array))
worker.execute(inputs)
worker.set_input("x", array)
worker.peek_output("y")
worker.take_output("y")
worker.steps(inputs)
worker.stream([inputs], 2)
worker.trace(inputs, ["y"])
trace.alive_at(0)
wr.ModelStorage(allocator)
storage.prepare_storage(model, {"x": (2, WIDTH)}, backend="gpu", device=device)
storage.set_input("x", t)
storage.prepare_layer(layer)
storage.execute(layer)
storage.gather_inputs(layer)
storage.dispose_after_layer(layer)
storage.peek_constants(layer.name)
storage.allocate_tensor((2,), "f4", "gpu")
storage.allocate_tensor_and_store("a", (2,), "f4", "gpu")
storage.store("a", t)
storage.get_tensor("y")
storage.take_tensor_ownership("y")
storage.dispose_tensor(t)
wr.InferenceSession(model_bytes, None, None, None)
session.run(["y"], inputs)
wr.kernel("@compute @workgroup_size(1) fn main() {}", "main")
scale(x=t, y=wr.zeros(64), factor=2.0, threads=64)
scale(x=t, y=wr.zeros(64), factor=2.0, workgroups=(1, 1))
wr.compile(wr.abs, t)
wr.compile(wr.add)(t, t)
wr.op("Relu", t)
wr.op("Softmax", t, axis=1)
wr.from_wgpu(wr.to_wgpu(t), (2,), "f4", offset=0, device=device)
wr.from_image(np.ones((4, 4, 3), "u1"), (3, 3), crop=2, resample="bilinear", channels="RGB")
wr.from_image(t, layout="NCHW", scale=1.0, mean=0.5, std=0.5, dtype="f4", device=device)
wr.to_image(t, (2, 2), into="array", channels="L", layout="NCHW", mean=0.5, std=0.5)
wr.asarray(array, dtype="f4", device=device, copy=True)
wr.astype(t, "i4")
wr.full((2,), 1.0, "f4", device=device)
wr.zeros_like(t, "f4")
wr.arange(0, 4, 1, dtype="f4")
wr.linspace(0, 1, 4)
wr.eye(2, 3, k=1)
wr.tril(t, 1)
wr.add(t, 1.0)
wr.where(t > 0, t, 1.0)
wr.clip(t, 0.0, 1.0)
wr.exp(t)
wr.reshape(t, (-1,))
wr.expand_dims(t, 0)
wr.permute_dims(t, (1, 0))
wr.moveaxis(t, 0, 1)
wr.broadcast_to(t, (2, 2, WIDTH))
wr.concat([t, t], axis=0)
wr.stack([t, t], axis=0)
wr.flip(t, 0)
wr.roll(t, 1, 0)
wr.tile(t, (1, 2))
wr.repeat(t, 2, axis=0)
wr.take(t, [0], axis=0)
wr.matmul(t, array.T)
wr.tensordot(t, t, axes=2)
wr.sort(t, axis=0, descending=False)
wr.searchsorted(t[0], t[1], side="left")
wr.sum(t, axis=0, dtype="f4", keepdims=False)
wr.var(t, axis=0, correction=1)
wr.argmax(t, axis=0)
wr.cumulative_sum(t, axis=0)
wr.diff(t, n=1, axis=0, prepend=t)
wr.result_type(t, "f4")
wr.can_cast("f4", "f8")
wr.finfo("f4")
wr.isdtype("f4", "numeric")
""".strip().splitlines()

_JUNK = """
None True -1 0 2**31 2**40 2**70 -2**70 1.5 float("nan") 1j "" "text" b"bytes" ... object() int
() [] {} set() [None] [[1],[2,3]] ["a"] (-1,-1) (2**40,2**40) (1,)*70 [1.5] {"x":None} {1:2}
slice(0,1,0) slice("a") iter([1]) range(3) np.ones((2,2)) np.ones(0) np.array(["a"]) np.array(None)
np.array([1j]) np.array([True]) np.int8(3) np.dtype("U3") np.zeros(2,"i4,f4") t host disposed
model device allocator
"""


class _Things(dict):
    """The names in a call, each made when it is first used."""

    def __init__(self, device):
        array = np.ones((2, WIDTH), np.float32)
        super().__init__(wr=wr, np=np, WIDTH=WIDTH, device=device, array=array, inputs={"x": array})

    def __missing__(self, name):
        makers = {
            "t": lambda: wr.tensor(self["array"]),
            "host": lambda: wr.Tensor(wr.ArrayTensorData(2 * WIDTH), (2, WIDTH)),
            "disposed": self._disposed,
            "allocator": lambda: wr.TensorAllocator(self["device"], 1 << 24),
            "model_bytes": _model_bytes,
            "model": lambda: wr.load(_model_bytes()),
            "worker": self._worker,
            "storage": lambda: self["worker"].storage,
            "layer": lambda: self["storage"].layers[0],
            "trace": lambda: self["worker"].trace(self["inputs"]),
            "session": lambda: wr.InferenceSession(_model_bytes()),
            "scale": scale_kernel,
        }
        return self.setdefault(name, makers[name]())

    def _disposed(self):
        with wr.tensor([1.0]) as tensor:
            return tensor

    def _worker(self):
        worker = wr.Worker(self["model"])
        worker.execute(self["inputs"])
        return worker


@functools.cache
def _model_bytes():
    return mlp_proto().SerializeToString()


def _spoiled(world):
    call = ast.parse(world.pick(_CALLS), mode="eval").body
    calls = [
        each for each in ast.walk(call) if isinstance(each, ast.Call) and each is not call.func
    ]
    spoiled = world.pick([each for each in calls if ast.unparse(each.func) != "np.ones"])
    junk = ast.parse(world.pick(_JUNK.split()), mode="eval").body
    at = world.random.randrange(len(spoiled.args) + len(spoiled.keywords))
    if at < len(spoiled.args):
        spoiled.args[at] = junk
    else:
        spoiled.keywords[at - len(spoiled.args)].value = junk
    return ast.unparse(call)


def misuse(text):
    things = _Things(wr.default_device())
    try:
        with contextlib.suppress(wr.Error):
            result = eval(text, {}, things)
            if isinstance(result, types.GeneratorType):
                list(result)
    except (TypeError, ValueError) as error:
        if not _PROTOCOL.search(str(error)):
            raise


@step(STEPS, 6)
def wrong_argument(world):
    world.note(f"  {(text := _spoiled(world))}")
    misuse(text)
