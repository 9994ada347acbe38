"""The exported explorer, driven in Chromium."""

import contextlib
import json
import re

import numpy as np
import pytest
from browsing import chromium, click_on, expect_layer, open_tab, point_at, statistic, watched_page
from conftest import open_device
from graphs import build, ints, node, noise
from playwright.sync_api import expect
from processes import ROOT
from traced import HOSTILE, blocks, branching, hidden, layered, looping, with_nan

import wgpu_runtime as wr

IMAGE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def trace(software_device):
    model, inputs = layered(second=HOSTILE)
    with wr.Worker(model, device=software_device, optimize=False) as worker:
        made = worker.trace(inputs, values=[HOSTILE])
    made._title = HOSTILE
    return made


@pytest.fixture(scope="module")
def nested(software_device):
    """Its outermost module has a hostile name."""
    model, inputs = blocks(prefix=f"/{IMAGE}")
    with wr.Worker(model, device=software_device) as worker:
        return worker.trace(inputs, values=["raw1"])


@pytest.fixture
def show(browser, tmp_path):
    with contextlib.ExitStack() as stack:

        def open_page(trace, **options):
            path = tmp_path / "trace.html"
            trace.save(path)
            page = stack.enter_context(watched_page(browser, path.as_uri(), **options))
            page.goto(path.as_uri())
            page.wait_for_selector("[data-drawn]")
            return page.locator(".wr-explorer")

        yield open_page


def names_alive(explorer):
    return explorer.locator(".wr-alive tbody .wr-name")


def rows(explorer, panel):
    return explorer.locator(f".wr-{panel} tbody tr")


def find(explorer, query):
    explorer.get_by_role("searchbox").fill(query)
    explorer.get_by_role("searchbox").press("Enter")


def open_each_tab(explorer):
    for button in explorer.get_by_role("group", name="Details").get_by_role("button").all():
        if button.get_attribute("aria-expanded") == "false":
            button.click()
        expect(button).to_have_attribute("aria-expanded", "true")
        yield button.inner_text()


def map_pixels(explorer):
    return explorer.locator(".wr-map canvas").first.evaluate(
        "c => new Promise(done => requestAnimationFrame(() => done(c.toDataURL())))"
    )


def test_hover_click_and_walk(show, trace):
    explorer = show(trace)
    expect_layer(explorer, trace.peak_layer)
    for tensor in trace.tensors:
        point_at(explorer, trace, tensor.name)
        tip = explorer.locator(".wr-map .wr-tip")
        expect(tip.locator("b")).to_have_text(tensor.name)
        expect(tip).to_contain_text(f"offset {tensor.offset:,}")
    click_on(explorer, trace, "h0")
    graph = explorer.locator(".wr-graph")
    expect(graph.locator(".wr-operator")).to_have_text(["0 · MatMul", "1 · MatMul", "7 · Add"])
    expect(explorer.locator(".wr-values")).to_contain_text("This trace was saved")
    graph.get_by_role("button", name=HOSTILE, exact=True).click()
    expect(explorer.locator(".wr-selection")).to_have_text(HOSTILE)
    expect(explorer.locator(".wr-layer .wr-name")).to_have_text(HOSTILE)
    assert explorer.page.title().startswith(HOSTILE)


def test_scrub_sort_play_and_peak(show, trace):
    explorer = show(trace)
    open_tab(explorer, "Tensors")
    explorer.get_by_role("slider", name="Layer").fill("4")
    expect_layer(explorer, 4)
    explorer.get_by_role("button", name="Tensor", exact=True).click()
    expect(names_alive(explorer)).to_have_text(["h0", "h3", "h4"])
    explorer.get_by_role("button", name=re.compile("^Tensor ")).click()
    expect(names_alive(explorer)).to_have_text(["h4", "h3", "h0"])
    explorer.get_by_role("button", name="Play").click()
    expect_layer(explorer, len(trace.layers) - 1)
    expect(explorer.locator(".wr-play")).to_have_text("Play")
    explorer.locator(".wr-peak").click()
    expect_layer(explorer, trace.peak_layer)
    open_tab(explorer, "Tensors")
    expect(explorer.locator(".wr-alive")).to_contain_text(f"Alive at layer {trace.peak_layer} ")
    assert set(names_alive(explorer).all_inner_texts()) == {
        tensor.name for tensor in trace.alive_at(trace.peak_layer)
    }
    explorer.locator(".wr-live").click(position={"x": 70, "y": 40})
    expect_layer(explorer, 0)


