// A trace with its indexes, and the state that all views share.
import { Axis } from "./axis.js";
import { clamp, count, duration, group, largest, scaled, sum } from "./dom.js";

const SCOPES = ["intermediate", "input", "output", "scratch", "user"];
// What ranks the layers: the first of these that the trace has.
const COSTS = [
  { key: "seconds", title: "GPU time", text: duration },
  { key: "flops", title: "Arithmetic", text: (value) => scaled(value, "FLOP") },
  { key: "dispatches", title: "Dispatches", text: count },
];
// Something is too small to see if it has less than this share of the view's width or height.
const LEAST_WIDTH = 1 / 150;
const LEAST_HEIGHT = 1 / 50;
// Where equal columns would fill less of the map than this, the layers with most alive get more room.
const LEAST_FILL = 0.1;
const STRAY_SHARE = 0.04;

/** The range of `[low, high, weight]` items without the few strays at its ends, with a margin. */
function bulkOf(items) {
  const spare = STRAY_SHARE * sum(items.map((item) => item[2]));
  const bound = (end, order) => {
    let passed = 0;
    return items.sort((a, b) => order * (a[end] - b[end])).find((x) => (passed += x[2]) >= spare)[end];
  };
  const [low, high] = [bound(0, 1), bound(1, -1)];
  return [low - (high - low) / 8, (high - low) * 1.25];
}

export class Store {
  constructor(trace, palette) {
    Object.assign(this, { trace, palette, layers: trace.layers, tensors: trace.tensors });
    this.snapshots = new Map(trace.values.map((digest) => [digest.name, digest]));
    [this.holders, this.writers, this.readers, this.rounds] = [1, 2, 3, 4].map(() => new Map());
    const changes = new Array(this.layers.length + 1).fill(0);
    // A call of user code has no sources, and is never folded away.
    this.isBusy = this.layers.map((layer) => layer.dispatches > 0 || !layer.sources.length);
    // The map stacks the buffers.
    let top = 0;
    this.bases = trace.buffer_sizes.map((size) => (top += size) - size);
    this.height = Math.max(top, 1);
    for (const tensor of this.tensors) {
      tensor.bottom = this.bases[tensor.buffer] + tensor.offset;
      tensor.names = [tensor.name, ...tensor.aliases];
      tensor.parts = this.partsOf(tensor);
      for (const name of tensor.names) group(this.holders, name, tensor);
      for (const index of [tensor.first, ...tensor.readbacks]) this.isBusy[index] = true;
      changes[tensor.first] += tensor.nbytes;
      changes[tensor.last + 1] -= tensor.nbytes;
    }
    this.layers.forEach((layer, index) => {
      for (const name of layer.outputs) group(this.writers, name, index);
      for (const name of new Set(layer.inputs)) group(this.readers, name, index);
      group(this.rounds, layer.name, index);
    });
    let total = 0;
    this.live = changes.slice(0, -1).map((change) => (total += change));
    this.peakLayer = Math.max(this.live.indexOf(largest(this.live)), 0);
    this.cost = COSTS.find(({ key }) => this.layers.some((layer) => layer[key])) ?? COSTS.at(-1);
    this.costs = this.layers.map((layer) => layer[this.cost.key] ?? 0);
    this.totalCost = sum(this.costs);
    this.timed = this.cost.key === "seconds";

    this.layer = this.peakLayer;
    this.name = this.selected = this.hovered = this.tab = null;
    // The layers and tensors that a search or a module picks out, or null for all.
    this.marked = null;
    this.watchers = [];
    this.changed = new Set();
    this.operatorColours = this.rankOperators();
    this.colourBy = "operator";
    const alive = this.live.filter((_, index) => this.isBusy[index]);
    const isSparse = sum(alive) < LEAST_FILL * alive.length * this.live[this.peakLayer];
    this.arrange({ isFolded: true, widths: isSparse ? "live" : "equal" });
  }

  /** The stretches of a tensor's life between the layers that write over it. */
  partsOf({ name, first, last, producer, aliases, alias_layers: aliasLayers, scope }) {
    const made = producer === null ? (scope === "input" ? "input" : "upload or copy") : null;
    const parts = [{ name, first, last, operator: made ?? this.layers[producer].op_type }];
    aliasLayers.forEach((since, index) => {
      const { dispatches, op_type: operator, outputs } = this.layers[since];
      if (!dispatches || since <= parts.at(-1).first || !outputs.includes(aliases[index])) return;
      parts.at(-1).last = since - 1;
      parts.push({ name: aliases[index], first: since, last, operator });
    });
    return parts;
  }

  partAt(tensor, layer) {
    return tensor.parts.findLast((part) => part.first <= layer) ?? tensor.parts[0];
  }

