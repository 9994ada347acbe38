// The explorer as a Jupyter widget.
import { mount } from "./explorer.js";

const ANSWER_MILLISECONDS = 300_000;

function render({ model, el }) {
  const waiting = new Map();
  const recompute = (name) =>
    new Promise((resolve, reject) => {
      waiting.set(name, { resolve, reject });
      setTimeout(() => reject(new Error("The kernel did not answer.")), ANSWER_MILLISECONDS);
      model.send({ name });
    });
  const onAnswer = ({ name, digest, error }) => {
    if (digest) waiting.get(name)?.resolve(digest);
    else waiting.get(name)?.reject(new Error(error));
    waiting.delete(name);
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