def test_search_colour_zoom_and_pan(show, trace):
    explorer = show(trace)
    mouse, whole = explorer.page.mouse, map_pixels(explorer)
    search = explorer.get_by_role("searchbox")
    search.fill("H3")
    expect(explorer.locator(".wr-found")).to_have_text("1 tensor")
    assert map_pixels(explorer) != whole
    search.press("Enter")
    expect(explorer.locator(".wr-selection")).to_have_text("h3")
    expect_layer(explorer, 3)
    search.fill("")
    x, y = point_at(explorer, trace, "h3")
    explorer.locator(".wr-map").focus()
    mouse.wheel(0, -400)
    explorer.page.wait_for_function(
        "whole => document.querySelector('.wr-map canvas').toDataURL() !== whole", arg=whole
    )
    mouse.move(x + 1, y)
    expect(explorer.locator(".wr-map .wr-tip b")).to_have_text("h3")
    zoomed = map_pixels(explorer)
    mouse.down()
    mouse.move(x - 200, y)
    mouse.up()
    assert map_pixels(explorer) not in (whole, zoomed)
    explorer.get_by_role("button", name="Show everything").click()
    assert map_pixels(explorer) == whole
    explorer.get_by_role("combobox", name="Colour").select_option("scope")
    expect(explorer.locator(".wr-legend").first).to_have_text("intermediateinputoutput")


def test_the_keyboard(show, trace):
    explorer = show(trace)
    keyboard = explorer.page.keyboard
    explorer.locator(".wr-map").focus()
    for key, layer in [("End", 7), ("ArrowLeft", 6), ("p", trace.peak_layer), ("Home", 0)]:
        keyboard.press(key)
        expect_layer(explorer, layer)
    keyboard.press("Escape")
    keyboard.press("ArrowUp")
    lowest = min(trace.alive_at(0), key=lambda tensor: tensor.offset)
    expect(explorer.locator(".wr-selection")).to_have_text(lowest.name)
    # Focus survives the redrawing of the row that has it.
    row = explorer.locator(".wr-alive tbody tr:not(.wr-current) button")
    name = row.inner_text()
    row.press("Enter")
    expect(explorer.locator(".wr-selection")).to_have_text(name)
    expect(explorer.locator(".wr-alive .wr-current button")).to_be_focused()
    keyboard.press("/")
    expect(explorer.get_by_role("searchbox")).to_be_focused()


def test_values_and_slices(show, trace):
    explorer = show(trace)
    expected = hidden(layered()[1], 1)
    open_tab(explorer, "Snapshots")
    explorer.locator(".wr-snapshots").get_by_role("button", name=HOSTILE).click()
    expect(explorer.locator(".wr-selection")).to_have_text(HOSTILE)
    for label, value in {"min": expected.min(), "max": expected.max(), "NaN": 0}.items():
        assert statistic(explorer, label) == pytest.approx(value, rel=1e-3)
    explorer.get_by_role("slider", name="axis 0").fill("1")
    heat = explorer.locator(".wr-heat")
    box = heat.bounding_box()
    heat.hover(position={"x": box["width"] * 20.5 / 32, "y": box["height"] * 3.5 / 16})
    where, value = explorer.locator(".wr-readout").inner_text().split(" = ")
    assert (where, float(value)) == ("[1, 3, 20]", pytest.approx(expected[1, 3, 20], rel=2e-3))
    explorer.get_by_role("combobox", name="rows").select_option("0")
    assert heat.evaluate("c => [c.height, c.width]") == [2, 32]


def test_nans_are_counted(show, software_device):
    model, inputs = with_nan()
    with wr.Worker(model, device=software_device, optimize=False) as worker:
        explorer = show(worker.trace(inputs, values=["ratio"]))
    expect(explorer.locator(".wr-nan")).to_contain_text("First at layer 2, Sub")
    explorer.locator(".wr-nan").click()
    assert (statistic(explorer, "NaN"), statistic(explorer, "infinite")) == (2, 0)


def test_a_dark_and_narrow_page(show, nested):
    explorer = show(nested, color_scheme="dark", viewport={"width": 360, "height": 800})
    expect(explorer).to_have_attribute("data-theme", "dark")
    for tab in open_each_tab(explorer):
        assert explorer.page.evaluate("document.documentElement.scrollWidth") <= 360, tab
    explorer.page.emulate_media(color_scheme="light")
    expect(explorer).to_have_attribute("data-theme", "light")


