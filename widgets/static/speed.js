// Where the time goes: the parts of the latency, the roofline, and the layers with most to gain.
import {
  duration, fill, group, h, hint, largest, meter, panel, percent, placed, plural, scaled, sum, swatch,
} from "./dom.js";
import { workText } from "./charts.js";
import { rowButton, Table } from "./table.js";

const PLOT = { height: 250, left: 56, right: 10, top: 10, bottom: 36 };
const MOST_DOTS = 1500;

function latencyPanel(store) {
  const { latency } = store.trace;
  const stops = new Set(store.tensors.flatMap((tensor) => tensor.readbacks));
  stops.delete(store.layers.length - 1);
  const parts = [
    store.timed && ["GPU work", latency.gpu, 0],
    [store.timed ? "Waits for readbacks" : "Waits for the GPU", latency.waits, 1],
    ["Transfers", latency.transfers, 2],
    ["Host", latency.host, 5],
  ].filter(Boolean);
  const piece = ([label, seconds, colour]) =>
    h("i", { title: label, style: { flexGrow: seconds / latency.total, background: store.palette[colour] } });
  // GPU work that overlaps the host's may leave nothing over for the waits.
  const figures = (seconds) =>
    seconds ? [h("b", {}, duration(seconds)), ` ${percent(seconds / latency.total)}`] : "too short to tell";
  const key = ([label, seconds, colour]) => h("span", {}, swatch(store.palette[colour]), `${label} `, figures(seconds));
  return panel(
    "latency",
    `A warm run takes ${duration(latency.total)}`,
    h("div.stack", { role: "img", "aria-label": "The parts of the latency" }, parts.map(piece)),
    h("div.legend", {}, parts.map(key)),
    hint(
      stops.size > 0 && `Before its end it stops ${plural(stops.size, "time")} to read a value back. `,
      store.timed && Math.abs(store.totalCost - latency.gpu) > 0.1 * latency.total &&
        `Timed one by one in another run, the layers take ${duration(store.totalCost)}.`,
    ),
  );
}

/** The least seconds in which this adapter could do a layer's arithmetic, and move its bytes. */
function floors({ flops, bytes_moved: moved }, rates) {
  return [flops / rates.flops_per_second, moved / rates.bytes_per_second];
}

function roofline(store, rates) {
  const dots = store.totals.filter((x) => x.flops && x.bytes_moved && x.seconds).slice(0, MOST_DOTS);
  const plot = h("div.plot", { style: { height: `${PLOT.height}px` } });
  const intensity = (x) => x.flops / x.bytes_moved;
  const speed = (x) => x.flops / x.seconds;
  const ridge = rates && rates.flops_per_second / rates.bytes_per_second;
  /** The whole decades around some values. */
  const decades = (values) => {
    const logs = values.filter(Boolean).map(Math.log10);
    return [Math.floor(Math.min(...logs) - 0.05), Math.ceil(Math.max(...logs) + 0.15)];
  };
  const across = decades([...dots.map(intensity), ridge]);
  const up = decades([...dots.map(speed), rates?.flops_per_second]);

  store.watch(["size", "tab", "layer", "marked"], () => {
    const width = plot.clientWidth;
    if (!width) return;
    const [right, floor] = [width - PLOT.right, PLOT.height - PLOT.bottom];
    const share = (value, [low, high]) => (Math.log10(value) - low) / (high - low);
    const x = (value) => PLOT.left + share(value, across) * (right - PLOT.left);
    const y = (value) => floor - share(value, up) * (floor - PLOT.top);
    const text = (left, top, anchor, content) => h("text", { x: left, y: top, "text-anchor": anchor }, content);
    const ticks = ([low, high]) => Array.from({ length: high - low + 1 }, (_, at) => 10 ** (low + at));
    const grid = [
      ticks(across).map((value) => [
        h("path.grid", { d: `M${x(value)} ${PLOT.top}V${floor}` }),
        text(x(value), floor + 14, x(value) > right - 9 ? "end" : "middle", String(Number(value.toPrecision(1)))),
      ]),
      ticks(up).map((value) => [
        h("path.grid", { d: `M${PLOT.left} ${y(value)}H${right}` }),
        text(PLOT.left - 5, y(value) + 4, "end", scaled(value, "")),
      ]),
    ];
    const roof = () => {
      const start = Math.max(10 ** across[0], 10 ** up[0] / rates.bytes_per_second);
      const top = y(rates.flops_per_second);
      return h("path.roof", { d: `M${x(start)} ${y(start * rates.bytes_per_second)}L${x(ridge)} ${top}H${right}` });
    };
    const dot = (layer) => {
      const isCurrent = store.layers[store.layer].name === layer.name;
      const attributes = {
        ...{ cx: x(intensity(layer)), cy: y(speed(layer)), fill: store.operatorColour(layer.op_type) },
        r: 2 + 7 * Math.sqrt(layer.seconds / dots[0].seconds),
        opacity: store.marked && !store.marked.layers.has(layer.index) ? 0.1 : 0.8,
        onclick: () => store.showLayer(layer.index),
      };
      const title = h("title", {}, `${layer.name}\n${layer.op_type} · ${workText(layer)}`);
      return h(isCurrent ? "circle.current" : "circle", attributes, title);
    };
    const box = { width, height: PLOT.height, role: "img", "aria-label": "Roofline: FLOP/s against FLOP per byte" };
    const caption = text((PLOT.left + right) / 2, floor + 30, "middle", "FLOP for each byte moved");
    fill(plot, h("svg", box, grid, caption, dots.map(dot), rates && roof()));
  });
  const note = rates
    ? `The line is what this adapter reached in a copy (${scaled(rates.bytes_per_second, "B/s")}) and in a ` +
      `large product (${scaled(rates.flops_per_second, "FLOP/s")}). Caches and fast algorithms can beat it.`
    : "The adapter's limits were not measured.";
  const heading = ["Roofline", h("small", {}, "FLOP/s of each layer; larger dots take longer")];
  return dots.length > 0 && panel("roofline", heading, plot, hint(note));
}

