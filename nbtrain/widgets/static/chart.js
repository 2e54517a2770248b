// One line chart, with values on hover and on the arrow keys.
import { PALETTE, el, figure, fill, tooltip } from "./dom.js";

const FRAME = { width: 320, height: 160, left: 42, right: 12, top: 8, bottom: 20 };

export function ticks(low, high, count) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
  const found = [];
  for (let n = Math.ceil(low / gap); n * gap <= high + gap / 1e6 && found.length < 12; n++) found.push(Number((n * gap).toPrecision(10)));
  return found;
}

function tickText(value) {
  const size = Math.abs(value);
  if (size >= 1e4) return Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 }).format(value);
  return size > 0 && size < 0.001 ? value.toExponential().replace(/(\.\d)\d+/, "$1") : String(value);
}

function scales(series, title) {
  const [xs, ys] = [0, 1].map((axis) => series.flatMap((line) => line.points.map((point) => point[axis])));
  let [low, high] = [Math.min(...ys), Math.max(...ys)];
  const logarithmic = low > 0 && high / low > 30 && /perplexity|grad_norm/.test(title);
  const bend = logarithmic ? Math.log10 : (value) => value;
  [low, high] = [bend(low), bend(high)];
  const margin = (high - low) * 0.06 || Math.abs(high) * 0.1 || 1;
  [low, high] = [low - margin, high + margin];
  const [first, last] = [Math.min(0, ...xs), Math.max(...xs) || 1];
  return {
    x: (value) => FRAME.left + ((value - first) / (last - first)) * (FRAME.width - FRAME.left - FRAME.right),
    y: (value) => FRAME.top + ((high - bend(value)) / (high - low)) * (FRAME.height - FRAME.top - FRAME.bottom),
    xTicks: ticks(first, last, 5).filter((tick) => last <= 1 || Number.isInteger(tick)),
    yTicks: logarithmic ? ticks(low, high, 4).filter(Number.isInteger).map((power) => 10 ** power) : ticks(low, high, 5),
  };
}

function nearest(points, distance) {
  return points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
}

export function createChart() {
  const caption = el("figcaption");
  const [drawing, cursor] = [el("g"), el("g")];
  const svg = el("svg", { viewBox: `0 0 ${FRAME.width} ${FRAME.height}`, tabindex: 0, role: "img" }, drawing, cursor);
  const element = el("figure.chart", {}, caption, svg);
  const tip = tooltip(element);
  let chart, scale, pointed = null;

  const colour = (line) => (chart.overlaid ? PALETTE[line.colour % PALETTE.length] : line.training && chart.series.length > 1 ? "var(--nbt-faint)" : PALETTE[chart.series.filter((other) => !other.training).indexOf(line)] ?? PALETTE[0]);
  const allX = () => [...new Set(chart.series.flatMap((line) => line.points.map(([x]) => x)))].sort((a, b) => a - b);

  function point(x) {
    pointed = x;
    if (x === null) {
      fill(cursor);
      return tip.hide();
    }
    const found = chart.series.map((line) => [line, nearest(line.points, ([at]) => Math.abs(at - x))]);
    fill(
      cursor,
      el("line.cursor", { x1: scale.x(x), x2: scale.x(x), y1: FRAME.top, y2: FRAME.height - FRAME.bottom }),
      found.map(([line, [at, value]]) => el("circle", { cx: scale.x(at), cy: scale.y(value), r: 3.5, fill: colour(line) })),
    );
    const box = svg.getBoundingClientRect();
    const lines = found.map(([line, [at, value]]) => el("div", {}, `${line.name} `, el("b", {}, figure(value)), ` at ${chart.x ?? "step"} ${figure(at)}`));
    tip.show(box.left + (scale.x(x) / FRAME.width) * box.width, box.top, lines);
  }

  svg.addEventListener("pointermove", (event) => {
    const box = svg.getBoundingClientRect();
    const at = ((event.clientX - box.left) / box.width) * FRAME.width;
    point(nearest(allX(), (x) => Math.abs(scale.x(x) - at)));
  });
  for (const type of ["pointerleave", "blur"]) svg.addEventListener(type, () => point(null));
  svg.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move) return;
    event.preventDefault();
    const xs = allX();
    point(xs[pointed === null ? xs.length - 1 : xs.indexOf(pointed) + move] ?? pointed);
  });

  function drawLine(line) {
    const path = line.points.map(([x, y], n) => `${n ? "L" : "M"}${scale.x(x).toFixed(1)},${scale.y(y).toFixed(1)}`).join("");
    const dots = line.points.length < (line.training ? 2 : 40) ? line.points : line.points.filter(([x]) => x === chart.best && !line.training);
    return el(
      "g",
      {},
      el("path.line", { d: path, stroke: colour(line), "stroke-width": line.training ? 1.1 : 1.8, "data-series": line.name }),
      dots.map(([x, y]) => {
        const isBest = x === chart.best && !line.training;
        return el(isBest ? "circle.best" : "circle", { cx: scale.x(x), cy: scale.y(y), r: isBest ? 4.5 : 2.2, fill: colour(line), stroke: isBest && colour(line) });
      }),
    );
  }

  function update(next) {
    chart = next;
    scale = scales(chart.series, chart.title);
    const latest = (line) => (chart.x ? "" : figure(line.points.at(-1)[1]));
    const key = (line) => (chart.series.length < 2 ? "" : line.name === chart.title ? "eval" : line.name.replace(`_${chart.title}`, ""));
    fill(caption, el("b", {}, chart.title), !chart.overlaid && chart.series.map((line) => el("span", {}, el("i.swatch", { style: { background: colour(line) } }), `${key(line)} ${latest(line)}`)));
    svg.setAttribute("aria-label", caption.textContent);
    fill(
      drawing,
      scale.yTicks.map((tick) => [
        el("line.grid", { x1: FRAME.left, x2: FRAME.width - FRAME.right, y1: scale.y(tick), y2: scale.y(tick) }),
        el("text", { x: FRAME.left - 5, y: scale.y(tick) + 3, "text-anchor": "end" }, tickText(tick)),
      ]),
      scale.xTicks.map((tick) => el("text", { x: scale.x(tick), y: FRAME.height - 6, "text-anchor": "middle" }, tickText(tick))),
      chart.series.toSorted((a, b) => b.training - a.training).map(drawLine),
    );
    point(pointed);
  }

  return { element, update };
}