def test_plans_records_and_empty_traces(show, software_device):
    with wr.record() as recorded:
        wr.tensor(np.zeros((0, 3), np.float32), software_device)
        wr.tensor(np.ones(5, np.float32), software_device).numpy()
    for trace in (wr.plan(layered()[0]), recorded, wr.Trace()):
        explorer = show(trace)
        explorer.locator(".wr-map").click()
        explorer.page.keyboard.press("ArrowUp")
        expect(explorer.locator(".wr-title")).to_contain_text(f"{len(trace.tensors)} tensors")
        assert "Tensors" in list(open_each_tab(explorer))


def test_a_newcomer_sees_three_findings_and_the_map(show, nested):
    explorer = show(nested)
    peak, slowest, nan = explorer.locator(".wr-finding").all()
    expect(explorer.locator(".wr-panel")).to_have_count(0)
    expect(peak).to_contain_text("20 KiB at layer 2")
    expect(slowest).to_contain_text(max(nested.layers, key=lambda layer: layer.seconds).name)
    expect(nan).to_contain_text("None in the outputs")
    peak.press("Enter")
    expect(rows(explorer, "why").last.locator("td")).to_have_text(
        ["s1", "2 KiB", "read by layer 4 (MatMul)", nested.layers[4].name, "18 KiB"]
    )
    explorer.get_by_role("button", name="read by layer 4").click()
    expect_layer(explorer, 4)


def test_the_tree_of_modules_by_keyboard(show, nested):
    explorer = show(nested)
    keyboard, whole = explorer.page.keyboard, map_pixels(explorer)
    open_tab(explorer, "Modules")
    names = rows(explorer, "modules").locator(".wr-name")
    closed = ["The whole model", IMAGE, "embed", "blocks.0", "blocks.1", "head"]
    expect(names).to_have_text(closed)
    explorer.get_by_role("button", name="blocks.0", exact=True).focus()
    for key in ("ArrowDown", "ArrowRight"):
        keyboard.press(key)
    expect(names).to_have_text([*closed[:5], "up", "down", "head"])
    keyboard.press("Enter")
    expect(explorer.locator(".wr-modules .wr-current")).to_contain_text("524 kFLOP64 KiB20 KiB")
    expect_layer(explorer, 4)
    assert map_pixels(explorer) != whole
    keyboard.press("ArrowLeft")
    expect(names).to_have_text(closed)
    explorer.get_by_role("button", name="Leave the module").click()
    assert map_pixels(explorer) == whole

    open_tab(explorer, "Weights")
    expect(rows(explorer, "weights").first).to_contain_text("32×256float32, packed32 KiB")
    twice = rows(explorer, "weights").filter(has_text="on the device twice")
    expect(twice.locator(".wr-row")).to_have_text(["table", "table"])


def test_the_roofline_and_the_most_to_gain(show, nested, tmp_path):
    """With made-up times, under roofs of 1 GFLOP/s and 1 GB/s."""
    nested.save(path := tmp_path / "trace.json")
    saved = json.loads(path.read_text())
    for layer, microseconds in zip(saved["layers"], (200, 300, 270, 280, 290, 170), strict=True):
        layer["seconds"] = microseconds / 1e6
    saved["rates"] = dict.fromkeys(saved["rates"], 1e9)
    saved["latency"] = {"total": 4e-3, "gpu": 2e-3, "waits": 1e-3, "transfers": 4e-4, "host": 6e-4}
    path.write_text(json.dumps(saved))
    explorer = show(wr.Trace.load(path))
    explorer.locator(".wr-slowest").click()
    expect_layer(explorer, 1)
    expect(explorer.locator(".wr-latency .wr-legend span")).to_have_text(
        [
            "GPU work 2 ms 50%",
            "Waits for readbacks 1 ms 25%",
            "Transfers 400 µs 10%",
            "Host 600 µs 15%",
        ]
    )
    # The lookup is not the slowest, but it is the furthest from its limit.
    lookup, product = (rows(explorer, "gains").nth(n).locator("td") for n in range(2))
    expect(lookup).to_have_text([nested.layers[0].name, "Gather", "memory", "200 µs", "196 µs"])
    expect(product).to_contain_text(["MatMul", "arithmetic", "300 µs", "37.9 µs"])
    expect(explorer.locator(".wr-plot circle")).to_have_count(6)
    explorer.locator(".wr-plot circle", has_text="Gather").click()
    expect_layer(explorer, 0)


def test_a_snapshot_of_what_fusion_removed(show, nested):
    explorer = show(nested)
    find(explorer, "raw1")
    expect_layer(explorer, 3)
    expect(explorer.locator(".wr-tensor")).to_contain_text("computed within 3 · MatMul")
    assert statistic(explorer, "min") == pytest.approx(nested._snapshots["raw1"]["min"], rel=1e-3)
    find(explorer, "s1")
    explorer.get_by_role("button", name="1 snapshot").click()
    expect(rows(explorer, "snapshots")).to_contain_text(["raw1"])


