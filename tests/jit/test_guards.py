"""A compiled function follows the state that it reads, or warns of what it cannot follow."""

import cProfile
import gc
import os
import sys
import warnings
import weakref

import numpy as np
import pytest
from graphs import build, floats, node

import wgpu_runtime as wr
from wgpu_runtime.jit.observing import origin_of

PRELUDE = """
import abc, array, collections, contextlib, contextvars, copy, dataclasses, datetime, decimal, enum
import fractions, functools, itertools, logging, math, operator, os, pathlib, queue, random, re
import threading, time, types, typing, uuid, weakref
import numpy as np, wgpu_runtime as wr
class Box:
    def __init__(self, **values): vars(self).update(values)
"""
X = floats(1)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def notebook(setup, body, **given):
    """Its globals, where `f` is a function of `x` that ends in the expression `body`."""
    cells = {"__name__": "notebook", **given}
    *statements, result = body.split("; ")
    function = "def f(x): " + "; ".join([*statements, f"return {result}"])
    exec(f"{PRELUDE}\n{setup}\n{function}", cells)
    return cells


def assert_follows(cells, change):
    compiled = wr.compile(cells["f"])
    before = compiled(X).item()
    exec(change, cells)
    assert before != compiled(X).item() == cells["f"](wr.tensor(X)).item()
    assert compiled.model_for(X) is compiled.model_for(X)


NET = """
class Base:
    scale = 2
    def forward(self, x): return x * self.scale
class Net(Base):
    def forward(self, x): return super().forward(x) + 1
net = Net()
"""
SETTINGS = """
class Settings:
    def __init__(self): self._values = {"rate": 2}
    def __getitem__(self, key): return self._values[key]
    def __getattr__(self, key): return self._values[key]
    def __rmul__(self, other): return other * self._values["rate"]
    def __iter__(self): yield from self._values.values()
s = Settings()
"""
DATA = "@dataclasses.dataclass\nclass C:\n  r: int\nc = C(2)"
SLOTS = "class C: __slots__ = 'r',\nc = C(); c.r = 2"
CHANGES = [
    (NET, "net.forward(x)", "net.scale = 3"),
    (NET, "net.forward(x)", "Base.scale = 3"),
    (NET, "net.forward(x)", "Net.scale = 3"),
    (NET, "net.forward(x)", "Base.forward = lambda self, x: x"),
    (NET, "net.forward(x)", "Base.forward.__code__ = (lambda self, x: x).__code__"),
    (NET, "net.forward(x)", "net.__dict__ = {'scale': 3}"),
    (NET, "net.forward(x)", "net.__class__ = Base"),
    (NET + "step = wr.compile(net.forward)", "step(x)", "net.scale = 3"),
    (SETTINGS, "x * s['rate']", "s._values['rate'] = 3"),
    (SETTINGS, "x * s.rate", "s._values['rate'] = 3"),
    (SETTINGS, "x * (2 * s)", "s._values['rate'] = 3"),
    (SETTINGS, "x * sum(s)", "s._values['more'] = 3"),
    (SETTINGS, "x * s['rate']", "Settings.__getitem__ = lambda self, key: 5"),
    (SLOTS, "x * c.r", "c.r = 3"),
    (DATA, "x * dataclasses.astuple(c)[0]", "c.r = 3"),
    (DATA + "\ndef g():\n  match c:\n    case C(n): return n", "x * g()", "c.r = 3"),
    ("b = Box(w0=2)", "x * getattr(b, f'w{0}')", "b.w0 = 3"),
    ("b = Box(w0=2); n = '0'", "x * getattr(b, 'w' + n)", "b.w0 = 3"),
    ("b = Box()", "x * getattr(b, 'rate', 2)", "b.rate = 3"),
    ("b = Box(r=2)", "x * sum(vars(b).values())", "b.more = 3"),
    ("b = Box(r=2); get = operator.attrgetter('r')", "x * get(b)", "b.r = 3"),
    ("b = Box(r=2)", "x * operator.attrgetter('r')(b)", "b.r = 3"),
    ("b = Box(r=2)", "x * float('{0.r}'.format(b))", "b.r = 3"),
    ("b = Box(r=2); ref = weakref.ref(b)", "x * ref().r", "b.r = 3"),
    ("b = types.SimpleNamespace(r=2)", "x * b.r", "b.r = 3"),
    ("b = threading.local(); b.r = 2", "x * b.r", "b.r = 3"),
    ("v = contextvars.ContextVar('v', default=2)", "x * v.get()", "v.set(3)"),
    ("d = collections.UserDict(r=2)", "x * d['r']", "d['r'] = 3"),
    ("d = collections.ChainMap({}, {'r': 2})", "x * d['r']", "d['r'] = 3"),
    ("d = collections.OrderedDict(a=2, b=3)", "x * [*d.values()][0]", "d.move_to_end('a')"),
    ("d = {'r': 2}; view = types.MappingProxyType(d)", "x * view['r']", "d['r'] = 3"),
    ("d = {'r': 2}; get = d.get", "x * get('r')", "d['r'] = 3"),
    ("d = collections.deque([2])", "x * d[0]", "d.appendleft(3)"),
    ("s = {1}", "x * len(s)", "s.add(2)"),
    ("v = [2] * 5000", "x * v[-1]", "v[-1] = 3"),
    ("v = ([0.0],)", "x * math.copysign(1, v[0][0])", "v[0][0] = -0.0"),
    ("a = np.ones((512, 512), 'f4')", "x * a[-1, -1]", "a[-1, -1] = 3"),
    ("a = np.ones((4, 4), 'f4'); t = a.T[::2]", "x * t[1, 0]", "a[0, 2] = 3"),
    ("a = np.array([Box(r=2)])", "x * a[0].r", "a[0].r = 3"),
    ("a = bytearray([2])", "x * a[0]", "a[0] = 3"),
    ("a = array.array('f', [2])", "x * a[0]", "a.insert(0, 3)"),
    ("def g(r=[2]): return r[0]", "x * g()", "g.__defaults__[0][0] = 3"),
    ("def g(): return g.r\ng.r = 2", "x * g()", "g.r = 3"),
    ("g = functools.partial(lambda b: b.r, b := Box(r=2))", "x * g()", "b.r = 3"),
    ("g = functools.cache(lambda: Box(r=2))", "x * g().r", "g().r = 3"),
    ("g = functools.lru_cache(lambda: {'r': 2})", "x * g()['r']", "g()['r'] = 3"),
    ("g = functools.singledispatch(lambda x: x * r); r = 2", "g(x)", "r = 3"),
    ("r = 2", "x * eval('r')", "r = 3"),
    ("", "abs(x)", "abs = wr.negative"),
    ("", "x * int(os.getenv('RATE', '2'))", "os.environ['RATE'] = '3'"),
]


