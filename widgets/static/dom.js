// Elements, canvases and wording. Text enters the page only as text nodes and attribute values.

const SVG = "http://www.w3.org/2000/svg";
const DRAWN = new Set(["svg", "circle", "path", "text", "title"]);

/** `h("div.a.b", {title, onclick}, ...children)` */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = DRAWN.has(tag) ? document.createElementNS(SVG, tag) : document.createElement(tag);
  element.classList.add(...classes.map((name) => `wr-${name}`));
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
  element.replaceChildren(...children.flat(3).filter((child) => child || child === 0));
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

export const swatch = (colour) => h("i.swatch", { style: { background: colour } });

/** A long name loses its start, since its end tells it from the others. */
export const nameText = (name) => h("span.name", { title: name }, h("bdi", {}, name));

/** A layer's name, after its module unless the name has that in it. */
export const placed = ({ name, module }) => (module && !name.includes("/") ? `${module} · ${name}` : name);

export const hint = (...text) => h("p.hint", {}, text);

export function panel(name, heading, ...children) {
  return h(`section.panel.${name}`, { tabindex: -1 }, h("div.heading", {}, heading), ...children);
}

/** A figure over a bar as long as its share. */
export function meter(text, share) {
  return h("span.meter", {}, h("i", { style: { width: `${100 * clamp(share || 0, 0, 1)}%` } }), text);
}

/** One of the few answers at the top of a view. With `onclick`, it leads to the details. */
export function finding(name, label, value, note, onclick) {
  const parts = [h("small", {}, label), h("b", {}, value), h("small.note", {}, note)];
  return onclick ? h(`button.finding.${name}`, { onclick }, parts) : h(`div.finding.${name}`, {}, parts);
}

/** Follow the theme of JupyterLab or VS Code, or else the system's. Gives the way to stop. */
export function followTheme(root, onchange) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const update = () => {
    const { jpThemeLight, vscodeThemeKind } = document.body.dataset;
    const isLight = jpThemeLight ? jpThemeLight === "true" : vscodeThemeKind?.endsWith("light");
    root.dataset.theme = (isLight ?? !system.matches) ? "light" : "dark";
    onchange?.();
  };
  const observer = new MutationObserver(update);
  const attributeFilter = ["data-jp-theme-light", "data-vscode-theme-kind"];
  observer.observe(document.body, { attributeFilter });
  system.addEventListener("change", update);
  update();
  return () => {
    observer.disconnect();
    system.removeEventListener("change", update);
  };
}

/** The outermost element of a view. */
export function frame(selector, ...children) {
  // Or else JupyterLab would take the arrow keys for moving between cells.
  const root = h(selector, { "data-lm-suppress-shortcuts": "true" }, ...children);
  root.classList.add("mathjax_ignore", "tex2jax_ignore");
  return root;
}

export const embedded = (id) => JSON.parse(document.getElementById(id).textContent);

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
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
export const shapeText = (shape) => shape.join("×") || "scalar";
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

export function percent(share) {
  return share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * (share || 0))}%`;
}

/** With a decimal prefix, as in "1.2 GFLOP". */
export function scaled(value, unit) {
  const power = clamp(Math.floor(Math.log10(value) / 3), 0, 5);
  return `${Number((value / 1000 ** power).toPrecision(3))} ${["", ..."kMGTP"][power]}${unit}`;
}

export function group(map, key, value) {
  if (map.has(key)) map.get(key).push(value);
  else map.set(key, [value]);
}

export function number(value) {
  if (value === null) return "–";
  if (!Number.isFinite(value)) return String(value);
  const size = Math.abs(value);
  if (size >= 1e7 || (size && size < 1e-3)) return value.toExponential(2);
  return String(Number.isInteger(value) ? value : Number(value.toPrecision(4)));
}
