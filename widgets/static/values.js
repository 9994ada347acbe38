// The selected tensor's statistics, histogram and heat map.
import { choice, clamp, count, fill, h, largest, number } from "./dom.js";
import { panel } from "./panels.js";

// Blue against orange, and lightness, are what every kind of colour vision keeps.
const DIVERGING = [[5, 48, 97], [67, 147, 195], [247, 247, 247], [230, 145, 40], [127, 59, 8]];
const SEQUENTIAL = [[0, 32, 77], [65, 77, 107], [124, 123, 120], [188, 175, 111], [255, 234, 70]];
const NOT_A_NUMBER = [255, 0, 200];
const INFINITE = [0, 200, 110];
const SATURATED_SHARE = 0.01;
const CACHED_DIGESTS = 4;
// Stepping through tensors by key should not start a run for each.
const SETTLE_MILLISECONDS = 120;

function shade(stops, fraction) {
  const at = clamp(fraction, 0, 1) * (stops.length - 1);
  const low = Math.min(Math.floor(at), stops.length - 2);
  return stops[low].map((value, channel) => value + (stops[low + 1][channel] - value) * (at - low));
}

function decode(text) {
  const raw = atob(text);
  const data = new Uint8Array(raw.length);
  for (let index = 0; index < raw.length; index++) data[index] = raw.charCodeAt(index);
  return new Float32Array(data.buffer);
}

function statistics(digest) {
  const entry = (label, text, isAlarming) =>
    h(isAlarming ? "div.stat.alarm" : "div.stat", {}, h("small", {}, label), h("b", {}, text));
  return h(
    "div.stats",
    {},
    ["min", "max", "mean"].map((key) => entry(key, number(digest[key]))),
    entry("NaN", count(digest.nans), digest.nans),
    entry("infinite", count(digest.infinities), digest.infinities),
  );
}

function histogram({ histogram: bins, min, max }) {
  if (!bins.length) return null;
  const top = Math.log1p(largest(bins));
  const edge = (index) => number(min + (max / bins.length - min / bins.length) * index);
  const bar = (size, index) =>
    h("i", {
      title: `${edge(index)} to ${edge(index + 1)}: ${count(size)}`,
      style: { height: `${(100 * Math.log1p(size)) / top}%` },
    });
  const labels = [number(min), "counts, log scale", number(max)];
  return [
    h("div.histogram", { role: "img", "aria-label": "Histogram" }, bins.map(bar)),
    h("div.ends", {}, labels.map((text) => h("small", {}, text))),
  ];
}