function gainsPanel(store, rates) {
  const { cost } = store;
  const isKnown = (x) => x.bytes_moved !== null && x.seconds !== null;
  const gain = (x) => (isKnown(x) ? Math.max(x.seconds - largest(floors(x, rates)), 0) : null);
  const limit = (x) => (isKnown(x) ? (([a, b]) => (a > b ? "arithmetic" : "memory"))(floors(x, rates)) : null);
  const most = rates && largest(store.totals.map(gain));
  const name = (x) => rowButton(placed(x) + (x.rounds > 1 ? ` ×${x.rounds}` : ""), swatch(store.operatorColour(x.op_type)));
  const table = new Table({
    columns: [
      { title: "Layer", key: (x) => x.index, cell: name },
      { title: "Operator", key: (x) => x.op_type, text: String, width: 120, isWide: true },
      rates && { title: "Its limit", key: limit, text: String, isWide: true },
      { title: cost.title, key: (x) => x.cost, text: cost.text, width: 92 },
      rates && { title: "To gain", key: gain, cell: (x) => meter(gain(x) ? duration(gain(x)) : "–", gain(x) / most) },
    ],
    rows: () => store.totals,
    sortBy: rates ? "To gain" : cost.title,
    onclick: ({ index }) => store.showLayer(index),
    isCurrent: (x) => x.name === store.layers[store.layer].name,
  });
  store.watch(["layer"], () => table.draw());
  const heading = rates ? ["Most to gain", h("small", {}, "if the layer ran at the roofline")] : "Layers";
  return panel("gains", heading, table.element);
}

function operatorsPanel(store) {
  const layers = new Map();
  for (const layer of store.totals) group(layers, layer.op_type, layer);
  const rows = [...layers].map(([name, each]) => ({ name, each, cost: sum(each.map((x) => x.cost)) }));
  const share = (x) => x.cost / store.totalCost;
  const table = new Table({
    columns: [
      { title: "Operator", key: (x) => x.name, cell: (x) => rowButton(x.name, swatch(store.operatorColour(x.name))) },
      { title: "Layers", key: (x) => x.each.length, text: String, width: 56, isWide: true },
      { title: store.cost.title, key: (x) => x.cost, text: store.cost.text, width: 92 },
      { title: "Share", cell: (x) => meter(percent(share(x)), share(x)) },
    ],
    rows: () => rows,
    sortBy: store.cost.title,
    onclick: ({ each }) => store.showLayer(each[0].index),
  });
  return panel("costs", "By operator", table.draw());
}

export function speedPanels(store) {
  const rates = store.timed && store.trace.rates;
  const plot = roofline(store, rates);
  return [
    store.trace.latency && latencyPanel(store),
    plot ? h("div.pair", {}, plot, operatorsPanel(store)) : operatorsPanel(store),
    gainsPanel(store, rates),
  ];
}
