// Two runs side by side: the totals, each layer's cost and error, and a table of the changes.
import {
  bytes, choice, duration, fill, finding, followTheme, frame, group, h, hint, largest, nameText, panel,
  placed, plural, shapeText, sum,
} from "./dom.js";
import { rowButton, Table } from "./table.js";

const MEASURES = {
  seconds: { title: "GPU time", text: duration, add: sum },
  nbytes: { title: "Bytes allocated", text: bytes, add: sum },
  peak_bytes: { title: "Live peak", text: bytes, add: largest },
  weight_bytes: { title: "Weights read", text: bytes, add: sum },
};
// The errors' axis, in powers of ten.
const [LEAST_ERROR, MOST_ERROR] = [-8, 0];
const MOST_STRIPES = 400;

const errorText = (error) => (error === 0 ? "0" : error === Infinity ? "NaN or ∞" : error.toExponential(1));
const badge = (side) => h(`span.badge.side${side}`, {}, "AB"[side]);

function changeText([a, b], less = "less", more = "more") {
  if (a === null || b === null) return a === b ? "–" : `only in ${a === null ? "B" : "A"}`;
  if (!a || !b) return a === b ? "the same" : `none in ${a ? "B" : "A"}`;
  const ratio = Math.max(a, b) / Math.min(a, b);
  return ratio < 1.005 ? "the same" : `${ratio.toFixed(ratio < 10 ? 2 : 0)}× ${b < a ? less : more}`;
}

function diffFindings({ sides, outputs, note }) {
  const total = (label, key, text, ...words) => {
    const pair = sides.map((side) => side[key]);
    if (pair.includes(null)) return null;
    return finding(key, label, `${text(pair[0])} → ${text(pair[1])}`, `B: ${changeText(pair, ...words)}`);
  };
  const [worst] = outputs.map(([name, error]) => [name, Number(error)]).sort((a, b) => b[1] - a[1]);
  const label = "Largest relative error of an output";
  return h(
    "div.findings",
    {},
    total("Latency", "latency", duration, "faster", "slower") ?? total("GPU time", "seconds", duration, "faster", "slower"),
    total("Weights", "weight_bytes", bytes),
    total("Reserved for activations", "peak_bytes", bytes),
    worst
      ? finding(worst[1] === Infinity ? "error.alarm" : "error", label, errorText(worst[1]), nameText(worst[0]))
      : finding("error", label, "Not compared", h("span", { title: note }, "See the note below")),
  );
}

/** Rows by "layer", "operator" or "module", each with a pair of figures and an error. */
function rowsBy(by, key, { rows, sides }) {
  const worst = (each) => {
    const errors = each.map((x) => x.error).filter((error) => error !== null);
    return errors.length ? largest(errors) : null;
  };
  const layers = rows.map((x) => {
    const error = x.relative_error === null ? null : Number(x.relative_error);
    return { ...x, name: placed(x), pair: x[key], error };
  });
  if (by === "layer") return layers;
  const groups = new Map();
  for (const row of layers) {
    const path = row.module.split("/").filter(Boolean);
    const names = by === "operator" ? [row.op_type] : path.map((_, at) => path.slice(0, at + 1).join("/"));
    for (const name of names) group(groups, name, row);
  }
  return [...groups].map(([name, each]) => {
    const known = (side) => each.map((x) => x.pair[side]).filter((value) => value !== null);
    const pair = sides.map((_, side) => (known(side).length ? MEASURES[key].add(known(side)) : null));
    return { name, op_type: plural(each.length, "layer"), pair, error: worst(each) };
  });
}

/** The layers in order, with A above the line and B below it, and then their errors. */
function stripes(rows, { title, text }) {
  const stride = Math.ceil(rows.length / MOST_STRIPES);
  const bins = [];
  for (let at = 0; at < rows.length; at += stride) bins.push(rows.slice(at, at + stride));
  const top = largest(rows.flatMap((row) => row.pair));
  const bar = (name, share) => h(`span.${name}`, {}, h("i", { style: { height: `${100 * share}%` } }));
  const chart = (name, labels, describe, draw) =>
    h(
      `div.stripes.${name}`,
      {},
      h("div.scale", {}, labels.map((label) => h("small", {}, label))),
      h("div.bins", { role: "img", "aria-label": `${name} by layer` }, bins.map((bin) =>
        h("div", { title: bin.map((x) => `${x.name}: ${describe(x)}`).join("\n") }, draw(bin)))),
    );
  const height = (error) => (Math.log10(error) - LEAST_ERROR) / (MOST_ERROR - LEAST_ERROR);
  const note = stride > 1 ? `each bar is the largest of ${stride} layers` : "in the order of the layers";
  return [
    h("div.caption", {}, h("b", {}, title), h("small", {}, note)),
    chart(
      "cost",
      [[badge(0), text(top)], "0", [badge(1), text(top)]],
      (x) => x.pair.map((value) => (value === null ? "–" : text(value))).join(" → "),
      (bin) => [0, 1].map((side) => bar(`side${side}`, largest(bin.map((x) => x.pair[side])) / top || 0)),
    ),
    rows.some((row) => row.error !== null) && [
      h("div.caption", {}, h("b", {}, "Relative error"), h("small", {}, "log scale; a gap is a layer that was not compared")),
      chart(
        "error",
        ["≥ 1", "1e-4", "≤ 1e-8"],
        (x) => (x.error === null ? "not compared" : errorText(x.error)),
        (bin) =>
          bin.some((x) => x.error !== null) &&
          bar("errors", Math.min(Math.max(height(largest(bin.map((x) => x.error))), 0.02), 1)),
      ),
    ],
  ];
}

