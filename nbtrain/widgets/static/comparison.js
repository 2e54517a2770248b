// Several runs as a widget: each one's progress, then what differs, then their curves overlaid.
import { PALETTE, el, fill, root } from "./dom.js";
import { followModel } from "./following.js";
import { createMetrics } from "./tabs.js";

function runLine({ name, status, fraction, cause }, n) {
  const colour = PALETTE[n % PALETTE.length];
  return [
    el("span", {}, el("i.swatch", { style: { background: colour } }), name),
    el("span.track", {}, el("i", { style: { width: `${100 * fraction}%`, background: colour } })),
    el(cause ? "span.error" : "span.hint", { title: cause }, status),
  ];
}

function render({ model, el: host }) {
  const [runs, metrics] = [el("div.runs"), createMetrics({})];
  host.append(root(model.get("_summary_id"), runs, el("div.page", {}, metrics.element)));
  return followModel(model, ["header", "curves"], (section, data) => (section === "header" ? fill(runs, data.runs.map(runLine)) : metrics.update(data)));
}

export default { render };
