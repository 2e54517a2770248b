// Accuracy against the share of rows answered, with a slider that gives the threshold for each point.
import { el, figure, fill } from "./dom.js";
import { createChart } from "./chart.js";

/** Each row is [threshold, share answered, accuracy, rows], from the lowest threshold up. */
export function coverageCurve({ title, rows }) {
  const [chart, reading] = [createChart(), el("output", { "aria-live": "polite" })];
  const slider = el("input", { type: "range", min: 0, max: rows.length - 1, value: 0, "aria-label": "Confidence threshold", oninput: show });
  const points = rows.map(([, answered, accuracy]) => [answered, accuracy]).reverse();
  const exact = (share) => `${(100 * share).toFixed(1)}%`;

  function show() {
    const [threshold, answered, accuracy, count] = rows[slider.value];
    chart.update({ title: "accuracy", x: "share answered", series: [{ name: "accuracy", training: false, points }], best: answered });
    slider.setAttribute("aria-valuetext", `threshold ${threshold}`);
    fill(
      reading,
      el("p", {}, "Answers ", el("b", {}, exact(answered)), ` of the evaluation rows (${figure(count)}), and `, el("b", {}, exact(accuracy)), " of those rightly."),
      el("pre.code", {}, `run.predict(texts, threshold=${threshold})`),
    );
  }

  show();
  const controls = el("div.grow", {}, el("label.stepper", {}, "Answer more", slider, "Be surer"), reading);
  return el("section.whole.coverage", {}, el("h4", {}, title), el("div.split", {}, chart.element, controls));
}
