"""The notebooks run headless, and the widgets work in a real JupyterLab."""

import json
import os
import re
import secrets
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from browsing import chromium, click_on, expect_layer, point_at, statistic, watched_page
from nbclient import NotebookClient
from playwright.sync_api import expect
from traced import HOSTILE, hidden, layered

import wgpu_runtime as wr

TESTS = Path(__file__).parents[1]
#: The others need a large model or run for long, and are run by benchmarks/notebooks.py.
SMALL_NOTEBOOKS = ["quick_start", "tensors_and_the_allocator", "hunting_a_nan", "scripting"]


def notebook(*cells):
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    code = [nbformat.v4.new_code_cell(cell) for cell in cells]
    return nbformat.v4.new_notebook(cells=code, metadata={"kernelspec": kernel})


@pytest.fixture(autouse=True)
def private_jupyter(tmp_path, monkeypatch):
    """Kernels import this very package, and nothing of the user's Jupyter is read or written."""
    monkeypatch.setenv("PYTHONPATH", f"{Path(wr.__file__).parents[1]}{os.pathsep}{TESTS}")
    for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))


def execute(book, folder):
    NotebookClient(book, timeout=600, resources={"metadata": {"path": folder}}).execute()
    return [output for cell in book.cells for output in cell.get("outputs", ())]


@pytest.mark.parametrize("name", SMALL_NOTEBOOKS)
def test_notebook(name, tmp_path):
    path = TESTS.parent / "notebooks" / f"{name}.ipynb"
    outputs = execute(nbformat.read(path, 4), tmp_path)
    assert not [output.text for output in outputs if output.get("name") == "stderr"]


def test_running_a_cell_fifty_times_leaves_device_memory_level(tmp_path):
    setup = """
import wgpu_runtime as wr, traced
from wgpu_runtime.runtime import progress
progress._QUIET_SECONDS, levels = 0, []
"""
    cell = """
levels.append(wr.default_device().stats.total_bytes)
model, inputs = traced.layered()
worker = wr.Worker(model)
worker.trace(inputs)
"""
    book = notebook(setup, *[cell] * 50, "assert len(set(levels[2:])) == 1, levels")
    shown = [x.data for x in execute(book, tmp_path) if x.output_type == "execute_result"]
    assert len(shown) == 50
    assert {"application/vnd.jupyter.widget-view+json", "image/svg+xml"} <= set(shown[0])
    # The progress bar was there, and has been wiped.
    assert book.cells[1].outputs[0].data == {"text/html": "", "text/plain": ""}


@pytest.fixture
def lab(tmp_path):
    """The address and token of a JupyterLab on loopback that serves `tmp_path`."""
    token = secrets.token_hex(16)
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"),
        f"--port={20000 + os.getpid() % 10000}",
        f"--ServerApp.root_dir={tmp_path}",
        "--LabApp.expose_app_in_browser=True",
        # These would ask hosts on the internet.
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    log = tmp_path / "lab.log"
    with log.open("w") as file:
        environment = {**os.environ, "JUPYTER_TOKEN": token}
        server = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 120
        while "is running at" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        (found,) = (tmp_path / "jupyter_runtime_dir").glob("jpserver-*.json")
        yield json.loads(found.read_text())["url"], token
    finally:
        server.terminate()
        server.wait(60)


LAB_CELLS = (
    """
import numpy as np, wgpu_runtime as wr, traced
model, inputs = traced.layered(second=traced.HOSTILE)
worker = wr.Worker(model, optimize=False)
explorer = wr.widgets.LifetimeExplorer(worker.trace(inputs))
seen = []
explorer.observe(lambda change: seen.append(change.new), "tensor")
explorer""",
    'print("python has", explorer.layer, explorer.tensor, seen[0])',
    'explorer.layer, explorer.tensor = 2, "h2"',
    """
broken, bad = traced.with_nan(traced.HOSTILE)
display(wr.compare(model, inputs, optimize=False))
wr.widgets.Stepper(wr.Worker(broken, optimize=False), bad)""",
    "wr.widgets.PoolMonitor()",
    "kept = wr.tensor(np.ones(1 << 18, np.float32))\nwr.tensor(np.ones(1 << 20)).dispose()",
    """
with wr.record() as recorded:
    kept + 1
print(recorded.layers[0].name)
wr.Worker(model).trace(inputs).diff(wr.Worker(model, optimize=False).trace(inputs))""",
)


