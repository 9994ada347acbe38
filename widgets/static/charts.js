// The memory map, the live bytes and the time of each layer, over one axis of layers.
import { bytes, count, duration, fill, h, largest, line, scaled, surface, typeText } from "./dom.js";

const LEFT = 62;
const RIGHT = 6;
const TOP = 7;
const DRAG_PIXELS = 4;

/** A canvas that is drawn seldom, under one for the cursor and the selection. */
class Chart {
  constructor(store, name, label, bottom) {
    Object.assign(this, { store, bottom, base: h("canvas"), overlay: h("canvas") });
    this.tip = h("div.tip", { hidden: "" });
    const attributes = { role: "img", "aria-label": label };
    this.element = h(`div.chart.${name}`, attributes, this.base, this.overlay, this.tip);
    this.element.addEventListener("pointerleave", () => this.showTip(null));
  }

  /** Start drawing, with values from `low` up over `span`. */
  begin(canvas, low, span) {
    const { view } = this.store;
    const { g, width, height, ink } = surface(canvas);
    const [across, up] = [width - LEFT - RIGHT, height - TOP - this.bottom];
    const x = (position) => LEFT + ((position - view.x) / view.width) * across;
    const edge = (layer) => x(this.store.axis.edges[layer]);
    const y = (value) => TOP + up - ((value - low) / (span || 1)) * up;
    const clipped = (draw) => {
      g.save();
      g.beginPath();
      g.rect(LEFT, TOP - 1, across, up + 2);
      g.clip();
      draw();
      g.restore();
    };
    return { g, ink, x, edge, y, clipped, across, right: LEFT + across, floor: TOP + up };
  }

  /** Where a pointer is, on the axis, in layers, and as a fraction of the height. */
  locate(event) {
    const box = this.base.getBoundingClientRect();
    const { view } = this.store;
    const perPixel = view.width / (box.width - LEFT - RIGHT);
    const pixels = box.height - TOP - this.bottom;
    const position = view.x + (event.clientX - box.left - LEFT) * perPixel;
    const up = 1 - (event.clientY - box.top - TOP) / pixels;
    return { position, layer: this.store.axis.layerAt(position), up, perPixel, pixels };
  }

  showTip(event, ...lines) {
    this.tip.hidden = !event;
    if (!event) return;
    fill(this.tip, lines.map((text, index) => text && h(index ? "div" : "b", {}, text)));
    const box = this.element.getBoundingClientRect();
    const [x, y] = [event.clientX - box.left, event.clientY - box.top];
    const { offsetWidth: width, offsetHeight: height } = this.tip;
    this.tip.style.left = `${Math.max(x + 14 + width > box.width ? x - 14 - width : x + 14, 0)}px`;
    this.tip.style.top = `${y + 14 + height > box.height ? y - 8 - height : y + 14}px`;
  }

  drawCursor({ g, edge, clipped, floor }) {
    const [left, right] = [edge(this.store.layer), edge(this.store.layer + 1)];
    clipped(() => {
      g.globalAlpha = 0.12;
      g.fillRect(left, TOP, right - left, floor - TOP);
      g.globalAlpha = 0.85;
      line(g, (left + right) / 2, TOP, (left + right) / 2, floor);
    });
  }

  /** Pressing or dragging picks the layer. */
  scrubs(describe) {
    const point = (event) => {
      const index = this.locate(event).layer;
      const layer = this.store.layers[index];
      if (!layer) return this.showTip(null);
      if (event.buttons === 1) this.store.goTo(index);
      this.showTip(event, `${index} · ${layer.op_type}`, layer.name, describe(index));
    };
    this.element.addEventListener("pointermove", point);
    this.element.addEventListener("pointerdown", point);
    this.store.watch(["layer", "view", "size"], () => {
      this.drawCursor(this.begin(this.overlay, 0, 1));
    });
  }
}

function gridLine({ g, right }, y, label) {
  g.globalAlpha = 0.12;
  line(g, LEFT, Math.round(y) + 0.5, right, Math.round(y) + 0.5);
  g.globalAlpha = 0.75;
  g.textAlign = "right";
  g.fillText(label, LEFT - 6, y);
  g.globalAlpha = 1;
}

function byteAxis(pen, low, span, ticks) {
  const step = 2 ** Math.max(Math.ceil(Math.log2(span / ticks)), 0);
  for (let value = Math.ceil(low / step) * step; value <= low + span; value += step) {
    gridLine(pen, pen.y(value), bytes(value));
  }
}

function layerAxis({ g, x, across, floor }, { view, axis }) {
  Object.assign(g, { globalAlpha: 0.75, textAlign: "right" });
  g.fillText("layer", LEFT - 12, floor + 11);
  g.textAlign = "center";
  let free = LEFT;
  for (const layer of axis.within(view)) {
    const at = x(axis.middle(layer));
    if (at < free || at - g.measureText(layer).width / 2 < LEFT - 6 || at > LEFT + across - 12) continue;
    g.fillText(layer, at, floor + 11);
    free = at + 64;
  }
}