@pytest.mark.parametrize(("setup", "body", "change"), CHANGES, ids=[x[1] for x in CHANGES])
def test_a_change_is_followed(setup, body, change, monkeypatch):
    monkeypatch.setitem(os.environ, "RATE", "2")
    assert_follows(notebook(setup, body), change)


@pytest.mark.parametrize("folder", ["project", "site-packages"])
@pytest.mark.parametrize(
    ("setup", "body"),
    [
        ("import rates.table", "x * rates.table.RATE"),
        ("from rates.table import scaled", "scaled(x)"),
        ("", "from rates.table import RATE; x * RATE"),
        ("from rates.table import relative", "x * relative()"),
    ],
)
def test_a_change_in_another_module_is_followed(setup, body, folder, tmp_path, monkeypatch):
    (package := tmp_path / folder / "rates").mkdir(parents=True)
    (package / "table.py").write_text(
        "RATE = 2\ndef scaled(x): return x * RATE\n"
        "def relative():\n  from . import table\n  return table.RATE"
    )
    monkeypatch.syspath_prepend(package.parent)
    origin_of.cache_clear()
    try:
        assert_follows(notebook(setup, body), "import rates.table; rates.table.RATE = 3")
    finally:
        del sys.modules["rates"], sys.modules["rates.table"]


def test_a_librarys_private_counter_stays_fresh(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "ticking.py").write_text(
        "class Clock:\n  _n = 0\n  def tick(self):\n    self._n += 1\n    return self._n"
    )
    monkeypatch.syspath_prepend(folder)
    compiled = wr.compile(notebook("import ticking; c = ticking.Clock()", "x * c.tick()")["f"])
    assert [compiled(X).item() for _ in range(3)] == [1, 2, 3]


def test_an_argument_is_followed_beyond_its_fields_and_its_equality():
    cells = notebook(
        DATA + "\nclass E(Box): __eq__ = lambda a, b: True; __hash__ = lambda a: 0", "x"
    )
    compiled = wr.compile(lambda x, options: x * options.extra)
    for make in (lambda: cells["C"](1), cells["E"]):
        first, second = make(), make()
        first.extra, second.extra = 2, 3
        assert [compiled(X, options).item() for options in (first, second)] == [2, 3]


