// Puts the views together, with their controls and keys.
import { liveChart, memoryMap, timeChart } from "./charts.js";
import { bytes, choice, clamp, count, duration, fill, h, sum } from "./dom.js";
import { alivePanel, nameText, swatch, tensorPanel, timePanel } from "./panels.js";
import { Store } from "./store.js";
import { valuesPanel } from "./values.js";

const ZOOM_STEP = 1.6;
const PLAY_TICK_MILLISECONDS = 120;
const MOST_PLAY_TICKS = 250;
const KEYS =
  "←/→ layer · ↑/↓ tensor · Space play · P peak · / search · +/− zoom, with Alt for offsets · " +
  "Shift+arrows pan · 0 fit · Drag to pan · Ctrl+wheel to zoom, with Shift for offsets";

function summary(store) {
  const { trace } = store;
  const tile = (label, value, note, selector = "div.tile", attributes = {}) =>
    h(selector, attributes, h("small", {}, label), h("b", {}, value), h("small", {}, note));
  const dispatches = count(sum(store.layers.map((layer) => layer.dispatches)));
  const buffers = trace.buffer_sizes.length;
  const saving = (store.withoutReuse / (trace.peak_bytes || 1)).toFixed(1);
  const toPeak = { onclick: () => store.goTo(store.peakLayer), title: "Show the peak's tensors" };
  const peak = bytes(store.live[store.peakLayer] ?? 0);
  return h(
    "div.tiles",
    {},
    tile("Reserved", bytes(trace.peak_bytes), `in ${buffers} buffer${buffers === 1 ? "" : "s"}`),
    tile("Live peak", peak, `go to layer ${store.peakLayer} →`, "button.tile.peak", toPeak),
    tile("Without reuse", bytes(store.withoutReuse), `${saving}× as much`),
    trace.weight_bytes > 0 && tile("Weights", bytes(trace.weight_bytes), "not in the map"),
    store.timed
      ? tile("GPU time", duration(sum(store.costs)), `dispatches: ${dispatches}`)
      : tile("Dispatches", dispatches, "not timed"),
  );
}

function searchBox(store) {
  const status = h("small.found", { "aria-live": "polite" });
  let [found, current] = [[], -1];
  const oninput = () => {
    const query = input.value.trim().toLowerCase();
    const hits = ([name, tensors]) =>
      query && name.toLowerCase().includes(query) ? tensors.map((tensor) => [tensor, name]) : [];
    const isExact = ([, name]) => name.toLowerCase() === query;
    [found, current] = [[...store.holders].flatMap(hits), -1];
    found.sort((a, b) => isExact(b) - isExact(a));
    store.set({ matches: query ? new Set(found.map(([tensor]) => tensor)) : null });
    fill(status, query && `${count(found.length)} found`);
  };
  const onkeydown = (event) => {
    if (event.key !== "Enter" || !found.length) return;
    const next = event.shiftKey ? Math.max(current, 0) - 1 : current + 1;
    current = (next + found.length) % found.length;
    store.select(...found[current]);
    store.goTo(store.born);
    fill(status, `${current + 1} of ${count(found.length)}`);
  };
  const labels = { placeholder: "Search tensors, then Enter", "aria-label": "Search tensors" };
  const input = h("input.search", { type: "search", ...labels, oninput, onkeydown });
  return [input, status];
}

function zoomBy(store, factor, axis = "x") {
  const { view, selected } = store;
  const offset = selected ? selected.bottom + selected.nbytes / 2 : view.y;
  const at = clamp(store.layer + 0.5, view.x, view.x + view.width);
  store.zoom(axis, factor, axis === "x" ? at : offset);
}

