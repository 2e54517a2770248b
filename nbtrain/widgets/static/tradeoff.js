// Size against quality: a numbered point for each row of [name, bytes, score, low, high], on a logarithmic axis.
import { PALETTE, el, figure, sizeText } from "./dom.js";
import { ticks } from "./chart.js";

const PLOT = { width: 420, height: 210, left: 42, right: 16, top: 10, bottom: 22 };

export function tradeoffChart({ title, columns, rows }) {
  const padded = (values, share) => {
    const [low, high] = [Math.min(...values), Math.max(...values)];
    const margin = (high - low) * share || 0.5;
    return [low - margin, high + margin];
  };
  const [least, most] = padded(rows.map(([, bytes]) => Math.log2(bytes)), 0.08);
  const [low, high] = padded(rows.flatMap((row) => row.slice(2)), 0.1);
  const x = (bytes) => PLOT.left + ((Math.log2(bytes) - least) / (most - least)) * (PLOT.width - PLOT.left - PLOT.right);
  const y = (score) => PLOT.top + ((high - score) / (high - low)) * (PLOT.height - PLOT.top - PLOT.bottom);
  const sizes = Array.from({ length: 36 }, (_, n) => [1, 2, 5][n % 3] * 10 ** Math.floor(n / 3)).filter((size) => Math.log2(size) > least && Math.log2(size) < most);
  const colour = (n) => PALETTE[n % PALETTE.length];
  const svg = el(
    "svg",
    { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": title },
    ticks(low, high, 5).map((tick) => [
      el("line.grid", { x1: PLOT.left, x2: PLOT.width - PLOT.right, y1: y(tick), y2: y(tick) }),
      el("text", { x: PLOT.left - 5, y: y(tick) + 3, "text-anchor": "end" }, String(tick)),
    ]),
    sizes.map((size) => el("text", { x: x(size), y: PLOT.height - 6, "text-anchor": "middle" }, sizeText(size).replace(".0", ""))),
    el("line.cursor", { x1: PLOT.left, x2: PLOT.width - PLOT.right, y1: y(rows[0][2]), y2: y(rows[0][2]) }),
    rows.map(([, bytes, score, from = score, to = score], n) => [
      el("line", { x1: x(bytes), x2: x(bytes), y1: y(from), y2: y(to), stroke: colour(n), "stroke-width": 1.5 }),
      el("circle", { cx: x(bytes), cy: y(score), r: 7, fill: colour(n) }),
      el("text.badge", { x: x(bytes), y: y(score) + 3.5, "text-anchor": "middle" }, n + 1),
    ]),
  );
  const key = rows.map(([name, bytes, score], n) =>
    el("div", {}, el("i.swatch", { style: { background: colour(n) } }), `${n + 1} `, el("b", {}, name), el("span.hint", {}, ` ${sizeText(bytes)}, ${columns[2]} ${figure(score)}`)),
  );
  return el("section.tradeoff", {}, el("h4", {}, title), el("div.split", {}, el("figure.chart", {}, svg), el("div", {}, key)));
}
