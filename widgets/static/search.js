// Finds tensors, layers, the ONNX nodes fused into them, and operators.
import { count, fill, h, plural } from "./dom.js";

/** Hits with the layer to go to and, for a tensor, its name. Exact ones first, idle ones last. */
function search(store, query) {
  const rate = (text) => (text.toLowerCase() === query ? 2 : Number(text.toLowerCase().includes(query)));
  const hits = [];
  store.layers.forEach(({ name, op_type: operator, sources, dispatches }, layer) => {
    const score = Math.max(rate(name), rate(operator), ...sources.map(rate));
    if (score) hits.push({ layer, score: score - (dispatches ? 0 : 0.5) });
  });
  for (const tensor of store.tensors) {
    tensor.names.forEach((name, at) => {
      const [score, layer] = [rate(name), at ? tensor.alias_layers[at - 1] : tensor.first];
      if (score) hits.push({ tensor, name, layer, score });
    });
  }
  for (const { name, layer } of store.trace.values) {
    if (rate(name) && !store.holders.has(name)) hits.push({ name, layer: layer ?? 0, score: rate(name) });
  }
  return hits.sort((a, b) => b.score - a.score || ("name" in a) - ("name" in b) || a.layer - b.layer);
}

export function searchBox(store) {
  const status = h("small.found", { "aria-live": "polite" });
  let [found, current] = [[], -1];
  const oninput = () => {
    const query = input.value.trim().toLowerCase();
    [found, current] = [query ? search(store, query) : [], -1];
    const layers = found.filter((hit) => !("name" in hit)).map((hit) => hit.layer);
    if (query) store.mark(layers, found.map((hit) => hit.tensor));
    else store.set({ marked: null });
    const counts = [[layers.length, "layer"], [found.length - layers.length, "tensor"]];
    const text = counts.filter(([n]) => n).map(([n, noun]) => plural(n, noun)).join(", ");
    fill(status, query && (text || "Nothing found"));
  };
  const onkeydown = (event) => {
    if (event.key !== "Enter" || !found.length) return;
    const next = event.shiftKey ? Math.max(current, 0) - 1 : current + 1;
    current = (next + found.length) % found.length;
    const hit = found[current];
    if ("name" in hit) store.showName(hit.name, hit.layer);
    else store.showLayer(hit.layer);
    fill(status, `${current + 1} of ${count(found.length)}`);
  };
  const labels = { placeholder: "Find a tensor, layer or operator", "aria-label": "Search" };
  const input = h("input.search", { type: "search", title: "Enter goes to the next match", ...labels, oninput, onkeydown });
  store.watch(["marked"], () => {
    if (!store.marked?.label) return;
    [input.value, found] = ["", []];
    fill(status);
  });
  return [input, status];
}
