// Two runs side by side, as a page of its own.
import { mountDiff } from "./diff.js";
import { embedded } from "./dom.js";

mountDiff(document.body, embedded("trace"));
