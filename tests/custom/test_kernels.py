"""Users' compute shaders, run at once."""

import math
import pickle
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import open_device
from graphs import build, floats, ints, node
from hypothesis import example, given, settings
from hypothesis import strategies as st
from processes import NO_ADAPTER, ROOT, script

import wgpu_runtime as wr

pytestmark = pytest.mark.filterwarnings("ignore:This adapter's driver ends")

SCALE = """
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@group(0) @binding(2) var<uniform> factor: f32;
@compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < arrayLength(&y) { y[id.x] = x[id.x] * factor; }
}"""


def one_thread(declarations, body, result="f32"):
    return wr.kernel(f"""{declarations}
        @group(3) @binding(99) var<storage, read_write> y: array<{result}>;
        @compute @workgroup_size(1) fn main() {{ {body} }}""")


def reading(of, body, result="u32"):
    return one_thread(f"@group(0) @binding(0) var<storage> x: {of};", body, result)


def zeros(device, shape, dtype=np.float32):
    return wr.tensor(np.zeros(shape, dtype), device)


def ramp(device, count):
    return wr.tensor(np.arange(count, dtype=np.float32), device)


@given(count=st.integers(0, 300), factor=st.floats(-8, 8, width=32, allow_subnormal=False))
def test_a_kernel_scales(device, count, factor):
    x, y = ramp(device, count), zeros(device, count)
    wr.kernel(SCALE)(x=x, y=y, factor=factor, threads=x.size)
    np.testing.assert_array_equal(y.numpy(), x.numpy() * np.float32(factor))


def test_queued_calls_keep_their_own_uniforms(device):
    add = one_thread(
        "@group(0) @binding(0) var<uniform> a: array<vec4f, 200>;"
        "@group(0) @binding(1) var<uniform> b: f32;",
        "y[0] += a[199].w * b;",
    )
    y = zeros(device, 1)
    for step in range(100):
        add(a=np.full((200, 4), step), b=2, y=y, threads=1)
    assert y[0] == 9900


def test_declarations_are_found_however_they_are_written(device):
    kernel = wr.kernel(
        """
        diagnostic(off, derivative_uniformity);
        /* @group(0) @binding(0) var<storage> no: u32; /* nested */ @compute fn no() {} */
        // {{ not_jinja }} {% if %} é
        @binding ( FIRST + 7 )/**/@group(2u)
        var <storage ,read_write>größe : Pairs ;
        alias Pairs=array<vec2<u32>>; const FIRST = 0x10;
        @group(1) @binding(900) var<storage> call: array<u32,>;
        @group(0) @binding(0) var unused_texture: texture_2d<f32>;
        @group(0) @binding(1) var<storage, read_write> i: array<f32>;
        @group(0) @binding(2) var<uniform> local: f32;
        const SIZE = vec3(1 << 1, max(3, 2), 7 / 4); const_assert FIRST > 1;
        struct In { @builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) n: vec3u, }
        fn first(local: u32) -> u32 { for (var i = 0u; i < 1u; i++) { } return call[local]; }
        @workgroup_size(SIZE.x, SIZE[1], ~0u >> 31u,) @compute
        fn run(in: In, @builtin(local_invocation_index) local: u32,) {
            größe[(in.id.z * 3u + in.id.y) * 4u + in.id.x] = vec2(first(0u) + local, in.n.z);
        }
        @compute @workgroup_size(1) fn other() { let local = local; i[0] = local; }""",
        "run",
    )
    y = zeros(device, (2, 3, 4, 2), np.uint32)
    kernel(größe=y, call=[10], local="unused, so ignored", threads=(4, 3, 2))
    local = np.arange(3)[:, None] * 2 + np.arange(4) % 2
    np.testing.assert_array_equal(y.numpy()[..., 0], [10 + local] * 2)
    assert (y.numpy()[..., 1] == 2).all()
    other = wr.kernel(kernel._entry.module.source, "other")
    other(i=(z := zeros(device, 1)), local=3, workgroups=1)
    assert z[0] == 3


