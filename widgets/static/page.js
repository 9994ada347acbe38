// The explorer as a page of its own.
import { mount } from "./explorer.js";

const embedded = (id) => JSON.parse(document.getElementById(id).textContent);
const { store } = mount(document.body, embedded("trace"), embedded("palette"));
// Open on a tensor whose values are there to be seen.
const captured = new Set(store.trace.values.map((digest) => digest.name));
const names = store.alive().sort((a, b) => b.nbytes - a.nbytes).flatMap((tensor) => tensor.names);
store.selectName([...names, ...captured].find((name) => captured.has(name)));