export function memoryMap(store) {
  const chart = new Chart(store, "map", "Memory map: layers across, buffer offsets up", 4);
  const { element } = chart;
  const begin = (canvas) => chart.begin(canvas, store.view.y, store.view.height);
  const box = ({ edge, y }, tensor, { first, last } = tensor) => {
    const [left, floor] = [edge(first), y(tensor.bottom)];
    const height = Math.max(floor - y(tensor.bottom + tensor.nbytes), 1.5);
    return [left, floor - height, Math.max(edge(last + 1) - left, 1), height];
  };

  function drawTensor(pen, tensor) {
    const { g } = pen;
    const [left, top, width, height] = box(pen, tensor);
    if (left > pen.right || left + width < LEFT || top > pen.floor || top + height < 0) return;
    const isDimmed = store.marked && !store.marked.tensors.has(tensor);
    g.globalAlpha = isDimmed ? 0.15 : 1;
    for (const part of tensor.parts) {
      const start = pen.edge(part.first);
      const stop = part.last < tensor.last ? pen.edge(part.last + 1) : left + width - (width > 3);
      g.fillStyle = store.colour(tensor, part);
      g.fillRect(start, top, stop - start, height - (height > 3));
      if (isDimmed || height < 15) continue;
      const middle = (Math.max(top, TOP) + Math.min(top + height, pen.floor)) / 2;
      drawName(g, part.name, Math.max(start, LEFT) + 4, Math.min(stop, pen.right) - 4, middle);
    }
  }

  function drawName(g, name, left, right, middle) {
    // Exporters end most names alike.
    const text = name.replace(/_output_0$/, "");
    const room = Math.floor((right - left) / 6.2);
    if (room < Math.min(text.length, 7)) return;
    g.fillStyle = g.fillStyle === store.palette[0] ? "#fff" : "#000";
    g.fillText(text.length > room ? `…${text.slice(1 - room)}` : text, left, middle, right - left);
  }

  store.watch(["view", "size", "colourBy", "marked"], () => {
    const pen = begin(chart.base);
    byteAxis(pen, store.view.y, store.view.height, 6);
    pen.clipped(() => {
      pen.g.textAlign = "left";
      for (const tensor of store.tensors) drawTensor(pen, tensor);
      pen.g.setLineDash([2, 3]);
      pen.g.globalAlpha = 0.6;
      store.bases.forEach((base, index) => {
        const isTall = index && pen.y(store.bases[index - 1]) - pen.y(base) > 5;
        if (isTall) line(pen.g, LEFT, pen.y(base), pen.right, pen.y(base));
      });
    });
  });

  store.watch(["view", "size", "layer", "selected", "name", "hovered"], () => {
    const pen = begin(chart.overlay);
    chart.drawCursor(pen);
    pen.clipped(() => {
      if (store.hovered) pen.g.strokeRect(...box(pen, store.hovered));
      if (!store.selected) return;
      // The allocation, and within it the stretch in which the selected name is in use.
      pen.g.strokeRect(...box(pen, store.selected));
      pen.g.lineWidth = 2.5;
      pen.g.strokeRect(...box(pen, store.selected, store.describe(store.selected, store.name)));
    });
  });

  /** The tensor under the pointer, or one within two pixels, so that slivers can be hit. */
  function tensorAt({ position, up, perPixel, pixels }) {
    const perByte = pixels / store.view.height;
    const offset = store.view.y + up * store.view.height;
    let [nearest, least] = [null, 2];
    const { edges } = store.axis;
    for (const tensor of store.tensors) {
      const distance = Math.max(
        Math.max(edges[tensor.first] - position, position - edges[tensor.last + 1]) / perPixel,
        Math.max(tensor.bottom - offset, offset - tensor.bottom - tensor.nbytes) * perByte,
      );
      if (distance < least) [nearest, least] = [tensor, distance];
    }
    return nearest;
  }

  let drag = null;
  element.tabIndex = 0;
  element.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    drag = { x: event.clientX, y: event.clientY, view: store.view, moved: false };
    element.setPointerCapture(event.pointerId);
  });
  element.addEventListener("pointermove", (event) => {
    const at = chart.locate(event);
    if (drag) {
      const [dx, dy] = [event.clientX - drag.x, event.clientY - drag.y];
      drag.moved ||= Math.hypot(dx, dy) > DRAG_PIXELS;
      if (!drag.moved) return;
      const y = drag.view.y + (dy / at.pixels) * drag.view.height;
      store.setView({ x: drag.view.x - dx * at.perPixel, y });
      return chart.showTip(null);
    }
    const tensor = tensorAt(at);
    store.set({ hovered: tensor });
    if (!tensor) return chart.showTip(null);
    const { name, operator } = store.partAt(tensor, at.layer);
    const own = store.describe(tensor, name);
    chart.showTip(
      event,
      name,
      [typeText(own.dtype, own.shape), own.nbytes !== null && bytes(own.nbytes)].filter(Boolean).join(" · "),
      `${operator} · ${own.scope} · layers ${own.first}–${own.last}`,
      `buffer ${tensor.buffer}, offset ${count(tensor.offset)}`,
      name !== tensor.name && `in the ${bytes(tensor.nbytes)} of ${tensor.name}`,
    );
  });
  element.addEventListener("pointerup", (event) => {
    if (drag && !drag.moved) {
      const at = chart.locate(event);
      const tensor = tensorAt(at);
      store.select(tensor, tensor && store.partAt(tensor, at.layer).name);
      if (tensor) store.set({ tab: "Tensors" });
      store.goTo(at.layer);
    }
    drag = null;
  });
  element.addEventListener("pointercancel", () => (drag = null));
  element.addEventListener("pointerleave", () => store.set({ hovered: null }));
  element.addEventListener("dblclick", () => store.showAll());
  element.addEventListener(
    "wheel",
    (event) => {
      // A plain wheel scrolls the notebook, until the map is clicked.
      if (!(event.ctrlKey || event.metaKey || document.activeElement === element)) return;
      event.preventDefault();
      const { position, up } = chart.locate(event);
      const factor = Math.exp(-(event.deltaY || event.deltaX) * (event.deltaMode ? 0.06 : 0.003));
      if (event.shiftKey) store.zoom("y", factor, store.view.y + up * store.view.height);
      else store.zoom("x", factor, position);
    },
    { passive: false },
  );
  return element;
}