def test_uniforms_get_the_layout_of_wgsl(device):
    kernel = one_thread(
        """struct Inner { a: i32, @size(28) b: u32 }
        struct P { s: f32, v: vec3f, t: f32, m: mat2x3f, @align(32) items: array<Inner, 2>,
            w: vec2u }
        @group(0) @binding(0) var<uniform> p: P;""",
        """let mv = p.m * vec2f(1, 10);
        let all = array(p.s, p.v.z, p.t, mv.x, mv.y, mv.z, f32(p.items[1].a), f32(p.items[1].b),
            f32(p.w.y));
        for (var i = 0; i < 9; i++) { y[i] = all[i]; }""",
    )
    m, y = np.arange(6).reshape(3, 2), zeros(device, 9)
    items = [{"a": 0, "b": 0}, {"a": -5, "b": 6}]
    p = {"s": 1, "v": (0, 0, 2), "t": 3.5, "m": m, "items": items, "w": [True, 7]}
    if "OpenGL" in device.summary:
        with pytest.raises(wr.UnsupportedError, match="misread"):
            kernel(p=p, y=y, threads=1)
    else:
        kernel(p=p, y=y, threads=1)
        assert y.numpy().tolist() == [1, 2, 3.5, *(m @ [1, 10]), -5, 6, 7]
    for change, message in [
        ({"extra": 1}, "keys"),
        ({"s": 1e39}, "'p.s' holds 1e.39"),
        ({"s": "1"}, "numbers"),
        ({"s": None}, "numbers"),
        ({"s": y}, "holds a Tensor"),
        ({"v": 1}, r"shape \(3,\)"),
        ({"m": m.T}, r"shape \(3, 2\)"),
        ({"w": (-1, 0)}, "holds -1"),
        ({"w": (2**32, 0)}, "cannot represent"),
        ({"w": (2**70, 0)}, "'p.w'"),
        ({"w": (0.5, 0)}, "holds 0.5"),
        ({"items": items[:1]}, "list of 2"),
        ({"items": [items[0], {"a": 2**31, "b": 0}]}, r"p.items\[1\].a"),
    ]:
        with pytest.raises(wr.InputError, match=message):
            kernel(p=p | change, y=y, threads=1)


SIZES = st.integers(2, 4)
LAYOUTS = st.recursive(
    st.just(()) | st.tuples(SIZES) | st.tuples(SIZES, SIZES),
    lambda inner: st.lists(inner, min_size=1, max_size=3),
    max_leaves=6,
)


@settings(max_examples=10)
@example(layout=[[(2, 2), ()]])
@given(layout=st.lists(LAYOUTS, min_size=1, max_size=4))
def test_any_struct_arrives_as_it_was_given(hardware_device, layout):
    structs, reads = [], []

    def declare(part, path):
        """A list is a struct, and a tuple the shape of a scalar, a vector or a matrix."""
        if isinstance(part, tuple):
            value = len(reads) + np.arange(math.prod(part)).reshape(part)
            reads.extend(path + "".join(f"[{i}]" for i in at[::-1]) for at in np.ndindex(part))
            name = ("f32", "vec{}f", "mat{}x{}f")[len(part)]
            return name.format(*part[::-1]), value
        members = {f"m{i}": declare(x, f"{path}.m{i}") for i, x in enumerate(part)}
        text = ", ".join(
            # A uniform's inner structs must start and end on 16 bytes.
            f"{'@align(16) ' * (key == 'm0' or name[0] == 'S')}{key}: {name}"
            for key, (name, _) in members.items()
        )
        structs.append(f"struct S{len(structs)} {{ {text} }}")
        return f"S{len(structs) - 1}", {key: value for key, (_, value) in members.items()}

    name, value = declare(layout, "p")
    kernel = one_thread(
        f"{''.join(structs)} @group(0) @binding(0) var<uniform> p: {name};",
        "".join(f"y[{i}] = {read};" for i, read in enumerate(reads)),
    )
    y = zeros(hardware_device, len(reads))
    try:
        kernel(p=value, y=y, threads=1)
    except wr.UnsupportedError as error:
        assert "OpenGL" in hardware_device.summary and "misread" in str(error)
        return
    np.testing.assert_array_equal(y.numpy(), np.arange(len(reads)))


