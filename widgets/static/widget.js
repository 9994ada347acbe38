// The explorer as a Jupyter widget.
import { mount } from "./explorer.js";

// A kernel that is there and idle says within this time that it has started.
const SILENCE_MILLISECONDS = 2000;

function render({ model, el }) {
  const waiting = new Map();
  const recompute = (name, layer, onSilence) =>
    new Promise((resolve, reject) => {
      const id = Math.random(); // All views of the widget hear each answer.
      waiting.set(id, { resolve, reject, timer: setTimeout(onSilence, SILENCE_MILLISECONDS) });
      model.send({ id, name, layer });
    });
  const onAnswer = ({ id, started, digest, error }) => {
    const request = waiting.get(id);
    clearTimeout(request?.timer);
    if (started) return;
    if (digest) request?.resolve(digest);
    else request?.reject(new Error(error));
    waiting.delete(id);
  };

  const trace = JSON.parse(model.get("_trace"));
  const values = model.get("_live") ? recompute : null;
  const { store, unmount } = mount(el, trace, model.get("_palette"), values);
  const onLayer = () => store.goTo(model.get("layer"));
  const onTensor = () => {
    if (model.get("tensor") !== store.name) store.selectName(model.get("tensor"));
  };
  onLayer();
  onTensor();
  store.watch(["layer", "name"], () => {
    if (model.get("layer") === store.layer && model.get("tensor") === store.name) return;
    const { layer, name } = store;
    model.set("tensor", name);
    model.set("layer", layer);
    model.save_changes();
  });
  const handlers = { "change:layer": onLayer, "change:tensor": onTensor, "msg:custom": onAnswer };
  for (const [event, handler] of Object.entries(handlers)) model.on(event, handler);
  return () => {
    for (const [event, handler] of Object.entries(handlers)) model.off(event, handler);
    unmount();
  };
}

export default { render };