export function liveChart(store) {
  const chart = new Chart(store, "live", "Live bytes against reserved bytes, by layer", 4);
  const reserved = store.trace.reserved_bytes;
  store.watch(["view", "size"], () => {
    const { axis, live, view } = store;
    const shown = axis.within(view);
    const most = (values) => largest(shown.map((index) => values[index]));
    // A part of the model gets a scale of its own, or a small one would be a flat line.
    const top = Math.max(view.width < axis.width ? 0 : most(reserved), most(live), 1) * 1.25;
    const pen = chart.begin(chart.base, 0, top);
    const { g, x, y, edge } = pen;
    // One step for each pixel at most, at its highest value: a long jagged path is slow to fill.
    const steps = (values) => {
      g.beginPath();
      let [left, highest] = [edge(shown[0]), 0];
      for (const index of shown) {
        highest = Math.max(highest, values[index]);
        if (edge(index + 1) - left < 1 && index !== shown.at(-1)) continue;
        g.lineTo(left, y(highest));
        g.lineTo((left = edge(index + 1)), y(highest));
        highest = 0;
      }
    };
    byteAxis(pen, 0, top, 3);
    pen.clipped(() => {
      g.strokeStyle = g.fillStyle = getComputedStyle(chart.base).getPropertyValue("--wr-accent");
      steps(live);
      g.stroke();
      g.lineTo(x(axis.width), y(0));
      g.lineTo(x(0), y(0));
      g.globalAlpha = 0.3;
      g.fill();
      Object.assign(g, { strokeStyle: pen.ink, fillStyle: pen.ink, globalAlpha: 0.8 });
      g.setLineDash([5, 3]);
      steps(reserved);
      g.stroke();
      if (!shown.includes(store.peakLayer)) return;
      const peak = store.live[store.peakLayer];
      const at = x(axis.middle(store.peakLayer));
      const isLeft = at < LEFT + pen.across / 2;
      Object.assign(g, { globalAlpha: 1, textAlign: isLeft ? "left" : "right" });
      g.beginPath();
      g.arc(at, y(peak), 3.5, 0, 2 * Math.PI);
      g.fill();
      g.fillText(`peak ${bytes(peak)}`, at + (isLeft ? 7 : -7), y(peak) - 7);
    });
  });
  chart.scrubs((index) => `${bytes(store.live[index])} live of ${bytes(reserved[index])} reserved`);
  return chart.element;
}

export function timeChart(store) {
  const { cost, costs } = store;
  const chart = new Chart(store, "time", `${cost.title} by layer`, 20);
  store.watch(["view", "size", "marked"], () => {
    const shown = store.axis.within(store.view);
    const top = largest(shown.map((index) => costs[index]));
    const pen = chart.begin(chart.base, 0, top);
    const { g, edge, y } = pen;
    gridLine(pen, y(0), "0");
    if (top) gridLine(pen, y(top), cost.text(top).replace("FLOP", ""));
    pen.clipped(() => {
      for (const index of shown) {
        g.fillStyle = store.operatorColour(store.layers[index].op_type);
        g.globalAlpha = store.marked && !store.marked.layers.has(index) ? 0.15 : 1;
        const [level, width] = [y(costs[index]), edge(index + 1) - edge(index)];
        g.fillRect(edge(index), level, Math.max(width - (width > 3), 1), pen.floor - level);
      }
    });
    layerAxis(pen, store);
  });
  chart.scrubs((index) => workText(store.layers[index]));
  return chart.element;
}

export function workText({ seconds, flops, bytes_moved: moved, dispatches, warm_up: isCold }) {
  if (!dispatches) return "no device work";
  return [
    seconds !== null && duration(seconds) + (isCold ? " with warm-up" : ""),
    flops && scaled(flops, "FLOP"),
    moved && `${bytes(moved)} moved`,
    dispatches > 1 && `${count(dispatches)} dispatches`,
  ].filter(Boolean).join(" · ");
}