def test_many_large_and_resident_uniforms(device):
    names = [f"u{i}" for i in range(10)]
    kernel = one_thread(
        "".join(f"@group(0) @binding({i}) var<uniform> u{i}: f32;" for i in range(10))
        + "@group(1) @binding(0) var<uniform> table: array<vec4f, 4000>;",
        "".join(f"y[{i}] = u{i} + table[3999].w;" for i in range(10)),
    )
    values, y = dict(zip(names, range(10), strict=True)), zeros(device, 10)
    values["u2"] = wr.tensor(2.0, device)
    kernel(**values, table=np.arange(16000).reshape(-1, 4), y=y, threads=1)
    np.testing.assert_array_equal(y.numpy(), np.arange(10) + 15999)


def test_overrides_size_the_workgroup(device):
    kernel = wr.kernel("""
        @id(7) override width = 4u; override step: i32; override negate = step < 0;
        override unit = i32(exp2(0.0));
        var<workgroup> tile: array<i32, width * 2>;
        @group(0) @binding(0) var<storage, read_write> y: array<i32>;
        @compute @workgroup_size(width) fn main(@builtin(global_invocation_id) id: vec3u) {
            y[id.x] = select(step, -step, negate) * unit + tile[width * 2 - 1];
        }""")
    y = zeros(device, 8, np.int32)
    kernel(y=y, step=3, width=8, negate=True, threads=1)
    kernel(y=y, step=2, threads=1)
    assert y.numpy().tolist() == [2] * 4 + [-3] * 4
    for wrong, message in [({}, "not given 'step'"), ({"step": 1, "width": 0}, "1 or more")]:
        with pytest.raises(wr.InputError, match=message):
            kernel(y=y, threads=1, **wrong)


@pytest.mark.parametrize(
    ("of", "array", "body", "expected"),
    [
        ("array<f32>", np.zeros(1001, np.float32), "arrayLength(&x)", 1001),
        ("array<f32>", np.zeros((0, 3), np.float32), "arrayLength(&x)", 0),
        ("array<vec3f>", np.zeros((5, 4), np.float32), "arrayLength(&x)", 5),
        ("array<u32>", np.arange(1, 6, dtype=np.uint8), "arrayLength(&x) * 256 + x[1]", 517),
        ("array<u32>", np.array([False, True]), "x[0]", 256),
        ("array<u32>", np.array([1, 7], np.float16), "u32(unpack2x16float(x[0]).y)", 7),
        ("array<vec2u>", np.array([0, 5 << 32]), "x[1].y", 5),
        ("vec3i", np.array([1, 2, 3], np.int32), "u32(x.z)", 3),
        (
            "S; struct S { a: vec4f, n: u32, rest: array<f32> }",
            np.arange(6, dtype=np.uint32),
            "x.n * 10 + arrayLength(&x.rest)",
            41,
        ),
    ],
)
def test_how_types_look(device, of, array, body, expected):
    kernel, y = reading(of, f"y[0] = {body};"), zeros(device, 1, np.uint32)
    for x in (wr.tensor(array, device), array):
        kernel(x=x, y=y, threads=1)
        assert y[0] == expected


@pytest.mark.parametrize("name", ["uint8", "int8", "float16", "bfloat16"])
def test_the_manual_says_how_to_read_narrow_types(software_device, name):
    row = re.search(
        rf"^\| {name}\b.*`(.*)` \|$", (ROOT / "docs/kernels.md").read_text("utf-8"), re.M
    )
    kernel = reading(
        "array<u32>", f"for (var i = 0u; i < 5; i++) {{ y[i] = f32({row[1]}); }}", "f32"
    )
    x, y = np.array([1, -2, 3, -4, 100]).astype(name), zeros(software_device, 5)
    kernel(x=x, y=y, threads=1)
    assert y.numpy().tolist() == x.tolist()


def test_native_half_floats(device):
    source = "enable f16;" + SCALE.replace("f32", "f16").replace("factor;", "f16(arrayLength(&x));")
    kernel, x = wr.kernel(source), wr.tensor(np.arange(3, dtype=np.float16), device)
    if "shader-f16" in device._gpu.handle.features:
        kernel(x=x, y=x, threads=3)
        assert x.numpy().tolist() == [0, 3, 6]
    else:
        with pytest.raises(wr.UnsupportedError, match="feature"):
            kernel(x=x, y=x, threads=3)


