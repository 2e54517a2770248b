// Quality against size, and against speed: a numbered point for each variant.
import { colour } from "../colours";
import { type Child, el } from "../dom";
import { figure, sizeText } from "../format";
import type { Tradeoff } from "../payloads";
import { type Axis, across, drawAxes, linearAxis, logAxis, padded, tickTexts, upwards } from "./axes";

const BADGE = 14;
const PLOT = { width: 360, height: 200, left: 42, right: 22, top: 10, bottom: 22 };

export function tradeoffChart({ title, columns, rows }: Tradeoff): HTMLElement {
  const y = linearAxis(
    padded(
      rows.flatMap(([, , score, low = score, high = score]) => [low, high]),
      0.1,
    ),
    upwards(PLOT),
  );

  function plot(name: string, values: number[], x: Axis, texts: string[]): Child {
    // A badge that would cover another stands beside its line.
    const badges: number[][] = [];
    rows.forEach(([, , score], n) => {
      const place = [x.at(values[n]), y.at(score)];
      const step = place[0] > PLOT.width / 2 ? -BADGE : BADGE;
      while (badges.some(([across, up]) => Math.hypot(across - place[0], up - place[1]) < BADGE)) place[0] += step;
      badges.push(place);
    });
    const points = rows.map(([, , score, low = score, high = score], n) => [
      el("line", {
        x1: x.at(values[n]),
        x2: x.at(values[n]),
        y1: y.at(low),
        y2: y.at(high),
        stroke: colour(n),
        "stroke-width": 1.5,
      }),
      el("line", { x1: x.at(values[n]), x2: badges[n][0], y1: y.at(score), y2: y.at(score), stroke: colour(n) }),
      el("circle", { cx: badges[n][0], cy: y.at(score), r: 7, fill: colour(n) }),
      el("text.badge", { x: badges[n][0], y: y.at(score) + 3.5, "text-anchor": "middle" }, n + 1),
    ]);
    const base = el("line.cursor", {
      x1: PLOT.left,
      x2: PLOT.width - PLOT.right,
      y1: y.at(rows[0][2]),
      y2: y.at(rows[0][2]),
    });
    const svg = el(
      "svg",
      { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": `${columns[2]} by ${name}` },
      drawAxes(PLOT, x, y, texts),
      base,
      points,
    );
    return el("figure.chart", {}, el("figcaption", {}, el("span", {}, `${columns[2]} by ${name}`)), svg);
  }

  const [sizes, speeds] = [rows.map((row) => row[1]), rows.map((row) => row[5] ?? 0)];
  const [bySize, bySpeed] = [logAxis(sizes, 0.08, across(PLOT)), linearAxis(padded(speeds, 0.1), across(PLOT))];
  const key = rows.map(([name, bytes, score, , , speed], n) => {
    const facts = [
      sizeText(bytes),
      `${columns[2]} ${figure(score)}`,
      speed && `${(speed / speeds[0]).toFixed(1)}× speed`,
    ];
    return el(
      "div",
      {},
      el("i.swatch", { style: { background: colour(n) } }),
      `${n + 1} `,
      el("b", {}, name),
      el("span.hint", {}, ` ${facts.filter(Boolean).join(", ")}`),
    );
  });
  const plots = [
    plot(
      "size",
      sizes,
      bySize,
      bySize.ticks.map((size) => sizeText(size).replace(".0", "")),
    ),
    speeds.every(Boolean) && plot(columns[5], speeds, bySpeed, tickTexts(bySpeed.ticks)),
  ];
  return el("section.tradeoff", {}, el("h4", {}, title), el("div.split", {}, plots, el("div", {}, key)));
}
