// The model's own hierarchy as a tree, and its weights.
import {
  bytes, count, duration, group, h, hint, meter, nameText, panel, plural, scaled, shapeText, sum,
} from "./dom.js";
import { rowButton, Table } from "./table.js";

/** A chain of modules that have nothing but the next becomes one node. */
function moduleTree(store) {
  const [whole, ...rest] = store.trace.modules;
  const within = new Map();
  const works = ({ layers }) => layers.some((index) => store.layers[index].dispatches);
  for (const module of rest.filter(works)) {
    group(within, module.name.slice(0, Math.max(module.name.lastIndexOf("/"), 0)), module);
  }
  const build = (module, parent, depth) => {
    let inner = within.get(module.name) ?? [];
    const ownLayers = () => {
      const taken = new Set(inner.flatMap(({ layers }) => layers));
      return module.layers.filter((index) => !taken.has(index) && store.layers[index].dispatches);
    };
    while (depth && inner.length === 1 && !ownLayers().length) {
      [module, inner] = [inner[0], within.get(inner[0].name) ?? []];
    }
    const children = inner.map((child) => build(child, module.name, depth + 1));
    const own = ownLayers();
    // So that the rows below a module add up to it.
    if (children.length && own.length) children.push(ownRow(store, module, own, depth + 1));
    const label = depth ? module.name.slice(parent && parent.length + 1) : "The whole model";
    return { ...module, label, depth, children };
  };
  return build(whole, "", 0);
}

function ownRow(store, module, layers, depth) {
  const add = (key) => (module[key] === null ? null : sum(layers.map((at) => store.layers[at][key])));
  const own = new Set(layers);
  const read = store.trace.weights.filter(({ readers }) => readers.some((index) => own.has(index)));
  return {
    ...{ name: `${module.name || "the model"}, its own layers`, layers, depth, children: [] },
    ...{ label: `${plural(layers.length, "layer")} of its own`, isOwn: true },
    ...{ seconds: add("seconds"), flops: add("flops") },
    weight_bytes: sum(read.map((weight) => weight.nbytes)),
    peak_bytes: layers.reduce((most, index) => Math.max(most, store.live[index]), 0),
  };
}

export function modulesPanel(store) {
  if (store.trace.modules.length < 2) {
    return panel("modules", "Modules", hint("The names of this model's nodes show no hierarchy."));
  }
  const root = moduleTree(store);
  const open = new Set([root]);
  // Wrappers open by themselves.
  for (let node = root; node; open.add(node)) {
    const parents = node.children.filter((child) => child.children.length);
    node = parents.length === 1 && node.children.length < 6 ? parents[0] : null;
  }
  const toggle = (node, isOpen = !open.has(node)) => {
    open[isOpen ? "add" : "delete"](node);
    table.draw();
  };
  const label = (node) => {
    const onclick = (event) => {
      event.stopPropagation();
      toggle(node);
    };
    const onkeydown = (event) => {
      if (event.key !== "ArrowLeft" && event.key !== "ArrowRight") return;
      event.stopPropagation();
      toggle(node, event.key === "ArrowRight");
    };
    const state = { "aria-expanded": open.has(node), "aria-label": `Open ${node.label}`, onclick };
    return h(
      node.isOwn ? "div.branching.own" : "div.branching",
      { style: { paddingLeft: `${12 * node.depth}px` }, onkeydown },
      node.children.length ? h("button.plain.caret", state) : h("span.caret"),
      rowButton(node.label),
    );
  };
  const share = (title, key, text, isWide) => {
    const cell = (x) => meter(x[key] ? text(x[key]) : "–", x[key] / root[key]);
    return root[key] > 0 && { title, key: (x) => x[key], cell, width: isWide ? 104 : 90, isWide };
  };
  const visible = (node, compare) => {
    const children = open.has(node) ? [...node.children].sort(compare) : [];
    return [node, ...children.flatMap((child) => visible(child, compare))];
  };
  const table = new Table({
    columns: [
      { title: "Module", key: (x) => x.layers[0], cell: label },
      share("GPU time", "seconds", duration),
      share("Arithmetic", "flops", (value) => scaled(value, "FLOP"), store.timed),
      share("Weights", "weight_bytes", bytes, true),
      share("Live peak", "peak_bytes", bytes),
    ],
    rows: (compare) => visible(root, compare),
    isTree: true,
    onclick: (x) => (x.depth && store.marked?.label !== x.name ? store.showModule(x) : store.showAll()),
    isCurrent: (x) => store.marked?.label === x.name,
  });
  store.watch(["marked"], () => table.draw());
  const note = "A module's peak counts all that is alive while it runs. A shared weight counts in each reader.";
  return panel("modules", ["Modules", h("small", {}, "Click one to see its part of the map")], table.element, hint(note));
}

export function weightsPanel(store) {
  const { weights, weight_bytes: total } = store.trace;
  const heading = `${bytes(total)} of weights on the device`;
  if (!weights.length) return panel("weights", heading, hint("This trace does not list them."));
  const size = (chosen) => sum(chosen.map((weight) => weight.nbytes));
  const types = new Map();
  for (const weight of weights) group(types, weight.dtype, weight);
  const byType = [...types].map(([dtype, each]) => [size(each), dtype]).sort(([a], [b]) => b - a);
  const copies = weights.filter((weight) => weight.copy_of !== null);
  const twice = new Set(copies.flatMap((weight) => [weight, weights[weight.copy_of]]));
  const unread = weights.filter((weight) => !weight.readers.length);
  const remarks = (x) =>
    [twice.has(x) && "on the device twice", !x.readers.length && "not read"].filter(Boolean).join(", ");
  // Exporters leave many weights with only a number for a name.
  const reader = ({ readers: [first] }) =>
    first !== undefined && nameText(store.layers[first].module || store.layers[first].name);
  const stored = (x) => x.dtype + (x.packed ? ", packed" : "");
  const table = new Table({
    columns: [
      { title: "Weight", key: (x) => x.name, cell: (x) => rowButton(x.name) },
      (twice.size > 0 || unread.length > 0) && {
        ...{ title: "Note", key: remarks, width: "20%", isText: true },
        cell: (x) => h("span.warning", { title: remarks(x) }, remarks(x)),
      },
      { title: "Read in", cell: reader, width: "24%", isText: true, isWide: true },
      { title: "Shape", cell: (x) => shapeText(x.shape), width: 96, isWide: true },
      { title: "Stored as", key: stored, text: String, width: 124, isWide: true },
      { title: "Size", key: (x) => x.nbytes, cell: (x) => meter(bytes(x.nbytes), x.nbytes / weights[0].nbytes), width: 96 },
    ],
    rows: () => weights,
    sortBy: "Size",
    onclick: ({ readers }) => readers.length && store.showLayer(readers[0]),
  });
  const unlisted = total - size(weights);
  return panel(
    "weights",
    heading,
    hint(
      `${count(weights.length)} in all: ${byType.map(([n, dtype]) => `${bytes(n)} of ${dtype}`).join(", ")}. `,
      copies.length > 0 && h("b.warning", {}, `${bytes(size(copies))} repeat another weight in a second layout. `),
      unread.length > 0 && `${bytes(size(unread))} are not read in this run. `,
      unlisted > 0 && `A further ${bytes(unlisted)} serve the worker's runs for other outputs. `,
    ),
    table.draw(),
    weights.some((x) => x.packed) && hint("A packed weight is rearranged and padded for its kernel."),
  );
}