COUNTER = "class C:\n  step = 0\n  def __call__(self):\n    self.step += 1\n    return self.step\n"
WARNED = [
    ("", "x + np.random.rand()", "draws from np.random"),
    ("", "x + random.random()", "draws from random"),
    ("rng = np.random.default_rng(0)", "x + rng.normal()", "draws from rng"),
    ("draw = np.random.default_rng(0).normal", "x + draw()", "draws from draw"),
    ("b = Box(rng=np.random.RandomState(0))", "x + b.rng.rand()", "draws from b.rng"),
    ("rng = random.Random(0)", "x + rng.random()", "draws from rng"),
    ("", "x + np.random.default_rng().random()", "urandom"),
    ("rng = random.SystemRandom()", "x + rng.random()", "urandom"),
    ("", "x + uuid.uuid4().int % 7", "urandom"),
    ("", "x + time.time()", "calls time.time"),
    ("from time import perf_counter_ns as now", "x + now() % 7", "calls time.perf_counter_ns"),
    ("now = functools.partial(time.monotonic)", "x + now()", "calls time.monotonic"),
    ("", "x + datetime.datetime.now().second", "calls datetime.now"),
    ("", "x + len(pathlib.Path(os.devnull).read_text())", "io.open"),
    ("", "t = threading.Thread(); t.start(); t.join(); x", "calls threading.Thread.start"),
    ("n = 0", "global n; n += 1; x * n", "changes n"),
    (COUNTER + "c = C()", "x * c()", "changes c.step"),
    (COUNTER + "c = C(); c.step = 5", "x * c()", "changes c.step"),
    (COUNTER, "C.step += 1; x", "changes C.step"),
    (SLOTS, "c.r += 1; x", "changes c.r"),
    (
        "def make(n=0):\n  def g():\n    nonlocal n\n    n += 1\n  return g\ng = make()",
        "g(); x",
        "changes n",
    ),
    ("b = Box()", "b.last = x; x + 1", "changes b.last"),
    ("b = Box()", "setattr(b, 'n' * 2, 1); x", "changes b.nn"),
    ("b = Box(logs={'a': []})", "b.logs['a'].append(1); x", "changes b.logs['a']"),
    ("d = collections.Counter()", "d['n'] += 1; x", "changes d"),
    ("a = np.zeros(1, 'f4')", "a[0] += 1; x * a", "changes a"),
    ("q = queue.Queue(); q.put(1); q.put(2)", "x * q.get_nowait()", "changes q.queue"),
    ("steps = itertools.count()", "x * next(steps)", "uses steps"),
    ("steps = (n for n in range(9))", "x * next(steps)", "uses steps"),
    ("q = queue.SimpleQueue()", "x * q.qsize()", "uses q"),
    ("b = Box(table=np.ones(1 << 21, 'f4'))", "x * b.table[0]", "uses b.table"),
    ("v = [2] * 100_000", "x * v[0]", "uses v"),
    ("import sys", "x * sys.modules['math'].pi", "uses sys.modules"),
    ("b = None\nfor _ in range(9000): b = Box(rest=b)", "x + (b.rest is None)", "rest.rest"),
    ("r = 2", "x * globals()['r']", "uses globals()"),
]