@pytest.mark.parametrize(
    ("of", "dtype", "shape", "message"),
    [
        ("array<f32>", np.int32, 4, "astype"),
        ("array<u32>", np.int64, 4, "astype"),
        ("array<f32>", np.float16, 4, "astype"),
        ("array<vec2i>", np.int64, (4, 2), "whole vector"),
        ("array<vec4f>", np.float32, 6, "16 bytes"),
        ("array<vec3f>", np.float32, (4, 3), "padding"),
        ("array<f32, 8>", np.float32, 4, "Pass 8 elements"),
    ],
)
def test_a_tensor_must_fit_its_binding(device, of, dtype, shape, message):
    with pytest.raises(wr.InputError, match=message):
        x, y = zeros(device, shape, dtype), zeros(device, 1, np.uint32)
        reading(of, "_ = x[0]; y[0] = 1u;")(x=x, y=y, threads=1)


def test_a_write_stays_within_its_tensor(device):
    data = wr.tensor(np.full(8, 9, np.uint8), device).data
    kernel = one_thread("", "y[0] = 0u; y[arrayLength(&y)] = 0u;", "u32")
    kernel(y=wr.Tensor(data, 3), threads=1)
    assert data.download(8).tolist() == [0] * 3 + [9] * 5


def test_host_caches_follow(device):
    x, y, scale = ramp(device, 3), zeros(device, 4), wr.kernel(SCALE.replace("(&y)", "(&x)"))
    x[0], y[3] = 5, 7
    scale(x=x, y=y, factor=2, threads=3)
    assert list(y) == [10, 2, 4, 7]
    y.clear_cache()
    y.prepare_cache_for_access(blocking=False)
    scale(x=[1.0, 1.0], y=y, factor=3, threads=3)
    assert list(y) == [3, 3, 4, 7]


def test_a_tensor_that_is_also_written_is_read_as_it_was(device):
    reverse = wr.kernel(SCALE.replace("x[id.x]", "x[999 - id.x]"))
    x = ramp(device, 1000)
    reverse(x=x, y=x.shallow_reshape((10, 100)), factor=1, threads=1000)
    np.testing.assert_array_equal(x.numpy(), np.arange(1000)[::-1])


def test_tensors_in_a_users_own_buffer(device):
    handle, values = device._gpu.handle, np.arange(200, dtype=np.float32)
    buffer = handle.create_buffer_with_data(data=values, usage="STORAGE|COPY_SRC|COPY_DST")
    scale = wr.kernel(SCALE)
    for read, written in [(1, 3), (0, 64), (64, 64), (130, 0)]:
        x, y = (wr.from_wgpu(buffer, 5, offset=4 * at, device=device) for at in (read, written))
        scale(x=x, y=y, factor=2, threads=5)
        values[written : written + 5] = values[read : read + 5] * 2
    np.testing.assert_array_equal(wr.from_wgpu(buffer, 200, device=device).numpy(), values)


def test_threads_share_a_kernel(device):
    scale = wr.kernel(SCALE)

    def work(factor):
        y = zeros(device, 100)
        for _ in range(20):
            scale(x=ramp(device, 100), y=y, factor=factor, threads=100)
        return y[99]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [99 * factor for factor in range(8)]


def test_a_fault_of_an_input_carries_over(device):
    model = build([node("Gather", "x i", "y")], {"x": floats(1, 2), "i": ints(0)})
    faulty, y = wr.load(model)(ramp(device, 2), ints(5)), zeros(device, 1)
    wr.kernel(SCALE)(x=faulty, y=y, factor=1, threads=1)
    with pytest.raises(wr.InputError, match="Gather"):
        y.numpy()


