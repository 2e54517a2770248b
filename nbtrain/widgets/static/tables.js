// Tables in the styles that engines may ask for: plain, bars, matrix, lines, gallery, tradeoff, confusion and coverage.
import { PALETTE, el, figure, shade } from "./dom.js";
import { createChart } from "./chart.js";
import { confusionMap } from "./confusion.js";
import { coverageCurve } from "./coverage.js";
import { tradeoffChart } from "./tradeoff.js";

const kindColours = new Map();

/** Text from [text, mark] pieces. A mark is true for plain emphasis, or a label to show. */
export function marked(pieces) {
  return pieces.map(([text, mark]) => {
    if (!mark) return text;
    if (mark === true) return el("mark", { style: { background: shade(0.22) } }, text);
    if (!kindColours.has(mark)) kindColours.set(mark, PALETTE[kindColours.size % PALETTE.length]);
    return el("mark", { style: { background: shade(0.28, kindColours.get(mark)) } }, text, el("small", {}, mark));
  });
}

export function bars(entries, label = (name) => name, value = figure) {
  return el(
    "div.bars",
    {},
    entries.map(([name, share]) => [
      el("span.name", {}, label(name)),
      el("span.track", {}, el("i", { style: { width: `${100 * share}%` } })),
      el("span.number", {}, value(share)),
    ]),
  );
}

function content(value) {
  if (Array.isArray(value)) return marked(value);
  return value?.image?.startsWith("data:image/") ? el("img", { src: value.image, alt: "" }) : figure(value);
}

function cellsOf(table, actions) {
  const isNumber = (value) => typeof value === "number";
  if (table.style === "bars") {
    const most = table.columns.map((_, column) => Math.max(...table.rows.map((row) => row[column])));
    return (value, _, column) =>
      isNumber(value) && column
        ? el("td.bar", {}, el("i", { style: { width: `${(100 * value) / (most[column] || 1)}%` } }), el("span", {}, figure(value)))
        : el("td", {}, content(value));
  }
  if (table.style === "matrix") {
    return (value, row, column) => {
      if (!column) return el("th", { scope: "row" }, value);
      const total = table.rows[row].slice(1).reduce((sum, count) => sum + count, 0);
      const cell = row * (table.columns.length - 1) + column - 1;
      const title = `${figure(value)} rows labelled ${table.rows[row][0]} and predicted as ${table.columns[column]}`;
      const background = shade((0.7 * Math.sqrt(value / (total || 1))), PALETTE[row === column - 1 ? 0 : 3]);
      return el("td", {}, el("button", { title, style: { background }, onclick: () => actions.select({ cells: table.cells, cell }, title) }, figure(value)));
    };
  }
  return (value) => el(isNumber(value) ? "td.number" : "td", {}, content(value));
}

function linesChart({ title, columns, rows }) {
  const chart = createChart();
  const series = columns.slice(1).map((name, n) => ({ name, training: n > 0, points: rows.map((row) => [row[0], row[n + 1]]).filter(([, y]) => y !== null) }));
  chart.update({ title, x: columns[0], series });
  return chart.element;
}

function gallery({ title, columns, rows }) {
  const detail = (value, n) => el("p.hint", {}, typeof value === "number" && `${columns[n + 2]} `, content(value));
  const card = ([image, caption, ...rest]) => el("figure", {}, content(image), el("figcaption", {}, el("p", {}, el("b", {}, caption)), rest.map(detail)));
  return el("section.gallery", {}, el("h4", {}, title), el("div.cards", {}, rows.map(card)));
}

export function renderTable(table, actions) {
  if (table.style === "gallery") return gallery(table);
  if (table.style === "tradeoff") return tradeoffChart(table);
  if (table.style === "confusion") return confusionMap(table, actions);
  if (table.style === "coverage") return coverageCurve(table);
  if (table.style === "lines") return linesChart(table);
  const cell = cellsOf(table, actions);
  const numeric = (column) => table.style === "plain" && typeof table.rows[0]?.[column] === "number";
  const head = el("tr", {}, table.columns.map((name, column) => el(numeric(column) ? "th.number" : "th", { scope: "col" }, name)));
  const body = table.rows.map((row, r) => el("tr", {}, row.map((value, column) => cell(value, r, column))));
  const isWide = table.style === "plain" && table.rows.some((row) => row.some((value) => Array.isArray(value) || value?.length > 40));
  return el(
    isWide ? "section.table.wide" : "section.table",
    {},
    el("h4", {}, table.title),
    el("div.scroll", { tabindex: 0 }, el(`table.style-${table.style}`, {}, el("thead", {}, head), el("tbody", {}, body))),
  );
}
