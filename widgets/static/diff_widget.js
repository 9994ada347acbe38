// Two runs side by side, as a Jupyter widget.
import { mountDiff } from "./diff.js";

export default { render: ({ model, el }) => mountDiff(el, JSON.parse(model.get("_diff"))) };