function heatMap(digest) {
  const sample = decode(digest.sample);
  if (!sample.length) return null;
  const { shape, steps } = digest;
  const dims = shape.map((dim, axis) => Math.ceil(dim / steps[axis]));
  const strides = dims.map((_, axis) => dims.slice(axis + 1).reduce((a, b) => a * b, 1));
  const long = [...dims.keys()].filter((axis) => dims[axis] > 1);
  // With fewer than two long axes, one of these is undefined and has length 1.
  let [rows, columns] = [long.at(-2), long.at(-1)];
  const position = dims.map(() => 0);
  const [controls, scale] = [h("div.controls"), h("div.ends")];
  const readout = h("small.readout");
  const canvas = h("canvas.heat", { role: "img", "aria-label": "Heat map of the slice" });

  const range = (axis, cell) => {
    const [from, to] = [cell * steps[axis], Math.min((cell + 1) * steps[axis], shape[axis])];
    return to - from > 1 ? `${from}:${to}` : `${from}`;
  };
  const cellAt = (row, column) =>
    position.map((cell, axis) => (axis === rows ? row : axis === columns ? column : cell));
  const offsetOf = (cell) => cell.reduce((total, at, axis) => total + at * strides[axis], 0);
  const describe = () => {
    const at = (cell, axis) => (axis === rows || axis === columns ? ":" : range(axis, cell));
    const block = ` · each cell is the extreme of a ${steps.join("×")} block`;
    fill(readout, `[${position.map(at).join(", ")}]`, largest(steps) > 1 && block);
  };

  function paint() {
    const [height, width] = [dims[rows] ?? 1, dims[columns] ?? 1];
    const [origin, down, across] = [offsetOf(cellAt(0, 0)), strides[rows], strides[columns]];
    const slice = Float32Array.from({ length: height * width }, (_, index) => {
      const [row, column] = [Math.floor(index / width), index % width];
      return sample[origin + row * (down ?? 0) + column * (across ?? 0)];
    });
    const finite = slice.filter(Number.isFinite).sort();
    // A few outliers would leave all the rest one colour.
    let tail = Math.floor(finite.length * SATURATED_SHARE);
    if (finite[tail] === finite.at(-1 - tail)) tail = 0;
    let [low, high] = [finite[tail] ?? 0, finite.at(-1 - tail) ?? 0];
    const stops = low < 0 && high > 0 ? DIVERGING : SEQUENTIAL;
    if (stops === DIVERGING) [low, high] = [Math.min(low, -high), Math.max(high, -low)];
    const shades = Array.from({ length: 256 }, (_, level) => shade(stops, level / 255));
    const image = new ImageData(width, height);
    image.data.fill(255);
    slice.forEach((value, index) => {
      const level = clamp(Math.round((255 * (value - low)) / (high - low || 1)), 0, 255);
      const odd = Number.isNaN(value) ? NOT_A_NUMBER : INFINITE;
      image.data.set(Number.isFinite(value) ? shades[level] : odd, 4 * index);
    });
    Object.assign(canvas, { width, height });
    // Square cells, as far as the panel has room for them.
    const tall = clamp(height * 24, 24, 168);
    const wide = Math.max((tall * (shape[columns] ?? 1)) / (shape[rows] ?? 1), 168);
    Object.assign(canvas.style, { height: `${tall}px`, maxWidth: `${wide}px` });
    canvas.getContext("2d").putImageData(image, 0, 0);
    const background = `linear-gradient(to right, ${stops.map((rgb) => `rgb(${rgb})`)})`;
    const key = (rgb, text) =>
      h("small", {}, h("i.swatch", { style: { background: `rgb(${rgb})` } }), text);
    fill(
      scale,
      h("small", {}, finite[0] < low && "≤ ", number(low)),
      h("i.ramp", { style: { background } }),
      h("small", {}, finite.at(-1) > high && "≥ ", number(high)),
      digest.nans > 0 && key(NOT_A_NUMBER, "NaN"),
      digest.infinities > 0 && key(INFINITE, "infinite"),
    );
    describe();
  }

  function slider(axis) {
    const oninput = (event) => {
      position[axis] = event.target.valueAsNumber;
      paint();
    };
    const limits = { min: 0, max: dims[axis] - 1, value: position[axis] };
    return h("label", {}, `axis ${axis}`, h("input", { type: "range", ...limits, oninput }));
  }

  function arrange(newRows, newColumns) {
    [rows, columns] = newRows === newColumns ? [columns, rows] : [newRows, newColumns];
    const axes = long.map((axis) => [axis, `axis ${axis} (${shape[axis]})`]);
    fill(
      controls,
      long.length > 2 && [
        choice("rows", axes, rows, (axis) => arrange(Number(axis), columns)),
        choice("columns", axes, columns, (axis) => arrange(rows, Number(axis))),
      ],
      long.filter((axis) => axis !== rows && axis !== columns).map(slider),
    );
    paint();
  }

  canvas.addEventListener("pointerleave", describe);
  canvas.addEventListener("pointermove", ({ offsetX, offsetY }) => {
    const index = (fraction, length) => clamp(Math.floor(fraction * length), 0, length - 1);
    const cell = cellAt(
      index(offsetY / canvas.clientHeight, canvas.height),
      index(offsetX / canvas.clientWidth, canvas.width),
    );
    const where = cell.map((at, axis) => range(axis, at)).join(", ");
    fill(readout, `[${where}] = ${number(sample[offsetOf(cell)])}`);
  });
  arrange(rows, columns);
  return [controls, canvas, scale, readout];
}

/** `recompute(name)` promises a digest. It is null where there is no kernel to ask. */
export function valuesPanel(store, recompute) {
  const [body, origin] = [h("div", { "aria-live": "polite" }), h("small")];
  const snapshots = new Map(store.trace.values.map((digest) => [digest.name, digest]));
  const cache = new Map();
  const hint = (...text) => fill(body, h("p.hint", {}, text));
  const show = (digest, how) => {
    fill(origin, how);
    fill(body, statistics(digest), histogram(digest), heatMap(digest));
  };

  async function fetchAndShow(name) {
    hint("Computing…");
    await new Promise((resolve) => setTimeout(resolve, SETTLE_MILLISECONDS));
    if (store.name !== name) return;
    try {
      const digest = cache.get(name) ?? (await recompute(name));
      cache.set(name, digest);
      if (cache.size > CACHED_DIGESTS) cache.delete(cache.keys().next().value);
      if (store.name === name) show(digest, "recomputed from the inputs");
    } catch (error) {
      if (store.name === name) hint(`Not captured. ${error.message}`);
    }
  }

  store.watch(["name"], () => {
    const { name, selected } = store;
    fill(origin);
    if (!selected) hint("Click a tensor to see its values.");
    else if (snapshots.has(name)) show(snapshots.get(name), "snapshot");
    else if (selected.scope === "scratch") hint("Not captured: scratch is no tensor of the model.");
    else if (recompute) fetchAndShow(name);
    else hint("Not captured. Name it in ", h("code", {}, "worker.trace(inputs, values=[…])"), ".");
  });
  return panel("values", ["Values", origin], body);
}