def test_workgroup_memory_starts_at_zero(device):
    kernel = wr.kernel("""
        struct Cell { count: atomic<u32>, values: array<vec2f, 3> }
        var<workgroup> cells: array<array<Cell, 5>, 7>; var<workgroup> flag: bool;
        @group(0) @binding(0) var<storage, read_write> dirt: atomic<u32>;
        @compute @workgroup_size(7, 5) fn main(@builtin(local_invocation_id) id: vec3u) {
            let cell = &cells[id.x][id.y];
            let seen = atomicAdd(&(*cell).count, 1u) + u32((*cell).values[2].y) + u32(flag);
            atomicAdd(&dirt, seen + 1u);
            workgroupBarrier();
            (*cell).values[2].y = 1;
            flag = true;
        }""")
    dirt = zeros(device, (), np.uint32)
    kernel(dirt=dirt, workgroups=50)
    assert dirt[()] == 50 * 35


@pytest.mark.parametrize("grid", [(65537, 1, 1), (2, 65537, 3)])
def test_more_workgroups_than_an_axis_holds(device, grid):
    kernel = wr.kernel("""
        @group(0) @binding(0) var<storage, read_write> y: array<u32>;
        @group(0) @binding(1) var<uniform> step: u32;
        @compute @workgroup_size(2) fn main(@builtin(global_invocation_id) id: vec3u,
                @builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) n: vec3u) {
            y[(id.z * n.y + id.y) * n.x * 2 + id.x] += group.x + step;
        }""")
    y = zeros(device, (*grid[::-1], 2), np.uint32)
    kernel(y=y, step=1, workgroups=grid)
    assert (y.numpy() == np.arange(grid[0])[:, None] + 1).all()


def test_a_cut_loop_is_warned_of_once():
    y = zeros(open_device(), 2, np.uint32)
    body = "loop { if y[0] == 70000 { break; } y[0]++; y[1] = y[1] * 31 + y[0]; }"
    kernel = one_thread("", body, "u32")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        one_thread("", "y[0] = 0u;", "u32")(y=y, threads=1)
        kernel(y=y, threads=1)
        was_cut = y[0] < 70000
        kernel(y=y, threads=1)
    assert [(w.filename, "loops" in str(w.message)) for w in caught] == [(__file__, True)] * int(
        was_cut
    )


@pytest.mark.parametrize(
    ("old", "new"), [("* factor", "* factr"), ("* factor", "* 1u"), ("y[id.x] =", "x[id.x] =")]
)
def test_a_compile_error_shows_the_line(old, new):
    source = SCALE.replace(old, new)
    with pytest.raises(wr.InputError) as caught:
        wr.kernel(source)
    assert "at line 6" in str(caught.value)
    assert f"6 │ {source.splitlines()[5]}" in str(caught.value)


def test_a_kernel_shows_in_a_record_and_leaves_nothing(fresh_device):
    scale = pickle.loads(pickle.dumps(wr.kernel(SCALE)))
    assert repr(scale) == "Kernel(main(x: array<f32>, y: array<f32>, factor: f32))"
    y = zeros(fresh_device, 1000)
    before = fresh_device.stats
    with wr.record() as trace:
        scale(x=np.ones(1000), y=y, factor=2, threads=(1000, 1))
    assert trace.peak_bytes >= 4000 and y[999] == 2
    assert fresh_device.stats.dispatches == before.dispatches + 1
    assert fresh_device.stats.activation_bytes == before.activation_bytes


def test_a_kernel_is_made_without_an_adapter():
    script(f"import wgpu_runtime as wr; wr.kernel({SCALE!r})", **NO_ADAPTER)


def test_misuse_raises_and_spoils_nothing():
    script("from custom import test_kernels; test_kernels.misuse()")


