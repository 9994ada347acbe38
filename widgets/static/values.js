// The selected tensor's statistics, histogram and heat map.
import { choice, clamp, count, fill, h, hint, largest, number, panel, plural, shapeText } from "./dom.js";
import { rowButton, Table } from "./table.js";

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

const SILENT_KERNEL =
  "The kernel has not answered. If it is running a cell, the values follow when that ends. " +
  "If it was restarted, run this cell again.";

/** Why a view that has no kernel to ask shows no values. */
function whyNoValues(store) {
  const { kind, values } = store.trace;
  if (kind === "plan") return ["A plan has no values, since nothing ran."];
  if (kind === "record") return ["A recording keeps no values."];
  const list = () => store.set({ tab: "Snapshots" });
  return [
    "This trace was saved, so it cannot run the model again. It holds ",
    values.length
      ? h("button.plain.link", { onclick: list }, plural(values.length, "snapshot"))
      : "no snapshots",
    ". To keep these values too, name the tensor in ",
    h("code", {}, "worker.trace(inputs, values=[…])"),
    ".",
  ];
}

/** `recompute(name, layer, onSilence)` promises a digest. It is null where there is no kernel. */
export function valuesPanel(store, recompute) {
  const [body, origin] = [h("div", { "aria-live": "polite" }), h("small")];
  const cache = new Map();
  let wanted;
  const say = (...text) => fill(body, hint(text));
  const show = (digest, how) => {
    fill(origin, [how, store.roundText(digest.layer, digest.name)].filter(Boolean).join(", "));
    fill(body, statistics(digest), histogram(digest), heatMap(digest));
  };

  async function fetchAndShow(key, name, layer) {
    say("Computing…");
    await new Promise((resolve) => setTimeout(resolve, SETTLE_MILLISECONDS));
    if (wanted !== key) return;
    try {
      const onSilence = () => wanted === key && say(SILENT_KERNEL);
      const digest = cache.get(key) ?? (await recompute(name, layer, onSilence));
      cache.set(key, digest);
      if (cache.size > CACHED_DIGESTS) cache.delete(cache.keys().next().value);
      if (wanted === key) show(digest, "recomputed from the inputs");
    } catch (error) {
      if (wanted === key) say(`No values. ${error.message}`);
    }
  }

  store.watch(["name", "selected", "tab"], () => {
    const { name, selected } = store;
    const layer = selected && (store.describe(selected, name).producer ?? selected.first);
    const key = JSON.stringify([name, layer]);
    if (key === wanted || store.tab !== "Tensors") return;
    wanted = key;
    fill(origin);
    const snapshot = store.snapshots.get(name);
    const isOtherRound = selected && store.roundText(layer, name) && snapshot?.layer !== layer;
    if (name === null) say("Click a tensor to see its values.");
    else if (snapshot && !(isOtherRound && recompute)) show(snapshot, "snapshot");
    else if (selected.scope === "scratch") say("Scratch is a kernel's working memory. It has no values to show.");
    else if (recompute) fetchAndShow(key, name, layer);
    else say(whyNoValues(store));
  });
  return panel("values", ["Values", origin], body);
}

export function snapshotsPanel(store) {
  const figure = (title, key, isWide) => ({ title, key: (x) => x[key], text: number, isWide });
  const table = new Table({
    columns: [
      { title: "Tensor", key: (x) => x.name, cell: (x) => rowButton(x.name) },
      { title: "Shape", cell: (x) => shapeText(x.shape), width: 120, isWide: true },
      figure("Min", "min", true),
      figure("Max", "max"),
      figure("NaN", "nans"),
    ],
    rows: () => store.trace.values,
    onclick: ({ name, layer }) => {
      store.showName(name, layer ?? store.layer);
      store.set({ tab: "Tensors" });
    },
  });
  return panel("snapshots", "Values that this trace holds", table.draw());
}
