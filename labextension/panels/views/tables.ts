// Tables in the styles that engines may ask for.
import { PALETTE, colour, shade } from "../colours";
import { type Child, el, isPicture } from "../dom";
import { columnFormat, figure } from "../format";
import type { Bar, Cell, Decision, Grid, Lines, Piece, Selection, Suspect, Table } from "../payloads";
import { createChart } from "./chart";
import { confusionMap, confusionMatrix } from "./confusion";
import { coverageCurve } from "./coverage";
import { tradeoffChart } from "./tradeoff";

export interface Actions {
  id: string;
  /** A Python expression for the run. */
  call(): string;
  select(selection: Selection, caption: string | null): void;
  /** Resolves once the decision is saved, and rejects with a `Refusal` if trying again is of no use. */
  decide(decision: { position: number } & (Decision | { action: "undo" })): Promise<unknown>;
  /** The suspects around this rank. */
  suspects(rank: number): Promise<Suspect[]>;
}

const kindColours = new Map<string, string>();

export function marked(pieces: Piece[]): Child {
  return pieces.map(([text, mark]) => {
    if (!mark) return text;
    if (mark === true) return el("mark", { style: { background: shade(0.22, PALETTE[0]) } }, text);
    if (!kindColours.has(mark)) kindColours.set(mark, colour(kindColours.size));
    return el("mark", { style: { background: shade(0.28, kindColours.get(mark)) } }, text, el("small", {}, mark));
  });
}

export function bars(entries: Bar[], value: (share: number) => string, label = (name: string) => name): HTMLElement {
  const line = ([name, share, threshold]: Bar): Child => [
    el(share >= (threshold ?? Infinity) ? "span.name.taken" : "span.name", { title: name }, label(name)),
    el(
      "span.track",
      {},
      el("i", { style: { width: `${100 * share}%` } }),
      threshold !== undefined &&
        el("b", { title: `Threshold ${value(threshold)}`, style: { left: `${100 * threshold}%` } }),
    ),
    el("span.number", {}, value(share)),
  ];
  return el("div.bars", {}, entries.map(line));
}

function content(value: Cell, format = figure): Child {
  if (Array.isArray(value)) return marked(value);
  if (value && typeof value === "object") return isPicture(value.image) && el("img", { src: value.image, alt: "" });
  return format(value);
}

function linesChart({ title, columns, rows }: Lines): HTMLElement {
  const chart = createChart();
  const points = (column: number) =>
    rows.flatMap((row): [number, number][] => (row[column] === null ? [] : [[row[0], row[column]]]));
  chart.update({
    title,
    x: columns[0],
    series: columns.slice(1).map((name, n) => ({ name, training: n > 0, points: points(n + 1) })),
  });
  return chart.element;
}

function gallery({ title, columns, rows }: Grid): HTMLElement {
  const detail = (value: Cell, n: number) =>
    el("p.hint", {}, typeof value === "number" && `${columns[n + 2]} `, content(value));
  const card = ([image, caption, ...rest]: Cell[]) =>
    el(
      "figure",
      {},
      content(image),
      el("figcaption", {}, el("p", {}, el("b", {}, content(caption))), rest.map(detail)),
    );
  return el("section.gallery", {}, el("h4", {}, title), el("div.cards", {}, rows.map(card)));
}

function grid({ title, style, columns, rows }: Grid): HTMLElement {
  const values = columns.map((_, column) => rows.map((row) => row[column]));
  const formats = values.map(columnFormat);
  const most = values.map((column) => Math.max(...column.filter((value) => typeof value === "number")) || 1);

  function cell(value: Cell, column: number): HTMLElement {
    const text = content(value, formats[column]);
    if (typeof value !== "number" || (style === "bars" && !column)) return el("td", {}, text);
    if (style === "plain") return el("td.number", {}, text);
    return el("td.bar", {}, el("i", { style: { width: `${(100 * value) / most[column]}%` } }), el("span", {}, text));
  }

  const isNumeric = (column: number) => style === "plain" && values[column].some((value) => typeof value === "number");
  const head = el(
    "tr",
    {},
    columns.map((name, column) => el(isNumeric(column) ? "th.number" : "th", { scope: "col" }, name)),
  );
  const table = el(
    `table.style-${style}`,
    {},
    el("thead", {}, head),
    el(
      "tbody",
      {},
      rows.map((row) => el("tr", {}, row.map(cell))),
    ),
  );
  const isWide =
    style === "plain" &&
    rows.flat().some((value) => Array.isArray(value) || (typeof value === "string" && value.length > 40));
  return el(
    isWide ? "section.table.wide" : "section.table",
    {},
    el("h4", {}, title),
    el("div.scroll", { tabindex: 0 }, table),
  );
}

/** Without `actions`, as in a comparison, nothing can be selected. */
export function renderTable(table: Table, actions?: Actions, stage = table.stage): HTMLElement {
  const select: Actions["select"] = (selection, caption) => actions?.select({ stage, ...selection }, caption);
  switch (table.style) {
    case "gallery":
      return gallery(table);
    case "tradeoff":
      return tradeoffChart(table);
    case "matrix":
      return confusionMatrix(table, select);
    case "confusion":
      return confusionMap(table, select);
    case "coverage":
      return coverageCurve(table, actions?.call() ?? "run");
    case "lines":
      return linesChart(table);
    default:
      return grid(table);
  }
}
