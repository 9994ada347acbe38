// The three answers that come first: the peak, the slowest layer, and any NaN.
import { bytes, duration, finding, h, nameText, percent, placed, plural } from "./dom.js";

function peakFinding(store) {
  const { trace, peakLayer } = store;
  const [biggest] = trace.peak_tensors;
  if (!biggest) return finding("peak", "Peak of activations", "None", "No tensor is on the device");
  const onclick = () => {
    store.goTo(peakLayer);
    store.set({ tab: "Peak" });
  };
  const value = `${bytes(store.live[peakLayer])} at layer ${peakLayer}`;
  const beside = trace.weight_bytes ? `, beside ${bytes(trace.weight_bytes)} of weights` : "";
  return finding("peak", "Peak of activations", value, plural(trace.peak_tensors.length, "tensor") + beside, onclick);
}

function slowestFinding(store) {
  const [layer] = store.totals;
  if (!layer) return finding("slowest", "Slowest layer", "None", "Nothing was dispatched");
  const onclick = () => {
    store.showLayer(layer.index);
    store.set({ tab: "Speed" });
  };
  const { cost, timed, totalCost } = store;
  const label = timed ? "Slowest layer" : `Most ${cost.title.toLowerCase()} (not timed)`;
  const rounds = layer.rounds > 1 ? ` in ${layer.rounds} rounds` : "";
  const share = `${percent(layer.cost / totalCost)} of ${timed ? `${duration(totalCost)} on the GPU` : "all"}`;
  const value = `${layer.op_type}, ${cost.text(layer.cost)}${rounds}`;
  return finding("slowest", `${label} · ${share}`, value, nameText(placed(layer)), onclick);
}

function nanFinding(store) {
  const { first_nan: first, nan_outputs: outputs, values, kind } = store.trace;
  const found = first ?? values.find((digest) => digest.nans);
  if (found) {
    const onclick = () => {
      store.showName(found.name, found.layer ?? store.layer);
      store.set({ tab: "Tensors" });
    };
    const value = first ? `First at layer ${first.layer}, ${store.layers[first.layer].op_type}` : "In a snapshot";
    return finding("nan.alarm", "NaN", value, nameText(found.name), onclick);
  }
  if (outputs?.length) return finding("nan.alarm", "NaN", "In the outputs", nameText(outputs.join(", ")));
  if (outputs) return finding("nan", "NaN", "None in the outputs", "Other tensors were not searched");
  return finding("nan", "NaN", "Not checked", kind === "plan" ? "A plan has no values" : "This trace did not look");
}

export function findings(store) {
  const cold = store.layers.filter((layer) => layer.warm_up && layer.seconds !== null).length;
  const warmUp =
    `The times of ${plural(cold, "layer")} include the driver's warm-up of a new shader. ` +
    "Run the same code again for its real times.";
  return [
    h("div.findings", {}, peakFinding(store), slowestFinding(store), nanFinding(store)),
    [...(cold ? [warmUp] : []), ...store.trace.notes].map((note) => h("p.notice", {}, note)),
  ];
}
