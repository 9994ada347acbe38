// What is alive, the selected tensor with its neighbours, and where the time went.
import { costText } from "./charts.js";
import { bytes, choice, count, fill, h, largest, sum, typeText } from "./dom.js";

const PAGE_ROWS = 16;
const MOST_NEIGHBOURS = 24;
const TIME_ROWS = 10;

export const swatch = (colour) => h("i.swatch", { style: { background: colour } });

/** A long name loses its start, since its end tells it from the others. */
export const nameText = (name) => h("span.name", { title: name }, h("bdi", {}, name));

export function panel(name, heading, ...children) {
  return h(`section.panel.${name}`, { tabindex: -1 }, h("div.heading", {}, heading), ...children);
}

export function alivePanel(store) {
  const columns = {
    Tensor: (x) => store.nameAt(x, store.layer),
    Shape: (x) => store.shapeOf(x, store.nameAt(x, store.layer)).reduce((a, b) => a * b, 1),
    Size: (x) => x.nbytes,
    Layers: (x) => x.first,
  };
  let [sortBy, direction, limit] = ["Size", -1, PAGE_ROWS];
  const [heading, head, body, more] = [h("span"), h("tr"), h("tbody"), h("div")];

  function header(title) {
    const onclick = () => {
      [sortBy, direction] = [title, title === sortBy ? -direction : 1];
      draw();
    };
    const order = title !== sortBy ? null : direction > 0 ? "ascending" : "descending";
    const button = h("button.plain", { onclick, "data-key": title }, title);
    return h("th", { "aria-sort": order }, button);
  }

  function row(tensor) {
    const name = store.nameAt(tensor, store.layer);
    const shape = store.shapeOf(tensor, name);
    const label = [swatch(store.colour(tensor)), nameText(name)];
    return h(
      tensor === store.selected ? "tr.current" : "tr",
      { onclick: () => store.select(tensor, name) },
      h("td", {}, h("button.plain", { "data-key": name }, label)),
      h("td", { title: typeText(tensor.dtype, shape) }, shape.join("×") || "scalar"),
      h("td", {}, bytes(tensor.nbytes)),
      h("td", {}, `${tensor.first}–${tensor.last}`),
    );
  }

  function draw() {
    const key = columns[sortBy];
    const alive = store.alive().map((tensor) => [key(tensor), tensor]);
    alive.sort(([a], [b]) => direction * (a < b ? -1 : a > b ? 1 : 0));
    const tensors = `${count(alive.length)} tensor${alive.length === 1 ? "" : "s"}`;
    const total = h("small", {}, `${bytes(store.live[store.layer] ?? 0)} in ${tensors}`);
    fill(heading, `Alive at layer ${store.layer} `, total);
    fill(head, Object.keys(columns).map(header));
    fill(body, alive.slice(0, limit).map(([, tensor]) => row(tensor)));
    const onclick = () => {
      limit *= 5;
      draw();
    };
    const left = alive.length - limit;
    fill(more, left > 0 && h("button", { onclick, "data-key": "more" }, `${count(left)} more…`));
  }

  store.watch(["layer", "selected", "colourBy"], draw);
  const table = h("table", {}, h("thead", {}, head), body);
  const onscroll = ({ target }) => {
    const isAtEnd = target.scrollTop + 2 * target.clientHeight > target.scrollHeight;
    if (isAtEnd) more.firstChild?.click();
  };
  return panel("alive", heading, h("div.scroll", { onscroll }, table, more));
}

