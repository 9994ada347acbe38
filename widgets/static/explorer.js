// Puts the views together, with their controls and keys.
import { liveChart, memoryMap, timeChart, workText } from "./charts.js";
import { choice, clamp, count, fill, followTheme, frame, h, nameText, panel, placed, plural, swatch } from "./dom.js";
import { findings } from "./findings.js";
import { modulesPanel, weightsPanel } from "./modules.js";
import { searchBox } from "./search.js";
import { speedPanels } from "./speed.js";
import { Store } from "./store.js";
import { alivePanel, peakPanel, tensorPanel } from "./tensors.js";
import { snapshotsPanel, valuesPanel } from "./values.js";

const ZOOM_STEP = 1.6;
const PLAY_TICK_MILLISECONDS = 120;
const MOST_PLAY_TICKS = 250;
const KEYS = [
  ["← → Home End PageUp PageDown", "Change the layer"],
  ["↑ ↓, Esc", "Select a tensor that is alive, or none"],
  ["Space, P", "Play; go to the peak"],
  ["/, then Enter", "Search, and step through the matches"],
  ["+ −, or Ctrl+wheel", "Zoom. With Alt, or Shift+wheel, zoom the offsets"],
  ["Shift+arrows, or drag", "Pan"],
  ["0, or double-click", "Show everything"],
];

function zoomBy(store, factor, axis = "x") {
  const { view, selected } = store;
  const offset = selected ? selected.bottom + selected.nbytes / 2 : view.y;
  const at = clamp(store.axis.middle(store.layer), view.x, view.x + view.width);
  store.zoom(axis, factor, axis === "x" ? at : offset);
}

function toolbar(store) {
  const button = (text, label, onclick) =>
    h("button", { "aria-label": label, title: label, onclick }, text);
  const colours = [["operator", "operator"], ["scope", "scope"]];
  const widths = [["equal", "equal"], ["live", "bytes alive"], ["costs", store.cost.title]];
  const idle = store.isBusy.filter((isBusy) => !isBusy).length;
  const onchange = ({ target }) => store.arrange({ isFolded: target.checked });
  const folding = h(
    "label",
    { title: "Layers that only compute shapes or make views, with no work on the device" },
    h("input", { type: "checkbox", checked: "", onchange }),
    `Fold ${plural(idle, "idle layer")}`,
  );
  const chip = h("span.chip");
  store.watch(["marked"], () => {
    const label = store.marked?.label;
    fill(chip, label && button([nameText(label), "✕"], `Leave the module ${label}`, () => store.showAll()));
  });
  return h(
    "div.controls",
    {},
    searchBox(store),
    chip,
    h("span.spring"),
    idle > 0 && folding,
    choice("Width", widths, store.widths, (chosen) => store.arrange({ widths: chosen })),
    choice("Colour", colours, store.colourBy, (colourBy) => store.set({ colourBy })),
    h(
      "span.group",
      {},
      button("−", "Zoom out", () => zoomBy(store, 1 / ZOOM_STEP)),
      button("+", "Zoom in", () => zoomBy(store, ZOOM_STEP)),
      button("Fit", "Show everything", () => store.showAll()),
    ),
  );
}

function legend(store) {
  const element = h("span.legend");
  const entry = ([colour, label]) => h("span", {}, swatch(colour), label);
  store.watch(["colourBy"], () => fill(element, store.legend().map(entry)));
  return element;
}

function scrubber(store) {
  const last = () => Math.max(store.axis.columns.length - 1, 0);
  const isAtEnd = () => store.axis.ranks[store.layer] >= last();
  const oninput = () => store.goTo(store.axis.columns[slider.valueAsNumber] ?? 0);
  const slider = h("input", { type: "range", min: 0, "aria-label": "Layer", oninput });
  const play = h("button.play", { onclick: () => store.set({ playing: !store.playing }) });
  const [label, work] = [h("div.layer"), h("small.work")];
  let timer;
  store.watch(["playing"], () => {
    clearInterval(timer);
    fill(play, store.playing ? "Pause" : "Play");
    if (!store.playing) return;
    if (isAtEnd()) store.goTo(0);
    timer = setInterval(() => {
      store.step(Math.ceil(last() / MOST_PLAY_TICKS));
      if (isAtEnd()) store.set({ playing: false });
    }, PLAY_TICK_MILLISECONDS);
  });
  store.watch(["layer", "isFolded"], () => {
    const layer = store.layers[store.layer];
    if (!layer) return fill(label, "Nothing was recorded.");
    Object.assign(slider, { max: last(), value: store.axis.ranks[store.layer] });
    slider.setAttribute("aria-valuetext", `${store.layer}, ${layer.op_type}`);
    fill(label, h("b", {}, `${store.layer} · ${layer.op_type}`), nameText(placed(layer)));
    const nodes = layer.sources.map((name) => name.slice(name.lastIndexOf("/") + 1));
    const fused = nodes.length > 1 && `fused from ${nodes.join(", ")}`;
    fill(work, [store.roundText(store.layer), workText(layer), fused].filter(Boolean).join(" · "));
    work.title = layer.sources.join("\n");
  });
  return [h("div.scrubber", {}, play, slider), label, work];
}