def test_the_widgets_in_jupyterlab(lab, tmp_path):
    address, token = lab
    nbformat.write(notebook(*LAB_CELLS), tmp_path / "drive.ipynb")
    model, inputs = layered(second=HOSTILE)
    with wr.Worker(model, optimize=False) as worker:
        trace = worker.trace(inputs)
    size = {"width": 1400, "height": 2600}
    with chromium() as browser, watched_page(browser, address, viewport=size) as page:

        def run(index):
            page.evaluate(
                """async index => {
                    const panel = jupyterapp.shell.currentWidget;
                    await panel.sessionContext.ready;
                    panel.content.activeCellIndex = index;
                    await jupyterapp.commands.execute("notebook:run-cell");
                }""",
                index,
            )
            return page.locator(".jp-CodeCell").nth(index).locator(".jp-OutputArea")

        page.goto(f"{address}lab/tree/drive.ipynb?token={token}")
        page.wait_for_selector(".jp-Notebook-ExecutionIndicator[data-status=idle]")
        explorer = run(0).locator(".wr-explorer[data-drawn]")
        expect_layer(explorer, trace.peak_layer)

        # Values are right although the tensor's bytes were reused.
        index = [x.name for x in trace.tensors].index(HOSTILE)
        assert any(x.reuses == index for x in trace.tensors)
        point_at(explorer, trace, HOSTILE)
        expect(explorer.locator(".wr-map .wr-tip b")).to_have_text(HOSTILE)
        click_on(explorer, trace, HOSTILE)
        assert statistic(explorer, "max") == pytest.approx(hidden(inputs, 1).max(), rel=1e-3)

        explorer.get_by_role("searchbox").fill("h4")
        explorer.get_by_role("searchbox").press("Enter")
        expect_layer(explorer, 4)
        explorer.get_by_role("slider", name="Layer").fill("6")
        explorer.locator(".wr-map").press("ArrowLeft")
        expect_layer(explorer, 5)
        expect(run(1)).to_contain_text(f"python has 5 h4 {HOSTILE}")
        run(2)
        expect_layer(explorer, 2)
        expect(explorer.locator(".wr-selection")).to_have_text("h2")

        stepper = run(3)
        expect(stepper).to_contain_text("All 8 tensors agree")
        stepper.get_by_role("button", name="Next layer").click()
        expect(stepper).to_contain_text("1 of 4 layers done")
        stepper.get_by_role("button", name="Run to first NaN").click()
        expect(stepper.locator("b", has_text=f"2 · Sub · {HOSTILE}")).to_be_visible()

        monitor = run(4)
        expect(monitor).to_contain_text("your code holds: 0")
        run(5)
        expect(monitor).to_contain_text("float32[262144]")
        expect(monitor).to_contain_text("Cell In[6], line 1")
        expect(monitor).to_contain_text("kept = wr.tensor(")
        expect(monitor).not_to_contain_text("cached 0 B")
        monitor.get_by_role("button", name="Trim").click()
        expect(monitor).to_contain_text("cached 0 B")

        diff = run(len(LAB_CELLS) - 1)
        expect(diff).to_contain_text(re.compile(r"Cell In\[\d+\], line 2"))
        expect(diff.locator(".wr-diff .wr-changes")).to_contain_text("product0")

        page.evaluate(
            'jupyterapp.commands.execute("apputils:change-theme", {theme: "JupyterLab Dark"})'
        )
        expect(explorer).to_have_attribute("data-theme", "dark")
        page.wait_for_timeout(500)  # JupyterLab hides the page for a moment.
        page.wait_for_function(
            """() => {
                const canvas = document.querySelector(".wr-map canvas");
                const { width, height } = canvas;
                return width && canvas.getContext("2d").getImageData(0, 0, width, height).data
                    .some(Boolean);
            }"""
        )

        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        explorer.get_by_role("searchbox").fill("h3")
        explorer.get_by_role("searchbox").press("Enter")
        expect(explorer.locator(".wr-values")).to_contain_text("If it was restarted, run this cell")