def misuse():
    device = open_device(limits="baseline")
    x, y, gone = ramp(device, 4), zeros(device, 4), zeros(device, 4)
    gone.dispose()
    good = {"x": x, "y": y, "factor": 2, "threads": 4}
    on_host = wr.Tensor(wr.ArrayTensorData(np.zeros(4, np.float32), readonly=True), 4)
    large = wr.Tensor(wr.BufferTensorData(2**25 + 1, device=device), 2**25 + 1)
    nine = "".join(f"@group(1) @binding({i}) var<storage> b{i}: f32;" for i in range(7))
    uses = "+".join(f"b{i}" for i in range(7))
    cases = [
        (SCALE, {"factr": 1}, "Did you mean 'factor'"),
        (SCALE, {"x": gone}, "released"),
        (SCALE, {"y": gone}, "released"),
        (SCALE, {"x": ramp(open_device(), 4)}, "another device"),
        (SCALE, {"x": None}, "numbers"),
        (SCALE, {"x": [[1], [2, 3]]}, "not an array"),
        (SCALE, {"y": np.zeros(4, np.float32)}, "is read_write"),
        (SCALE, {"y": on_host}, "on the host"),
        (SCALE, {"factor": x}, "Pass 1 element"),
        (SCALE, {"x": large}, "binds at most"),
        (SCALE, {"threads": None}, "either"),
        (SCALE, {"workgroups": 1}, "either"),
        *((SCALE, {"threads": n}, "threads is") for n in (-1, 1.5, (), (1,) * 4, "4", True, x)),
        *((SCALE, {"threads": n}, "too many") for n in (2**32, 2**70, (2**20,) * 3)),
        (SCALE.replace("read>", "read_write>"), {"x": y}, "same memory"),
        (SCALE.replace("factor", "threads"), {}, "Rename"),
        (SCALE.replace("(64)", "(512)"), {}, "allows 256 threads"),
        (nine + SCALE.replace("* factor", "*" + uses), {f"b{i}": 1 for i in range(7)}, "allows 8"),
        (
            "var<workgroup> t: array<f32, 1000000>;" + SCALE.replace("* factor", "* t[id.x]"),
            {},
            "workgroup memory",
        ),
        (
            "@group(1) @binding(0) var t: texture_2d<f32>;"
            + SCALE.replace("factor;", "textureLoad(t, id.xy, 0).x;"),
            {},
            "not textures",
        ),
        (SCALE + "@compute @workgroup_size(1) fn b() {}", {}, "several entry points"),
        ("", {}, "no entry point"),
        *(
            (SCALE.replace("* factor", deep), {}, "Line 6 of the kernel nests")
            for deep in ("+ factor" * 30000, "*" + "(" * 20000, "+" + " -" * 50000 + "1")
        ),
        (SCALE + "alias T = " + "array<" * 5000, {}, "nests"),
        (
            SCALE.replace("if id.x", "var a: array<f32, 1000000>; a[id.x] = 1; if id.x"),
            {},
            "variable of one thread",
        ),
        (SCALE + "\0 /*", {}, "does not compile"),
        (SCALE.encode(), {}, "strings"),
    ]
    scale = wr.kernel(SCALE)
    for step, (source, change, message) in enumerate(cases):
        scale(**good | {"factor": step})
        with pytest.raises(wr.Error, match=message):
            wr.kernel(source)(**good | change)
        assert y[3] == 3 * step
    with pytest.raises(wr.InputError, match="by name"):
        scale(x, y, 2, threads=4)
    with pytest.raises(wr.InputError, match="not given 'x', 'factor'"):
        scale(y=y, threads=4)
    buffer = device._gpu.handle.create_buffer(size=16, usage="STORAGE|COPY_SRC|COPY_DST")
    foreign = good | {"y": wr.from_wgpu(buffer, 4, device=device)}
    scale(**foreign)
    buffer.destroy()
    for kernel in (scale, wr.kernel(SCALE.replace("read>", "read_write>"))):
        with pytest.raises(wr.Error, match="destroyed"):
            kernel(**foreign)
    scale(**good)
    x.data.dispose()
    assert y[3] == 6


def test_the_cell_magic():
    script(f"""
        from IPython import InteractiveShell
        import wgpu_runtime as wr
        shell = InteractiveShell.instance()
        shell.run_cell("%load_ext wgpu_runtime").raise_error()
        shell.run_cell("%%wgsl scale" + {SCALE!r}).raise_error()
        y = wr.tensor([0.0])
        shell.user_ns["scale"](x=[2.0], y=y, factor=3, threads=1)
        assert y[0] == 6
        failed = shell.run_cell("%%wgsl scale main" + {SCALE!r}.replace("* factor", "* no"))
        assert "at line 6" in str(failed.error_in_exec)
        assert "NAME" in str(shell.run_cell("%%wgsl\\nfn a() {{}}").error_in_exec)
    """)