def test_idle_layers_fold_and_an_alias_is_itself(show):
    nodes = [node("MatMul", "x w", "whole"), node("Slice", "whole zero one", "row", name="cut")]
    nodes += [node("MatMul", "row w", "z"), node("Softmax", "z", "y", name="last")]
    constants = {"zero": ints(0), "one": ints(1), "w": noise(32, 32)}
    planned = wr.plan(wr.load(build(nodes, {"x": noise(4, 32)}, "y whole", constants)))
    assert [layer.dispatches for layer in planned.layers] == [1, 0, 1, 1]
    explorer = show(planned)
    for key, layer in [("Home", 0), ("ArrowRight", 2)]:
        explorer.locator(".wr-map").press(key)
        expect_layer(explorer, layer)
    explorer.get_by_role("checkbox", name="Fold 1 idle layer").uncheck()
    explorer.locator(".wr-map").press("ArrowLeft")
    expect_layer(explorer, 1)
    find(explorer, "row")
    expect(explorer.locator(".wr-tensor dd")).to_contain_text(
        ["float32[1, 32], 128 B, intermediate", "layers 1–2", "a view of an earlier tensor's 512 B"]
    )
    expect(explorer.locator(".wr-values")).to_contain_text("A plan has no values")
    find(explorer, "softmax")
    expect_layer(explorer, 3)


def test_search_brings_a_small_match_into_view(show):
    nodes = [node("MatMul", f"h{n} w", f"h{n + 1}", name=f"product{n}") for n in range(600)]
    explorer = show(wr.plan(wr.load(build(nodes, {"h0": noise(4, 4)}, "h600", {"w": noise(4, 4)}))))
    find(explorer, "product300")
    expect_layer(explorer, 300)
    # Unzoomed, a layer is under two pixels wide.
    box = explorer.locator(".wr-time").bounding_box()
    explorer.page.mouse.move(box["x"] + (box["width"] + 56) / 2 + 4, box["y"] + 20)
    expect(explorer.locator(".wr-time .wr-tip b")).to_have_text("300 · MatMul")


def test_inside_control_flow(show):
    explorer = show(wr.plan(looping()[0]))
    find(explorer, "loop/body/twice")
    explorer.get_by_role("searchbox").press("Enter")
    expect(explorer.locator(".wr-tensor dl")).to_contain_text("round 2 of 3")
    operators = explorer.locator(".wr-graph .wr-operator")
    expect(operators).to_have_text(["5 · Elementwise", "6 · CumSum"])
    explorer = show(wr.plan(branching()[0]))
    expect(explorer.locator(".wr-notice")).to_contain_text("Planned for True")
    find(explorer, "product1")
    expect(explorer.locator(".wr-layer .wr-name")).to_have_text("choice/then_branch/product1")


def test_warm_up_is_flagged(show):
    x = wr.tensor(noise(4), open_device())
    with wr.record() as recorded:
        wr.sin(x).numpy()
    expect(show(recorded).locator(".wr-notice")).to_contain_text("the driver's warm-up")


def test_a_trace_of_version_1(show):
    explorer = show(wr.Trace.load(ROOT / "tests/released/trace.json"))
    expect(explorer.locator(".wr-nan")).to_contain_text("Not checked")
    assert {"Peak", "Speed", "Snapshots"} <= set(open_each_tab(explorer))
    expect(explorer.locator(".wr-weights")).to_contain_text("does not list them")
    expect(explorer.locator(".wr-latency, .wr-roofline")).to_have_count(0)


def test_a_diff(show, nested, software_device):
    model, inputs = blocks(prefix=f"/{IMAGE}")
    with wr.Worker(model, device=software_device, precision="float16") as worker:
        diff = nested.diff(worker.trace(inputs))
    view = show(diff)
    expect(view.locator(".wr-weight_bytes")).to_contain_text("168 KiB → 84 KiB")
    shown = float(view.locator(".wr-finding.wr-error b").inner_text())
    assert shown == pytest.approx(diff.output_errors["y"][1], rel=0.05)
    expect(rows(view, "changes")).to_have_count(6)
    view.get_by_role("combobox", name="Compare").select_option("weight_bytes")
    view.get_by_role("combobox", name="By").select_option("operator")
    view.get_by_role("searchbox").fill("matmul")
    expect(rows(view, "changes")).to_contain_text(["5 layers148 KiB74 KiB2.00× less"])
    view.page.set_viewport_size({"width": 360, "height": 800})
    assert view.page.evaluate("document.documentElement.scrollWidth") <= 360
