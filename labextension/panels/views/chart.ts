// One line chart, with values on hover and on the arrow keys.
import { colour as nth } from "../colours";
import { type Child, el, fill, tooltip } from "../dom";
import { figure } from "../format";
import type { Chart, Series } from "../payloads";
import { type Axis, across, drawAxes, linearAxis, logAxis, padded, upwards } from "./axes";

const PLOT = { width: 320, height: 160, left: 46, right: 12, top: 8, bottom: 20 };

function axesOf({ series, title }: Chart): [Axis, Axis] {
  const [xs, ys] = [0, 1].map((axis) => series.flatMap((line) => line.points.map((point) => point[axis])));
  const [low, high, last] = [Math.min(...ys), Math.max(...ys), Math.max(...xs) || 1];
  const x = linearAxis([Math.min(0, ...xs), last], across(PLOT));
  x.ticks = x.ticks.filter((tick) => !xs.every(Number.isInteger) || Number.isInteger(tick));
  const isLogarithmic = low > 0 && high / low > 30 && /perplexity|grad_norm/.test(title);
  return [x, isLogarithmic ? logAxis(ys, 0.06, upwards(PLOT)) : linearAxis(padded(ys, 0.06), upwards(PLOT))];
}

function nearest<T>(items: T[], distance: (item: T) => number): T {
  return items.reduce((best, item) => (distance(item) < distance(best) ? item : best));
}

/** An evaluation's figure is that of the model that is kept, and says so. Training's is the latest. */
export function reading(chart: Chart, line: Series): string {
  const key =
    chart.series.length < 2 ? "" : line.name === chart.title ? "eval" : line.name.replace(`_${chart.title}`, "");
  const isKept = typeof line.kept === "number";
  const value = chart.x
    ? ""
    : isKept
      ? `${figure(line.kept)} at step ${figure(chart.best)}`
      : figure(line.points.at(-1)?.[1]);
  return `${key} ${value}`.trim();
}

export function createChart() {
  const caption = el("figcaption");
  const [drawing, cursor] = [el("g"), el("g")];
  const svg = el(
    "svg",
    {
      viewBox: `0 0 ${PLOT.width} ${PLOT.height}`,
      tabindex: 0,
      role: "img",
      onpointermove: hover,
      onpointerleave: () => point(null),
      onblur: () => point(null),
      onkeydown: arrows,
    },
    drawing,
    cursor,
  );
  const element = el("figure.chart", {}, caption, svg);
  const tip = tooltip(element);
  let chart: Chart, x: Axis, y: Axis;
  let pointed: number | null = null;

  function colour(line: Series): string {
    if (chart.overlaid) return nth(line.colour ?? 0);
    if (line.training) return chart.series.length > 1 ? "var(--nbt-faint)" : nth(0);
    return nth(chart.series.filter((other) => !other.training).indexOf(line));
  }

  const allX = (): number[] =>
    [...new Set(chart.series.flatMap((line) => line.points.map(([at]) => at)))].sort((a, b) => a - b);

  function point(wanted: number | null): void {
    pointed = wanted;
    if (wanted === null) {
      fill(cursor);
      return tip.hide();
    }
    const found = chart.series
      .filter((line) => line.points.length)
      .map((line) => [line, nearest(line.points, ([at]) => Math.abs(at - wanted))] as const);
    fill(
      cursor,
      el("line.cursor", { x1: x.at(wanted), x2: x.at(wanted), y1: PLOT.top, y2: PLOT.height - PLOT.bottom }),
      found.map(([line, [at, value]]) => el("circle", { cx: x.at(at), cy: y.at(value), r: 3.5, fill: colour(line) })),
    );
    const box = svg.getBoundingClientRect();
    const lines = found.map(([line, [at, value]]) =>
      el("div", {}, `${line.name} `, el("b", {}, figure(value)), ` at ${chart.x ?? "step"} ${figure(at)}`),
    );
    tip.show(box.left + (x.at(wanted) / PLOT.width) * box.width, box.top, lines);
  }

  function hover(event: PointerEvent): void {
    const box = svg.getBoundingClientRect();
    const at = ((event.clientX - box.left) / box.width) * PLOT.width;
    point(nearest(allX(), (value) => Math.abs(x.at(value) - at)));
  }

  function arrows(event: KeyboardEvent): void {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move) return;
    event.preventDefault();
    const xs = allX();
    point(xs[pointed === null ? xs.length - 1 : xs.indexOf(pointed) + move] ?? pointed);
  }

  function drawLine(line: Series): Child {
    const path = line.points
      .map(([at, value], n) => `${n ? "L" : "M"}${x.at(at).toFixed(1)},${y.at(value).toFixed(1)}`)
      .join("");
    const isBest = (at: number): boolean => at === chart.best && !line.training;
    const dots = line.points.length < (line.training ? 2 : 40) ? line.points : line.points.filter(([at]) => isBest(at));
    return el(
      "g",
      {},
      el("path.line", {
        d: path,
        stroke: colour(line),
        "stroke-width": line.training ? 1.1 : 1.8,
        "data-series": line.name,
      }),
      dots.map(([at, value]) =>
        el(isBest(at) ? "circle.best" : "circle", {
          cx: x.at(at),
          cy: y.at(value),
          r: isBest(at) ? 4.5 : 2.2,
          fill: colour(line),
          stroke: isBest(at) && colour(line),
        }),
      ),
    );
  }

  function update(next: Chart): void {
    chart = next;
    [x, y] = axesOf(chart);
    const keys = chart.series.map((line) =>
      el("span", {}, el("i.swatch", { style: { background: colour(line) } }), reading(chart, line)),
    );
    fill(caption, el("b", {}, chart.title), !chart.overlaid && keys);
    svg.ariaLabel = caption.textContent;
    fill(
      drawing,
      drawAxes(PLOT, x, y),
      chart.series.toSorted((a, b) => Number(b.training) - Number(a.training)).map(drawLine),
    );
    point(pointed);
  }

  return { element, update };
}