/** All start closed, and each is built when it is first opened. */
function tabs(store, recompute) {
  const { trace } = store;
  const keys = KEYS.map(([key, meaning]) => [h("dt", {}, key), h("dd", {}, meaning)]);
  const tensors = () => {
    const left = h("div.column", {}, alivePanel(store), tensorPanel(store));
    return h("div.pair", {}, left, valuesPanel(store, recompute));
  };
  const builders = Object.entries({
    Tensors: tensors,
    Peak: trace.peak_tensors.length && (() => peakPanel(store)),
    Speed: store.totalCost && (() => speedPanels(store)),
    Modules: trace.kind !== "record" && (() => modulesPanel(store)),
    Weights: trace.weight_bytes && (() => weightsPanel(store)),
    Snapshots: trace.values.length && (() => snapshotsPanel(store)),
    Keys: () => panel("keys", "With the map in focus", h("dl", {}, keys)),
  }).filter(([, build]) => build);
  const parts = builders.map(([name, build]) => {
    const onclick = () => store.set({ tab: store.tab === name ? null : name });
    const [button, body] = [h("button.plain", { onclick }, name), h("div.column")];
    store.watch(["tab"], () => {
      button.setAttribute("aria-expanded", store.tab === name);
      body.hidden = store.tab !== name;
      if (!body.hidden && !body.firstChild) fill(body, build());
    });
    return [button, body];
  });
  const bar = h("div.tabs", { role: "group", "aria-label": "Details" }, parts.map(([button]) => button));
  return [bar, parts.map(([, body]) => body)];
}

/** Whether the key meant something. */
function obey(store, root, { key, shiftKey, altKey }) {
  const { view } = store;
  const across = { ArrowLeft: -1, ArrowRight: 1 }[key] ?? 0;
  const up = { ArrowDown: -1, ArrowUp: 1 }[key] ?? 0;
  const jump = Math.ceil(store.axis.within(view).length / 10);
  const actions = {
    Home: () => store.goTo(0),
    End: () => store.goTo(store.layers.length),
    PageUp: () => store.step(-jump),
    PageDown: () => store.step(jump),
    " ": () => store.set({ playing: !store.playing }),
    p: () => store.goTo(store.peakLayer),
    "/": () => root.querySelector(".wr-search").focus(),
    "+": () => zoomBy(store, ZOOM_STEP, altKey ? "y" : "x"),
    "=": () => actions["+"](),
    "-": () => zoomBy(store, 1 / ZOOM_STEP, altKey ? "y" : "x"),
    0: () => store.showAll(),
    Escape: () => store.select(null),
  };
  if (shiftKey && (across || up)) {
    store.setView({ x: view.x + (across * view.width) / 5, y: view.y + (up * view.height) / 5 });
  } else if (across) {
    store.step(across);
  } else if (up) {
    const alive = store.alive().sort((a, b) => up * (a.bottom - b.bottom));
    const next = alive[(alive.indexOf(store.selected) + 1) % alive.length];
    if (next) store.select(next, store.partAt(next, store.layer).name);
  } else {
    const action = actions[key] ?? actions[key.toLowerCase()];
    action?.();
    return Boolean(action);
  }
  return true;
}

/** In a table, ↑ and ↓ go from row to row. */
function walkRows({ key, target }) {
  const row = target.closest("tbody tr");
  const next = { ArrowUp: "previousElementSibling", ArrowDown: "nextElementSibling" }[key];
  if (row && next) row[next]?.querySelector(".wr-row")?.focus();
  return Boolean(row && next);
}

/** Draw a trace in `parent`. Gives its store, and the function that takes it down again. */
export function mount(parent, trace, palette, recompute = null) {
  const store = new Store(trace, palette);
  const sizes = `${count(store.layers.length)} layers, ${count(store.tensors.length)} tensors`;
  const origin = trace.kind === "plan" ? "a plan, with nothing run" : trace.adapter;
  const caption = (text, ...more) => h("div.caption", {}, h("b", {}, text), more);
  const key = (name, text) => h("span", {}, h(`i.swatch.${name}`), text);
  const root = frame(
    "div.explorer",
    h(
      "div.title",
      {},
      h("b", {}, trace.title || "Trace"),
      h("small", {}, [sizes, origin].filter(Boolean).join(" · ")),
    ),
    findings(store),
    toolbar(store),
    caption("Memory map", legend(store)),
    memoryMap(store),
    caption("Bytes", h("span.legend", {}, key("area", "live"), key("dashes", "reserved"))),
    liveChart(store),
    caption(store.cost.title),
    timeChart(store),
    scrubber(store),
    tabs(store, recompute),
  );
  root.addEventListener("keydown", (event) => {
    const isTheirs = event.target.matches(`input, select${event.key === " " ? ", button" : ""}`);
    if (isTheirs || event.ctrlKey || event.metaKey) return;
    if (!walkRows(event) && !obey(store, root, event)) return;
    event.preventDefault();
    event.stopPropagation();
  });
  parent.append(root);
  const stopFollowing = followTheme(root, () => store.touch("size"));
  const map = root.querySelector(".wr-map");
  let drawnWidth = 0;
  const resizes = new ResizeObserver(() => map.clientWidth !== drawnWidth && store.touch("size"));
  resizes.observe(map);
  store.watch(["size", "view"], () => {
    drawnWidth = map.clientWidth;
    if (drawnWidth) return (root.dataset.drawn = "true");
    // Nothing can be drawn while hidden, as JupyterLab is for a frame when its theme changes.
    resizes.unobserve(map);
    resizes.observe(map);
  });
  const unmount = () => {
    store.set({ playing: false });
    resizes.disconnect();
    stopFollowing();
  };
  return { store, unmount };
}
