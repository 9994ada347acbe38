// Elements, canvases and wording. Text enters the page only as text nodes and attribute values.

/** `h("div.a.b", {title, onclick}, ...children)` */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.className = classes.map((name) => `wr-${name}`).join(" ");
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (key === "style") Object.assign(element.style, value);
    else if (value !== null && value !== undefined) element.setAttribute(key, value);
  }
  fill(element, ...children);
  return element;
}

/** Replace the children. Focus that was among them stays in the element. */
export function fill(element, ...children) {
  const focused = element.contains(document.activeElement) && document.activeElement;
  element.replaceChildren(...children.flat(2).filter((child) => child || child === 0));
  if (focused && !focused.isConnected) {
    const twin = [...element.querySelectorAll("[data-key]")].find(
      (other) => other.dataset.key === focused.dataset.key,
    );
    (twin ?? element.closest("[tabindex]"))?.focus({ preventScroll: true });
  }
}

export function choice(label, options, value, onchange) {
  const select = h(
    "select",
    { "aria-label": label, "data-key": label, onchange: () => onchange(select.value) },
    options.map(([key, text]) => h("option", { value: key }, text)),
  );
  select.value = value;
  return h("label", {}, label, select);
}

/** A cleared context that draws in CSS pixels, in the colour of the text around it. */
export function surface(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  const ratio = window.devicePixelRatio || 1;
  const [columns, rows] = [Math.round(width * ratio), Math.round(height * ratio)];
  if (canvas.width !== columns || canvas.height !== rows) {
    [canvas.width, canvas.height] = [columns, rows];
  }
  const g = canvas.getContext("2d");
  g.setTransform(ratio, 0, 0, ratio, 0, 0);
  g.clearRect(0, 0, width, height);
  const ink = getComputedStyle(canvas).color;
  Object.assign(g, { font: "11px system-ui, sans-serif", textBaseline: "middle", globalAlpha: 1 });
  Object.assign(g, { fillStyle: ink, strokeStyle: ink, lineWidth: 1, textAlign: "left" });
  return { g, width, height, ink };
}

export function line(g, x0, y0, x1, y1) {
  g.beginPath();
  g.moveTo(x0, y0);
  g.lineTo(x1, y1);
  g.stroke();
}

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const largest = (values) => values.reduce((most, value) => Math.max(most, value), 0);
export const count = (value) => value.toLocaleString("en-US");
export const typeText = (dtype, shape) => `${dtype}[${shape.join(", ")}]`;

export function bytes(value, digits = 2) {
  const units = ["B", "KiB", "MiB", "GiB"];
  let unit = 0;
  for (; value >= 1024 && unit < 3; unit++) value /= 1024;
  return `${Number(value.toFixed(digits))} ${units[unit]}`;
}

export function duration(seconds) {
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${Number((seconds * scale).toPrecision(3))} ${unit}`;
}

export function number(value) {
  if (value === null) return "–";
  if (!Number.isFinite(value)) return String(value);
  const size = Math.abs(value);
  if (size >= 1e7 || (size && size < 1e-3)) return value.toExponential(2);
  return String(Number.isInteger(value) ? value : Number(value.toPrecision(4)));
}