function changesTable(rows, key) {
  const { text } = MEASURES[key];
  const top = largest(rows.flatMap((row) => row.pair));
  const figure = (side) => ({ title: "AB"[side], key: (x) => x.pair[side], text, width: 76 });
  const bars = ({ pair }) =>
    h("span.twin", {}, pair.map((value, side) => h(`i.side${side}`, { style: { width: `${(100 * value) / top || 0}%` } })));
  const name = (x) => Object.assign(rowButton(x.name), { title: x.nodes?.join("\n") ?? "" });
  const words = key === "seconds" ? ["faster", "slower"] : [];
  return new Table({
    columns: [
      { title: "Name", key: (x) => x.name, cell: name },
      { title: "", cell: (x) => x.op_type, width: 110, isWide: true },
      figure(0),
      figure(1),
      { title: " ", cell: bars, width: "12%", isWide: true },
      {
        ...{ title: "Change", width: 96, isWide: true },
        key: ({ pair: [a, b] }) => Math.abs(a - b),
        cell: (x) => changeText(x.pair, ...words),
      },
      rows.some((x) => x.error !== null) && { title: "Error", key: (x) => x.error, text: errorText, width: 68 },
    ],
    rows: () => rows,
    sortBy: "Change",
  }).draw();
}

/** Draw a diff in `parent`. Gives the function that takes it down again. */
export function mountDiff(parent, diff) {
  const { sides, rows } = diff;
  const keys = Object.keys(MEASURES).filter((key) => rows.some((row) => row[key].some(Boolean)));
  const hasBoth = (key) => [0, 1].every((side) => rows.some((row) => row[key][side] !== null));
  const offered = keys.filter(hasBoth);
  const state = { key: offered[0] ?? "nbytes", by: "layer", query: "" };
  const [charts, body] = [h("div"), h("div")];
  const update = (changes) => {
    const { key, by, query } = Object.assign(state, changes);
    if (!charts.firstChild || changes.key) fill(charts, stripes(rowsBy("layer", key, diff), MEASURES[key]));
    const isWanted = (x) => [x.name, x.op_type, ...(x.nodes ?? [])].some((text) => text.toLowerCase().includes(query));
    fill(body, changesTable(rowsBy(by, key, diff).filter(isWanted), key));
  };
  const describe = ({ title, adapter, inputs, largest_weight: dtype }, side) => {
    const shapes = [...new Set(inputs.map(([, shape]) => shapeText(shape)))].slice(0, 3).join(", ");
    const details = [shapes && `inputs ${shapes}`, dtype && `${dtype} weights`, adapter || "a plan"].filter(Boolean).join(" · ");
    return h("div.title", {}, h("b", {}, badge(side), title || "Trace"), h("small", {}, details));
  };
  const oninput = ({ target }) => update({ query: target.value.trim().toLowerCase() });
  const unmatched = rows.filter((row) => row.layers.some((layers) => !layers.length)).length;
  const controls = h(
    "div.controls",
    {},
    h("input.search", { type: "search", placeholder: "Filter by name or operator", "aria-label": "Filter", oninput }),
    h("span.spring"),
    choice("Compare", offered.map((key) => [key, MEASURES[key].title]), state.key, (key) => update({ key })),
    choice("By", ["layer", "operator", "module"].map((by) => [by, by]), state.by, (by) => update({ by })),
  );
  const root = frame(
    "div.explorer.diff",
    sides.map(describe),
    diffFindings(diff),
    sides.some((side) => side.warm_up) && h("p.notice", {}, "Some times include the driver's warm-up."),
    charts,
    controls,
    panel("changes", "Largest changes first", body),
    hint(diff.note, unmatched > 0 && ` ${unmatched} of ${plural(rows.length, "row")} are in only one run.`),
  );
  update({});
  parent.append(root);
  root.dataset.drawn = "true";
  return followTheme(root);
}
