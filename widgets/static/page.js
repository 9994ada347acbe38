// The explorer as a page of its own.
import { embedded } from "./dom.js";
import { mount } from "./explorer.js";

mount(document.body, embedded("trace"), embedded("palette"));
