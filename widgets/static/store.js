// A trace with its indexes, and the state that all views share.
import { clamp, largest, sum } from "./dom.js";

const SCOPES = ["intermediate", "input", "output", "scratch", "user"];

function group(map, key, value) {
  if (map.has(key)) map.get(key).push(value);
  else map.set(key, [value]);
}

export class Store {
  constructor(trace, palette) {
    Object.assign(this, { trace, palette, layers: trace.layers, tensors: trace.tensors });
    this.holders = new Map();
    this.writers = new Map();
    this.readers = new Map();
    const changes = new Array(this.layers.length + 1).fill(0);
    // The map stacks the buffers.
    let top = 0;
    this.bases = trace.buffer_sizes.map((size) => (top += size) - size);
    this.height = Math.max(top, 1);
    for (const tensor of this.tensors) {
      tensor.bottom = this.bases[tensor.buffer] + tensor.offset;
      tensor.names = [tensor.name, ...tensor.aliases];
      tensor.parts = this.partsOf(tensor);
      for (const name of tensor.names) group(this.holders, name, tensor);
      changes[tensor.first] += tensor.nbytes;
      changes[tensor.last + 1] -= tensor.nbytes;
    }
    this.layers.forEach((layer, index) => {
      for (const name of layer.outputs) group(this.writers, name, index);
      for (const name of new Set(layer.inputs)) group(this.readers, name, index);
    });
    let total = 0;
    this.live = changes.slice(0, -1).map((change) => (total += change));
    this.peakLayer = Math.max(this.live.indexOf(largest(this.live)), 0);
    this.withoutReuse = sum(this.tensors.map((tensor) => tensor.nbytes));
    this.timed = this.layers.some((layer) => layer.seconds !== null);
    this.costs = this.layers.map((layer) => (this.timed ? (layer.seconds ?? 0) : layer.dispatches));

    this.layer = this.peakLayer;
    this.name = this.selected = this.hovered = this.matches = null;
    this.view = this.wholeView();
    this.watchers = [];
    this.changed = new Set();
    this.operatorColours = this.rankOperators();
    this.colourBy = "operator";
  }

  /** The stretches of a tensor's life between the layers that write over it. */
  partsOf({ name, first, last, producer, aliases, alias_layers: aliasLayers }) {
    const operator = producer === null ? "upload" : this.layers[producer].op_type;
    const parts = [{ name, first, last, operator }];
    aliasLayers.forEach((since, index) => {
      const { dispatches, op_type: operator } = this.layers[since];
      if (!dispatches || since <= parts.at(-1).first) return;
      parts.at(-1).last = since - 1;
      parts.push({ name: aliases[index], first: since, last, operator });
    });
    return parts;
  }

  partAt(tensor, layer) {
    return tensor.parts.findLast((part) => part.first <= layer) ?? tensor.parts[0];
  }

  /** The operators that cover most of the map get a colour each, and the rest share the last. */
  rankOperators() {
    const areas = new Map();
    for (const { parts, nbytes } of this.tensors) {
      for (const { operator, first, last } of parts) {
        areas.set(operator, (areas.get(operator) ?? 0) + nbytes * (last - first + 1));
      }
    }
    const ranked = [...areas.keys()].sort((a, b) => areas.get(b) - areas.get(a));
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

  /** Run `draw` at the next frame after any of these changes. Everything starts as changed. */
  watch(keys, draw) {
    this.watchers.push([keys, draw]);
    this.touch(...keys);
  }

  touch(...keys) {
    for (const key of keys) this.changed.add(key);
    this.frame ??= requestAnimationFrame(() => this.flush());
  }

  flush() {
    cancelAnimationFrame(this.frame);
    const changed = this.changed;
    this.changed = new Set();
    this.frame = null;
    for (const [keys, draw] of this.watchers) if (keys.some((key) => changed.has(key))) draw();
  }

  set(changes) {
    const keys = Object.keys(changes).filter((key) => this[key] !== changes[key]);
    Object.assign(this, changes);
    if (keys.length) this.touch(...keys);
  }

  goTo(index) {
    const layer = clamp(Math.floor(index), 0, Math.max(this.layers.length - 1, 0));
    this.set({ layer });
    const { x, width } = this.view;
    if (layer < x || layer + 1 > x + width) this.setView({ x: layer + 0.5 - width / 2 });
  }

  select(tensor, name = tensor?.name ?? null) {
    this.set({ selected: tensor, name });
  }

  /** A name may have several places in turn. This takes the one nearest to a layer. */
  selectName(name, layer = this.layer) {
    const distance = (x) => Math.max(x.first - layer, layer - x.last, 0);
    const [nearest] = [...(this.holders.get(name) ?? [])].sort((a, b) => distance(a) - distance(b));
    this.select(nearest ?? null, nearest ? name : null);
  }

  /** The layer at which the selected name was given. */
  get born() {
    const alias = this.selected.aliases.indexOf(this.name);
    return alias < 0 ? this.selected.first : this.selected.alias_layers[alias];
  }

  nameAt(tensor, layer) {
    return tensor.names[tensor.alias_layers.findLastIndex((since) => since <= layer) + 1];
  }

  shapeOf(tensor, name) {
    return tensor.alias_shapes[tensor.aliases.indexOf(name)] ?? tensor.shape;
  }

  alive() {
    return this.tensors.filter(({ first, last }) => first <= this.layer && this.layer <= last);
  }

  wholeView() {
    return { x: 0, width: Math.max(this.layers.length, 1), y: 0, height: this.height };
  }

  setView(changes) {
    const whole = this.wholeView();
    const { x, y, width, height } = { ...this.view, ...changes };
    const within = { x: clamp(x, 0, whole.width - width), y: clamp(y, 0, whole.height - height) };
    this.set({ view: { ...within, width, height } });
  }

  /** Scale the axis "x" or "y" of the view about the value `at`. */
  zoom(axis, factor, at) {
    const [size, least] = axis === "x" ? ["width", 4] : ["height", 256];
    const whole = this.wholeView()[size];
    const span = clamp(this.view[size] / factor, Math.min(least, whole), whole);
    this.setView({ [axis]: at - ((at - this.view[axis]) * span) / this.view[size], [size]: span });
  }
}