  /** One name of an allocation, with its own type, size, scope, life and neighbours. */
  describe(tensor, name) {
    // In a loop, one allocation may have the same name in round after round.
    const current = (x, at) => x === name && tensor.alias_layers[at] <= this.layer;
    const latest = tensor.aliases.findLastIndex(current);
    const at = latest >= 0 || name === tensor.name ? latest : tensor.aliases.indexOf(name);
    const first = at < 0 ? tensor.first : tensor.alias_layers[at];
    const writers = this.writers.get(name) ?? [];
    const ownProducer = at < 0 ? tensor.producer : null;
    const producer = ownProducer ?? writers.findLast((index) => index <= first) ?? null;
    const again = tensor.alias_layers.find((_, other) => other > at && tensor.aliases[other] === name);
    const next = writers.find((index) => index > (producer ?? first)) ?? again ?? Infinity;
    const reading = writers.length ? (this.readers.get(name) ?? []) : tensor.readers;
    const readers = reading.filter(
      (index) => index >= (producer ?? first) && index < next && this.layers[index].inputs.includes(name),
    );
    const becomesOutput = tensor.scope === "output" && tensor.alias_scopes.includes("output");
    const ownScope = becomesOutput ? "intermediate" : tensor.scope;
    const scope = at < 0 ? ownScope : (tensor.alias_scopes[at] ?? "alias");
    const isAllOfIt = !tensor.aliases.length || scope === "output" || scope === "user";
    return {
      dtype: tensor.alias_dtypes[at] ?? tensor.dtype,
      shape: tensor.alias_shapes[at] ?? tensor.shape,
      nbytes: at < 0 ? tensor.nbytes : (tensor.alias_nbytes[at] ?? null),
      last: isAllOfIt ? tensor.last : clamp(readers.at(-1) ?? first, first, tensor.last),
      ...{ first, scope, producer, readers },
    };
  }

  /** Such as "round 2 of 5", for a layer that runs or a name that is given more than once. */
  roundText(index, name = null) {
    const all = name === null ? this.rounds.get(this.layers[index].name) : this.writers.get(name);
    return all?.length > 1 && all.includes(index) && `round ${all.indexOf(index) + 1} of ${all.length}`;
  }

  /** The layers that work on the device, with all their rounds added up, the costliest first. */
  get totals() {
    const total = (indexes) => {
      const layers = indexes.map((index) => this.layers[index]);
      const add = (key) => (layers.every((x) => x[key] === null) ? null : sum(layers.map((x) => x[key])));
      const figures = ["seconds", "flops", "bytes_moved", "dispatches"].map((key) => [key, add(key)]);
      const index = indexes.reduce((a, b) => (this.costs[b] > this.costs[a] ? b : a));
      const own = { ...this.layers[index], ...Object.fromEntries(figures) };
      return { ...own, index, rounds: indexes.length, cost: own[this.cost.key] ?? 0 };
    };
    this.added ??= [...this.rounds.values()].map(total).filter((x) => x.dispatches);
    return this.added.sort((a, b) => b.cost - a.cost);
  }

  /** The operators that cover most of the map and of the cost get a colour, and the rest grey. */
  rankOperators() {
    const shares = new Map();
    const add = (name, share) => shares.set(name, (shares.get(name) ?? 0) + share);
    const area = sum(this.live) || 1;
    for (const { parts, nbytes } of this.tensors) {
      for (const { operator, first, last } of parts) add(operator, (nbytes * (last - first + 1)) / area);
    }
    this.costs.forEach((cost, index) => cost && add(this.layers[index].op_type, cost / this.totalCost));
    const ranked = [...shares.keys()].sort((a, b) => shares.get(b) - shares.get(a));
    const last = this.palette.length - 1;
    return new Map(ranked.map((name, rank) => [name, this.palette[Math.min(rank, last)]]));
  }

  operatorColour(operator) {
    return this.operatorColours.get(operator) ?? this.palette.at(-1);
  }

  colour(tensor, part = this.partAt(tensor, this.layer)) {
    if (this.colourBy === "operator") return this.operatorColour(part.operator);
    return this.palette.at(SCOPES.indexOf(tensor.scope));
  }

  legend() {
    const entries = new Map();
    if (this.colourBy === "scope") {
      for (const tensor of this.tensors) entries.set(this.colour(tensor), tensor.scope);
    } else {
      for (const [name, x] of this.operatorColours) entries.set(x, entries.has(x) ? "other" : name);
    }
    return this.palette.filter((x) => entries.has(x)).map((x) => [x, entries.get(x)]);
  }

  /** Run `draw` at the next frame, and at the next after any of these changes. */
  watch(keys, draw) {
    this.watchers.push([keys, draw]);
    this.touch(draw);
  }

  touch(...keys) {
    for (const key of keys) this.changed.add(key);
    this.frame ??= requestAnimationFrame(() => this.flush());
  }

  flush() {
    const changed = this.changed;
    this.changed = new Set();
    this.frame = null;
    for (const [keys, draw] of this.watchers) {
      if (changed.has(draw) || keys.some((key) => changed.has(key))) draw();
    }
  }

  set(changes) {
    const keys = Object.keys(changes).filter((key) => this[key] !== changes[key]);
    Object.assign(this, changes);
    if (keys.length) this.touch(...keys);
  }

