"""The exported explorer, driven in Chromium."""

import contextlib
import re

import numpy as np
import pytest
from browsing import chromium, click_on, expect_layer, open_tab, point_at, statistic, watched_page
from playwright.sync_api import expect
from traced import HOSTILE, hidden, layered, with_nan

import wgpu_runtime as wr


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


def test_a_dark_and_narrow_page(show, trace):
    explorer = show(trace, color_scheme="dark", viewport={"width": 360, "height": 800})
    expect(explorer).to_have_attribute("data-theme", "dark")
    assert explorer.page.evaluate("document.documentElement.scrollWidth") <= 360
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