function toolbar(store) {
  const button = (text, label, onclick) =>
    h("button", { "aria-label": label, title: label, onclick }, text);
  const colours = [["operator", "operator"], ["scope", "scope"]];
  return h(
    "div.controls",
    {},
    searchBox(store),
    h("span.spring"),
    choice("Colour by", colours, store.colourBy, (colourBy) => store.set({ colourBy })),
    h(
      "span.group",
      {},
      button("−", "Zoom out", () => zoomBy(store, 1 / ZOOM_STEP)),
      button("+", "Zoom in", () => zoomBy(store, ZOOM_STEP)),
      button("Fit", "Show everything", () => store.setView(store.wholeView())),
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
  const last = Math.max(store.layers.length - 1, 0);
  const oninput = () => store.goTo(slider.valueAsNumber);
  const slider = h("input", { type: "range", min: 0, max: last, "aria-label": "Layer", oninput });
  const play = h("button.play", { onclick: () => store.set({ playing: !store.playing }) });
  const label = h("div.layer");
  let timer;
  store.watch(["playing"], () => {
    clearInterval(timer);
    fill(play, store.playing ? "Pause" : "Play");
    if (!store.playing) return;
    if (store.layer === last) store.goTo(0);
    timer = setInterval(() => {
      store.goTo(store.layer + Math.ceil(last / MOST_PLAY_TICKS));
      if (store.layer === last) store.set({ playing: false });
    }, PLAY_TICK_MILLISECONDS);
  });
  store.watch(["layer"], () => {
    const layer = store.layers[store.layer];
    if (!layer) return fill(label, "Nothing was recorded.");
    slider.value = store.layer;
    slider.setAttribute("aria-valuetext", `${store.layer}, ${layer.op_type}`);
    const time = layer.seconds !== null && h("small", {}, duration(layer.seconds));
    fill(label, h("b", {}, `${store.layer} · ${layer.op_type}`), nameText(layer.name), time);
  });
  return [h("div.scrubber", {}, play, slider), label];
}

/** Whether the key meant something. */
function obey(store, root, { key, shiftKey, altKey }) {
  const { view } = store;
  const across = { ArrowLeft: -1, ArrowRight: 1 }[key] ?? 0;
  const up = { ArrowDown: -1, ArrowUp: 1 }[key] ?? 0;
  const jump = Math.ceil(view.width / 10);
  const actions = {
    Home: () => store.goTo(0),
    End: () => store.goTo(store.layers.length),
    PageUp: () => store.goTo(store.layer - jump),
    PageDown: () => store.goTo(store.layer + jump),
    " ": () => store.set({ playing: !store.playing }),
    p: () => store.goTo(store.peakLayer),
    "/": () => root.querySelector(".wr-search").focus(),
    "+": () => zoomBy(store, ZOOM_STEP, altKey ? "y" : "x"),
    "=": () => actions["+"](),
    "-": () => zoomBy(store, 1 / ZOOM_STEP, altKey ? "y" : "x"),
    0: () => store.setView(store.wholeView()),
    Escape: () => store.select(null),
  };
  if (shiftKey && (across || up)) {
    store.setView({ x: view.x + (across * view.width) / 5, y: view.y + (up * view.height) / 5 });
  } else if (across) {
    store.goTo(store.layer + across);
  } else if (up) {
    const alive = store.alive().sort((a, b) => up * (a.bottom - b.bottom));
    const next = alive[(alive.indexOf(store.selected) + 1) % alive.length];
    if (next) store.select(next, store.nameAt(next, store.layer));
  } else {
    const action = actions[key] ?? actions[key.toLowerCase()];
    action?.();
    return Boolean(action);
  }
  return true;
}

/** Follow the theme of JupyterLab or VS Code, or else the system's. */
function followTheme(store, root) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const update = () => {
    const { jpThemeLight, vscodeThemeKind } = document.body.dataset;
    const isLight = jpThemeLight ? jpThemeLight === "true" : vscodeThemeKind?.endsWith("light");
    root.dataset.theme = (isLight ?? !system.matches) ? "light" : "dark";
    store.touch("size");
  };
  const observer = new MutationObserver(update);
  const attributeFilter = ["data-jp-theme-light", "data-vscode-theme-kind"];
  observer.observe(document.body, { attributeFilter });
  system.addEventListener("change", update);
  update();
  return () => {
    observer.disconnect();
    system.removeEventListener("change", update);
  };
}

/** Draw a trace in `parent`. Gives its store, and the function that takes it down again. */
export function mount(parent, trace, palette, recompute = null) {
  const store = new Store(trace, palette);
  const sizes = `${count(store.layers.length)} layers, ${count(store.tensors.length)} tensors`;
  const caption = (text, ...more) => h("div.caption", {}, h("b", {}, text), more);
  const key = (name, text) => h("span", {}, h(`i.swatch.${name}`), text);
  const root = h(
    "div.explorer",
    // Or else JupyterLab would take the arrow keys for moving between cells.
    { "data-lm-suppress-shortcuts": "true" },
    h(
      "div.title",
      {},
      h("b", {}, trace.title || "Trace"),
      h("small", {}, [sizes, trace.adapter].filter(Boolean).join(" · ")),
    ),
    summary(store),
    toolbar(store),
    caption("Memory map", legend(store)),
    memoryMap(store),
    caption("Bytes", h("span.legend", {}, key("area", "live"), key("dashes", "reserved"))),
    liveChart(store),
    caption(store.timed ? "GPU time" : "Dispatches"),
    timeChart(store),
    scrubber(store),
    h(
      "div.panels",
      {},
      h("div.column", {}, alivePanel(store), tensorPanel(store)),
      h("div.column", {}, valuesPanel(store, recompute), timePanel(store)),
    ),
    h("small.keys", {}, KEYS),
  );
  root.classList.add("mathjax_ignore", "tex2jax_ignore");
  root.addEventListener("keydown", (event) => {
    const isTheirs = event.target.matches(`input, select${event.key === " " ? ", button" : ""}`);
    if (isTheirs || event.ctrlKey || event.metaKey || !obey(store, root, event)) return;
    event.preventDefault();
    event.stopPropagation();
  });
  parent.append(root);
  const stopFollowing = followTheme(store, root);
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