  /** `widths` is "equal", or "live" or "costs" for columns as wide as those figures. */
  arrange({ isFolded = this.isFolded, widths = this.widths }) {
    this.axis = new Axis(this.isBusy.map((isBusy) => isBusy || !isFolded), this[widths]);
    this.set({ isFolded, widths, view: this.wholeView() });
  }

  step(by) {
    this.goTo(this.axis.after(this.layer, by));
  }

  goTo(index) {
    const layer = clamp(index, 0, Math.max(this.layers.length - 1, 0));
    this.set({ layer });
    const [{ x, width }, middle] = [this.view, this.axis.middle(layer)];
    if (middle < x || middle > x + width) this.setView({ x: middle - width / 2 });
  }

  select(tensor, name = tensor?.name ?? null) {
    this.set({ selected: tensor, name, tab: this.tab ?? (name === null ? null : "Tensors") });
  }

  /** A name may have several places in turn. This takes the one nearest to a layer. */
  selectName(name, layer = this.layer) {
    const distance = (tensor) => {
      const { first, last } = this.describe(tensor, name);
      // Of two that are alive, the later is the present round's.
      return Math.max(first - layer, layer - last, 0) - (first <= layer) * (first / this.layers.length);
    };
    const places = (this.holders.get(name) ?? []).map((tensor) => [distance(tensor), tensor]);
    const [nearest] = places.sort(([a], [b]) => a - b);
    this.select(nearest?.[1] ?? null, nearest || this.snapshots.has(name) ? name : null);
  }

  /** Go to a layer, select the name there, and zoom until that can be seen. */
  showName(name, layer) {
    this.goTo(layer);
    this.selectName(name, layer);
    this.reveal();
  }

  showLayer(index) {
    const name = this.layers[index].outputs.find((output) => this.holders.has(output));
    const { tab } = this;
    this.showName(name ?? null, index);
    this.set({ tab });
  }

  reveal() {
    const { view, selected: tensor } = this;
    const [left, right] = [tensor?.first ?? this.layer, (tensor?.last ?? this.layer) + 1];
    const wide = this.axis.edges[right] - this.axis.edges[left] || 1;
    const width = wide < view.width * LEAST_WIDTH ? wide / LEAST_WIDTH / 3 : view.width;
    if (width !== view.width) this.setView({ x: this.axis.middle(this.layer) - width / 2, width });
    if (!tensor) return;
    const { bottom, nbytes } = tensor;
    const isTooSmall = nbytes < view.height * LEAST_HEIGHT;
    if (!isTooSmall && view.y <= bottom && bottom + nbytes <= view.y + view.height) return;
    const height = isTooSmall || nbytes > view.height ? Math.max(8 * nbytes, 256) : view.height;
    this.setView({ y: bottom + nbytes / 2 - height / 2, height });
  }

  /** Pick out some layers and what they make, and these tensors. `label` names a module. */
  mark(indexes, tensors = [], label = null) {
    const layers = new Set(indexes);
    const isMade = (x) => layers.has(x.producer) || x.parts.slice(1).some((p) => layers.has(p.first));
    const marked = { layers, label, tensors: new Set([...tensors, ...this.tensors.filter(isMade)]) };
    this.set({ marked });
  }

  /** Mark a module's part of the map, and fill the view with it. */
  showModule({ name, layers }) {
    this.mark(layers, [], name);
    const { edges } = this.axis;
    const shown = layers.filter((index) => edges[index + 1] > edges[index]);
    const [x, width] = bulkOf(shown.map((index) => [edges[index], edges[index + 1], 1]));
    const places = [...this.marked.tensors].map(({ bottom, nbytes }) => [bottom, bottom + nbytes, nbytes]);
    const [y, height] = places.length ? bulkOf(places) : [0, this.height];
    this.setView({ x: x - 1, width: width + 2, y, height: Math.max(height, 256) });
    this.goTo(shown.reduce((a, b) => (this.live[b] > this.live[a] ? b : a)));
  }

  showAll() {
    this.set({ view: this.wholeView(), marked: this.marked?.label ? null : this.marked });
  }

  alive() {
    return this.tensors.filter(({ first, last }) => first <= this.layer && this.layer <= last);
  }

  wholeView() {
    return { x: 0, width: this.axis.width, y: 0, height: this.height };
  }

  setView(changes) {
    const [whole, view] = [this.wholeView(), { ...this.view, ...changes }];
    const [width, height] = [Math.min(view.width, whole.width), Math.min(view.height, whole.height)];
    const [x, y] = [clamp(view.x, 0, whole.width - width), clamp(view.y, 0, whole.height - height)];
    this.set({ view: { x, y, width, height } });
  }

  /** Scale the axis "x" or "y" of the view about the value `at`. */
  zoom(axis, factor, at) {
    const [size, least] = axis === "x" ? ["width", 4] : ["height", 256];
    const whole = this.wholeView()[size];
    const span = clamp(this.view[size] / factor, Math.min(least, whole), whole);
    this.setView({ [axis]: at - ((at - this.view[axis]) * span) / this.view[size], [size]: span });
  }
}
