// Accuracy against the share of rows answered, with a slider that gives the threshold for each point.
import { el, fill } from "../dom";
import { figure, snippet } from "../format";
import type { Coverage, Point } from "../payloads";
import { createChart } from "./chart";

/** The rows go from the lowest threshold up. */
export function coverageCurve({ title, rows }: Coverage, call: string): HTMLElement {
  const [chart, reading] = [createChart(), el("output", { "aria-live": "polite" })];
  const slider = el("input", {
    type: "range",
    min: 0,
    max: rows.length - 1,
    value: 0,
    "aria-label": "Confidence threshold",
    oninput: show,
  });
  const points = rows.map(([, answered, accuracy]): Point => [answered, accuracy]).reverse();
  const exact = (share: number): string => `${(100 * share).toFixed(1)}%`;

  function show(): void {
    const [threshold, answered, accuracy, count] = rows[slider.valueAsNumber];
    chart.update({
      title: "accuracy",
      x: "share answered",
      series: [{ name: "accuracy", training: false, points }],
      best: answered,
    });
    slider.ariaValueText = `threshold ${threshold}`;
    fill(
      reading,
      el(
        "p",
        {},
        "Answers ",
        el("b", {}, exact(answered)),
        ` of the evaluation rows (${figure(count)}), and `,
        el("b", {}, exact(accuracy)),
        " of those rightly.",
      ),
      el(
        "pre.code",
        {},
        snippet(
          `# On new rows, this is predict(rows, threshold=${threshold}).\n${call}.predictions.query("confidence >= ${threshold}")`,
        ),
      ),
    );
  }

  show();
  const controls = el("div.grow", {}, el("label.stepper", {}, "Answer more", slider, "Be surer"), reading);
  return el("section.whole.coverage", {}, el("h4", {}, title), el("div.split", {}, chart.element, controls));
}
