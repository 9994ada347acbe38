// What is alive and why, and the selected tensor with its neighbours.
import {
  bytes, count, fill, h, hint, meter, nameText, panel, placed, plural, shapeText, sum, swatch, typeText,
} from "./dom.js";
import { rowButton, Table } from "./table.js";

const MOST_NEIGHBOURS = 24;

export function alivePanel(store) {
  const heading = h("span");
  const nameOf = (tensor) => store.partAt(tensor, store.layer).name;
  const shapeOf = (x) => x.alias_shapes[x.aliases.indexOf(nameOf(x))] ?? x.shape;
  const table = new Table({
    columns: [
      { title: "Tensor", key: nameOf, cell: (x) => rowButton(nameOf(x), swatch(store.colour(x))) },
      { title: "Shape", cell: (x) => shapeText(shapeOf(x)), width: "24%" },
      { title: "Size", key: (x) => x.nbytes, text: bytes },
      { title: "Layers", key: (x) => x.first, cell: (x) => `${x.first}–${x.last}`, isWide: true },
    ],
    rows: () => store.alive(),
    sortBy: "Size",
    onclick: (tensor) => store.select(tensor, nameOf(tensor)),
    isCurrent: (tensor) => tensor === store.selected,
  });
  store.watch(["layer", "selected", "colourBy", "tab"], () => {
    if (store.tab !== "Tensors") return;
    const total = `${bytes(store.live[store.layer] ?? 0)} in ${plural(store.alive().length, "tensor")}`;
    fill(heading, `Alive at layer ${store.layer} `, h("small", {}, total));
    table.draw();
  });
  return panel("alive", heading, table.element);
}

export function peakPanel(store) {
  const { trace, tensors, peakLayer } = store;
  const peak = store.live[peakLayer] ?? 0;
  const sizeOf = (row) => tensors[row.tensor].nbytes;
  const keeper = ({ reason, kept_by: index }) => {
    if (index === null) return reason;
    const onclick = (event) => {
      event.stopPropagation();
      store.goTo(index);
    };
    return h("button.plain.link", { onclick }, reason);
  };
  const keeperName = ({ kept_by: index }) => index !== null && nameText(placed(store.layers[index]));
  const without = (row) => (row.peak_without === peak ? "the same" : bytes(row.peak_without));
  const colour = (row) => store.colour(tensors[row.tensor], store.partAt(tensors[row.tensor], peakLayer));
  const table = new Table({
    columns: [
      { title: "Tensor", key: (x) => x.name, cell: (x) => rowButton(x.name, swatch(colour(x))) },
      { title: "Size", key: sizeOf, cell: (x) => meter(bytes(sizeOf(x)), sizeOf(x) / peak), width: 96, isWide: true },
      { title: "Why alive", cell: keeper, width: "32%", isText: true },
      { title: "That layer", cell: keeperName, width: "22%", isText: true, isWide: true },
      { title: "Peak without", key: (x) => x.peak_without, cell: without, width: 96 },
    ],
    rows: () => trace.peak_tensors,
    sortBy: "Size",
    onclick: (row) => store.showName(row.name, peakLayer),
    isCurrent: (row) => tensors[row.tensor] === store.selected,
  });
  store.watch(["selected", "colourBy"], () => table.draw());
  const total = sum(tensors.map((tensor) => tensor.nbytes));
  return panel(
    "why",
    `${bytes(peak)} are alive at layer ${peakLayer}`,
    hint(
      `The run reserves ${bytes(trace.peak_bytes)} in ${plural(trace.buffer_sizes.length, "buffer")}. `,
      `Without reuse its tensors would take ${bytes(total)}. Weights are in none of these figures.`,
    ),
    table.element,
    trace.peak_tensors.some((row) => row.peak_without > peak - sizeOf(row)) &&
      hint("Where the peak falls by less than a tensor's size, another layer then has the most."),
  );
}

export function tensorPanel(store) {
  const body = h("div");

  function tensorNode(name, layer) {
    if (!store.holders.has(name)) {
      return h("span.node.constant", { title: "A weight, or a value on the host" }, nameText(name));
    }
    return h("button.node", { onclick: () => store.showName(name, layer) }, nameText(name));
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

  function graph({ producer, readers }) {
    const inputs = producer === null ? [] : [...new Set(store.layers[producer].inputs)];
    const branch = (index) => {
      const results = store.layers[index].outputs.map((output) => tensorNode(output, index));
      return h("div.branch", {}, edge(), layerNode(index), results.length > 0 && edge(), results);
    };
    return h(
      "div.graph",
      { role: "group", "aria-label": "Producer and readers" },
      inputs.length > 0 && [rank(inputs, (input) => tensorNode(input, producer)), edge()],
      producer !== null && [layerNode(producer), edge()],
      h("span.node.current", {}, nameText(store.name)),
      rank(readers, branch),
    );
  }

  function facts(own) {
    const { selected: x, name } = store;
    const before = store.tensors[x.reuses];
    const link = (tensor, text) =>
      h("button.plain.link", { onclick: () => store.select(tensor, text) }, nameText(text));
    const others = [...new Set(x.names)].filter((other) => other !== name).slice(0, MOST_NEIGHBOURS);
    const end = x.released_by === null ? "outlives the trace" : `released by ${x.released_by}`;
    const size = own.nbytes !== null && bytes(own.nbytes);
    const isWritten = x.parts.some((part) => part.name === name);
    const role = name === x.name ? "its own" : `${isWritten ? "written over" : "a view of"} an earlier tensor's`;
    const round = store.roundText(own.producer, name);
    const rows = [
      ["Type", [typeText(own.dtype, own.shape), size, own.scope].filter(Boolean).join(", ")],
      ["Life", [`layers ${own.first}–${own.last}`, round, !others.length && end].filter(Boolean).join(", ")],
      others.length > 0 && ["Memory", `${role} ${bytes(x.nbytes)}, held for layers ${x.first}–${x.last}, ${end}`],
      ["Place", `buffer ${x.buffer}, offset ${count(x.offset)}`],
      others.length > 0 && ["Shared with", others.map((other) => link(x, other))],
      before && ["Reuses", link(before, before.name)],
      x.readbacks.length > 0 && ["Read back", `at layer ${x.readbacks.join(", ")}`],
    ];
    const pair = ([term, text]) => [h("dt", {}, term), h("dd", {}, text)];
    return h("dl", {}, rows.filter(Boolean).map(pair));
  }

  /** A snapshot of what has no place in the map. */
  function placeless({ dtype, shape, layer }) {
    const why = layer === null ? "It is a weight, or the host computes it." : "It is computed within ";
    return hint(`${typeText(dtype, shape)}. It has no memory in this run. ${why}`, layer !== null && layerNode(layer));
  }

  store.watch(["selected", "name"], () => {
    const { selected, name } = store;
    if (name === null) return fill(body, hint("Click a tensor to see its neighbours."));
    const own = selected && store.describe(selected, name);
    const details = own ? [facts(own), graph(own)] : placeless(store.snapshots.get(name));
    fill(body, h("div.selection", {}, name), details);
  });
  return panel("tensor", "Tensor", body);
}
