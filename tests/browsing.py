"""Chromium, and the ways a user handles the explorer in it."""

import contextlib
import re
import shutil

from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 90_000
expect.set_options(timeout=PATIENCE_MS)


@contextlib.contextmanager
def chromium(*flags):
    """The one on PATH, or else Playwright's own."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=flags)
        try:
            yield browser
        finally:
            browser.close()


@contextlib.contextmanager
def watched_page(browser, allowed_prefix, **options):
    """A page that must log no error, open no dialog and load nothing from elsewhere."""
    page = browser.new_page(**{"viewport": {"width": 1200, "height": 1400}, **options})
    page.set_default_timeout(PATIENCE_MS)
    problems = []
    allowed = allowed_prefix, "data:", "blob:"
    page.on("console", lambda m: m.type == "error" and problems.append((m.text, m.location)))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: (problems.append("a dialog"), dialog.dismiss()))
    page.on("request", lambda r: r.url.startswith(allowed) or problems.append(r.url))
    try:
        yield page
        assert page.locator("img[src=x]").count() == 0
        assert not problems, problems
    finally:
        page.close()


def point_at(explorer, trace, name):
    """Move the mouse to where the whole map must show a tensor, in its first layer."""
    tensor = next(x for x in trace.tensors if x.name == name)
    chart = explorer.locator(".wr-map")
    chart.scroll_into_view_if_needed()
    box = chart.bounding_box()
    left, right, top, bottom = 62, 6, 7, 4
    across = (tensor.first + 0.5) / len(trace.layers)
    offset = sum(trace.buffer_sizes[: tensor.buffer]) + tensor.offset + tensor.nbytes / 2
    x = box["x"] + left + across * (box["width"] - left - right)
    y = box["y"] + top + (1 - offset / sum(trace.buffer_sizes)) * (box["height"] - top - bottom)
    explorer.page.mouse.move(x, y)
    return x, y


def click_on(explorer, trace, name):
    explorer.page.mouse.click(*point_at(explorer, trace, name))
    expect(explorer.locator(".wr-selection")).to_have_text(name)


def expect_layer(explorer, index):
    expect(explorer.locator(".wr-layer b")).to_have_text(re.compile(f"^{index} · "))


def open_tab(explorer, name):
    explorer.get_by_role("group", name="Details").get_by_role("button", name=name).click()


def statistic(explorer, label):
    stats = explorer.locator(".wr-stat")
    return float(stats.filter(has_text=label).locator("b").inner_text().replace(",", ""))
