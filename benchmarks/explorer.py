"""Times the explorer on a plan of 10,000 tensors, as an exported page in headless Chromium.

    python benchmarks/explorer.py [--tensors N]

It needs the `test` extra and Chromium, but no adapter. It fails if the first drawing takes over a
second, or if more than one frame in twenty takes over 34 ms (two refreshes) while scrubbing.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper
from playwright.sync_api import sync_playwright

import wgpu_runtime as wr

LOADS = 5
FRAMES = 300

# Milliseconds from the start of navigation until the frame with the first drawing is over.
FIRST_DRAWING = """
window.drawn = new Promise((done) => {
  const watcher = new MutationObserver(() => setTimeout(() => done(performance.now())));
  watcher.observe(document, { subtree: true, attributeFilter: ["data-drawn"] });
});
"""
# Acts once in each frame, and gives the frames' lengths.
EACH_FRAME = """async ([action, frames]) => {
  const slider = document.querySelector(".wr-scrubber input");
  const map = document.querySelector(".wr-map");
  const actions = {
    scrub(frame) {
      slider.value = Math.round((frame / frames) * slider.max);
      slider.dispatchEvent(new Event("input"));
    },
    zoom(frame) {
      const wheel = { deltaY: frame % 40 < 20 ? -20 : 20, ctrlKey: true, clientX: 600 };
      map.dispatchEvent(new WheelEvent("wheel", wheel));
    },
  };
  const stamps = [];
  for (let frame = 0; frame <= frames; frame++) {
    actions[action](frame);
    await new Promise(requestAnimationFrame);
    stamps.push(performance.now());
  }
  return stamps.slice(1).map((stamp, index) => stamp - stamps[index]);
}"""


def tangled_model(tensors: int) -> wr.Model:
    """Branches of several sizes whose products read far back, so that dozens are alive at once."""
    random = np.random.default_rng(0)
    sizes = (32, 64, 96, 128)
    branches = [[f"x{size}"] for size in sizes]
    nodes = []
    for index in range(tensors - len(sizes)):
        made = branches[random.integers(len(sizes))]
        reads = [made[-1], made[-min(len(made), random.integers(1, 40))]]
        made.append(f"/blocks.{index // 20}/product_{index % 20}/output")
        nodes.append(helper.make_node("MatMul", reads, [made[-1]]))

    def ends(position: int) -> list[ValueInfoProto]:
        return [
            helper.make_tensor_value_info(made[position], TensorProto.FLOAT, (size, size))
            for made, size in zip(branches, sizes, strict=True)
        ]

    graph = helper.make_graph(nodes, "tangle", ends(0), ends(-1))
    return wr.load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=10_000)
    trace = wr.plan(tangled_model(parser.parse_args().tensors))
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = Path(folder, "trace.html")
        start = time.perf_counter()
        trace.save(path)
        saving = 1000 * (time.perf_counter() - start)
        print(f"{trace}: saved in {saving:.0f} ms as {path.stat().st_size / 1e6:.1f} MB")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        drawings = []
        for _ in range(LOADS):
            for context in browser.contexts:
                context.close()
            page = browser.new_page(viewport={"width": 1200, "height": 1200})
            page.add_init_script(FIRST_DRAWING)
            page.goto(path.as_uri())
            drawings.append(page.evaluate("window.drawn"))
        drawing = statistics.median(drawings)
        print(f"First drawing: {drawing:.0f} ms (median of {LOADS}, slowest {max(drawings):.0f})")
        slow = {}
        for action in ("scrub", "zoom"):
            frames = page.evaluate(EACH_FRAME, [action, FRAMES])
            median, slow[action] = np.percentile(frames, [50, 95])
            print(f"Frames to {action}: median {median:.1f} ms, 95% within {slow[action]:.1f} ms")
        browser.close()
    if drawing > 1000 or slow["scrub"] > 34:
        raise SystemExit("The explorer is slower than its bounds.")


if __name__ == "__main__":
    main()