@pytest.mark.parametrize(("setup", "body", "cause"), WARNED, ids=[x[1] for x in WARNED])
def test_a_side_effect_or_what_cannot_be_watched_is_named_once(setup, body, cause):
    compiled = wr.compile(notebook(setup, body)["f"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        models = [compiled.model_for(x) for x in (X, X, floats(1, 2))]
    assert [(cause in str(x.message), x.filename) for x in caught] == [(True, __file__)]
    assert models[0] is models[1]


def test_a_side_effect_in_a_registered_operator_is_named():
    rng = np.random.default_rng(0)
    wr.register_op("Jitter", lambda x: x + rng.random(), domain="test.guards")
    with pytest.warns(UserWarning, match="draws from rng"):
        wr.op("Jitter", wr.tensor(X), domain="test.guards")


LAYERS = """
class Layer(abc.ABC):
    def __init__(self):
        self.w, self.act, self.calls = wr.ones(1), wr.tanh, 0
        self.data, self.rng = np.zeros(1 << 21), np.random.default_rng(0)
        self.log, self.lock = logging.getLogger("layer"), threading.Lock()
    @functools.cached_property
    def gain(self): return math.sqrt(2)
    @property
    def training(self): return False
    def __call__(self, x):
        self.log.debug("called")
        with self.lock:
            x = x + self.rng.random() if self.training else x
        return self.act(x * self.w) * self.gain * getattr(self, "boost", 1)
layers = [Layer(), Layer()]
"""
ORDINARY = [
    (LAYERS, "layers[1](layers[0](x))", "l = layers[0]; l.calls += 1; l.new = l.rng.random()"),
    (DATA + "; c.step = 0", "x * c.r", "c.step += 1"),
    (DATA, "x * dataclasses.replace(c, r=3).r * copy.deepcopy(c).r", ""),
    ("", "x * np.linspace(0, 1, 3, dtype='f4').mean() * np.finfo('f4').eps * math.pi", "x = 1"),
    ("", "x + np.random.default_rng(0).random() + random.Random(1).random()", "np.random.rand()"),
    ("from numpy.random import default_rng", "x + default_rng(0).random()", ""),
    ("from numpy import concatenate, exp, float32", "x + float32(exp(concatenate([[1]])))", ""),
    ("from wgpu_runtime import exp, float32; from math import e", "exp(x.astype(float32)) + e", ""),
    ("M = enum.Enum('M', 'A B'); m = M.A", "x * m.value * M['B'].value * M(1).value", ""),
    ("F = enum.Flag('F', 'A B')", "x * (F.A | F.B).value", ""),
    (
        "P = collections.namedtuple('P', 'a b'); p = P(1, 2)",
        "x * p._replace(a=3).a * P(1, 2).b",
        "",
    ),
    ("p = pathlib.Path('a/b'); word = re.compile('a')", "x * len(word.findall(str(p)))", ""),
    ("r = fractions.Fraction(1, 2); d = decimal.Decimal(2)", "x * float(r * 2) * int(d)", ""),
    ("t = np.dtype('f4'); NONE = object(); s = slice(1)", "x[s].astype(t) + (t is NONE)", ""),
    ("g = functools.cache(lambda n: np.ones(n, 'f4'))", "x * g(1)", "g(2)"),
    ("g = functools.lru_cache(lambda n: np.ones(n, 'f4'))", "x * g(1)", "g(2)"),
    (
        "@contextlib.contextmanager\ndef s(): yield 2\ndef g():\n  with s() as n: return n",
        "x * g()",
        "",
    ),
    ("a = np.ones(1 << 21, 'f4'); a.flags.writeable = False", "x * a[0]", ""),
    ("v = tuple(enumerate(range(100_000)))", "x * v[1][1]", ""),
    ("a = np.full(1, np.nan, 'f4'); r = math.nan", "x * a * r", "r = float('nan')"),
    ("", "seen = []; seen.append(1); b = Box(n=0); b.n += 1; print('traced'); x * b.n", ""),
    ("", "import colorsys, json; x * json.loads('2') * colorsys.ONE_THIRD", ""),
    ("g = wr.compile(lambda x: model(x) + w); w = wr.ones(1)", "g(x) + model(x)", "g(w)"),
]


@pytest.mark.parametrize(("setup", "body", "between"), ORDINARY, ids=[x[1] for x in ORDINARY])
def test_an_ordinary_function_is_traced_once_with_no_warning(setup, body, between):
    cells = notebook(setup, body, model=wr.load(build([node("Relu", "x", "y")], {"x": X})))
    compiled = wr.compile(cells["f"])
    first = compiled.model_for(X)
    exec(between, cells)
    assert compiled.model_for(X) is first


def test_a_kernel_and_a_registered_operator_are_ordinary():
    double = wr.kernel("""
    @group(0) @binding(0) var<storage, read_write> y: array<f32>;
    @compute @workgroup_size(1) fn main() { y[0] *= 2; }""")
    wr.register_op("Next", lambda x: x + 1, domain="test.guards")
    body = "y = x + 1; double(y=y, threads=1); wr.op('Next', y, domain='test.guards')"
    compiled = wr.compile(notebook("", body, double=double)["f"])
    first = compiled.model_for(X)
    assert compiled(X).item() == 5 and compiled.model_for(X) is first


def test_guards_keep_no_replaced_tensor_alive():
    cells = notebook("b = Box(ws=[wr.ones(1)])", "x * b.ws[0]")
    compiled, old = wr.compile(cells["f"], X), weakref.ref(cells["b"].ws[0])
    gc.disable()
    try:
        cells["b"].ws[0] = wr.zeros(1)
        assert old() is None
    finally:
        gc.enable()
    assert compiled(X).item() == 0


def test_a_profiler_goes_on_after_a_trace():
    cells = notebook("r = 2\ndef after(): pass", "x * r")
    with cProfile.Profile() as profile:
        assert_follows(cells, "r = 3")
        cells["after"]()
    assert any(entry.code is cells["after"].__code__ for entry in profile.getstats())


def test_a_trace_made_at_a_debuggers_prompt_is_not_reused():
    cells = notebook("r = 2", "x * r")
    compiled, previous = wr.compile(cells["f"]), sys.gettrace()
    sys.settrace(lambda *_: compiled.model_for(X) and None)
    (lambda: None)()
    sys.settrace(previous)
    assert compiled.inputs == ("x",)
    cells["r"] = 3
    assert compiled(X).item() == 3