export function tensorPanel(store) {
  const body = h("div");
  const walk = (name, layer) => {
    store.selectName(name, layer);
    store.goTo(layer);
  };

  function tensorNode(name, layer) {
    if (!store.holders.has(name)) {
      return h("span.node.constant", { title: "A weight, or a value on the host" }, nameText(name));
    }
    return h("button.node", { onclick: () => walk(name, layer) }, nameText(name));
  }

  function layerNode(index) {
    const { op_type: operator, name, sources } = store.layers[index];
    const title = [name, ...(sources.length > 1 ? ["fused from:", ...sources] : [])].join("\n");
    const attributes = { title, onclick: () => store.goTo(index) };
    return h("button.node.operator", attributes, `${index} · ${operator}`);
  }

  const edge = () => h("div.edge", { "aria-hidden": "true" });
  const rank = (items, draw) => {
    const left = items.length - MOST_NEIGHBOURS;
    const shown = items.slice(0, MOST_NEIGHBOURS).map(draw);
    return h("div.rank", {}, shown, left > 0 && h("small", {}, `and ${count(left)} more`));
  };

  function graph() {
    const { name, born, selected } = store;
    // A loop, or a second run, writes the same name again.
    const writers = store.writers.get(name) ?? [];
    const producer = writers.findLast((index) => index <= born) ?? selected.producer;
    const next = writers.find((index) => index > born) ?? Infinity;
    const readers = (store.readers.get(name) ?? []).filter((i) => i >= (producer ?? 0) && i < next);
    const inputs = producer === null ? [] : [...new Set(store.layers[producer].inputs)];
    const branch = (index) => {
      const results = store.layers[index].outputs.map((output) => tensorNode(output, index));
      return h("div.branch", {}, edge(), layerNode(index), edge(), results);
    };
    return h(
      "div.graph",
      { role: "group", "aria-label": "Producer and readers" },
      inputs.length > 0 && [rank(inputs, (input) => tensorNode(input, producer)), edge()],
      producer !== null && [layerNode(producer), edge()],
      h("span.node.current", {}, nameText(name)),
      rank(readers, branch),
    );
  }

  function facts() {
    const { selected: x, name } = store;
    const before = store.tensors[x.reuses];
    const link = (tensor, text) =>
      h("button.plain.link", { onclick: () => store.select(tensor, text) }, nameText(text));
    const others = x.names.filter((other) => other !== name).slice(0, MOST_NEIGHBOURS);
    const end = x.released_by === null ? "outlives the trace" : `released by ${x.released_by}`;
    const rows = [
      ["Type", `${typeText(x.dtype, store.shapeOf(x, name))}, ${bytes(x.nbytes)}, ${x.scope}`],
      ["Place", `buffer ${x.buffer}, offset ${count(x.offset)}`],
      ["Life", `layers ${x.first}–${x.last}, ${end}`],
      before && ["Reuses", link(before, before.name)],
      others.length > 0 && ["Aliases", others.map((other) => link(x, other))],
      x.readbacks.length > 0 && ["Read back", `at layer ${x.readbacks.join(", ")}`],
    ];
    const pair = ([term, text]) => [h("dt", {}, term), h("dd", {}, text)];
    return h("dl", {}, rows.filter(Boolean).map(pair));
  }

  store.watch(["selected", "name"], () => {
    if (store.selected) fill(body, h("div.selection", {}, store.name), facts(), graph());
    else fill(body, h("p.hint", {}, "Click a tensor to see its neighbours."));
  });
  return panel("tensor", "Tensor", body);
}

export function timePanel(store) {
  const body = h("div");
  const total = sum(store.costs);

  /** Rows of [label, operator, cost, the layer to go to]. */
  function rows(by) {
    const layers = store.layers.map((x, index) => [x.name, x.op_type, store.costs[index], index]);
    layers.sort((a, b) => b[2] - a[2]);
    if (by === "layer") return layers;
    const operators = new Map();
    for (const [, operator, cost, index] of layers) {
      if (!operators.has(operator)) operators.set(operator, [operator, operator, 0, index]);
      operators.get(operator)[2] += cost;
    }
    return [...operators.values()].sort((a, b) => b[2] - a[2]);
  }

  function draw(by) {
    const shown = rows(by).filter((row) => row[2] > 0).slice(0, TIME_ROWS);
    const most = largest(shown.map((row) => row[2]));
    const bar = ([label, operator, cost, index]) => {
      const style = { width: `${(100 * cost) / most}%`, background: store.operatorColour(operator) };
      return h(
        "button.plain.bar",
        { onclick: () => store.goTo(index) },
        nameText(label),
        h("span", {}, h("i", { style })),
        h("span", {}, costText(store, cost)),
        h("small", {}, `${Math.round((100 * cost) / total)}%`),
      );
    };
    fill(body, shown.length ? shown.map(bar) : h("p.hint", {}, "Nothing was dispatched."));
  }

  draw("operator");
  const by = choice("by", [["operator", "operator"], ["layer", "layer"]], "operator", draw);
  return panel("costs", [store.timed ? "GPU time" : "Dispatches", by], body);
}
