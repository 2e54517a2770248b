// Confusions among many classes: a map in which those that are confused lie together, and the worst pairs by name.
import { PALETTE, el, figure, fill, percent, tooltip } from "./dom.js";

const LISTED_PAIRS = 40;

/** Each row is [truth, predicted, count, cell], where the first two are places in `names`. */
export function confusionMap({ title, names, rows, cells }, actions) {
  const totals = names.map(() => 0);
  for (const [truth, , count] of rows) totals[truth] += count;
  const mistakes = rows.filter(([truth, predicted]) => truth !== predicted);
  const worst = Math.max(...mistakes.map(([, , count]) => count), 1);
  const said = ([truth, predicted, count]) => `${figure(count)} of ${figure(totals[truth])} rows labelled ${names[truth]} and predicted as ${names[predicted]}`;
  const select = (row) => actions.select({ cells, cell: row[3] }, said(row));
  const guides = el("g");
  const map = el("figure.confusion");

  function point(row) {
    const band = { fill: "var(--nbt-faint)", opacity: 0.3 };
    fill(guides, row && [el("rect", { x: 0, y: row[0], width: names.length, height: 1, ...band }), el("rect", { x: row[1], y: 0, width: 1, height: names.length, ...band })]);
  }

  function square(row) {
    const [truth, predicted, count] = row;
    const isRight = truth === predicted;
    const opacity = isRight ? 0.15 + (0.6 * count) / totals[truth] : 0.35 + 0.65 * Math.sqrt(count / worst);
    const onpointermove = (event) => (point(row), tip.show(event.clientX, event.clientY, said(row)));
    const onpointerleave = () => (point(null), tip.hide());
    return el("rect", { x: predicted, y: truth, width: 1, height: 1, fill: PALETTE[isRight ? 0 : 3], opacity, onpointermove, onpointerleave, onclick: () => select(row) });
  }

  function listed(row) {
    const [show, hide] = [() => point(row), () => point(null)];
    return el(
      "tr",
      { onpointerenter: show, onpointerleave: hide },
      el("td", {}, names[row[0]]),
      el("td", {}, names[row[1]]),
      el("td.number", {}, el("button.quiet", { title: said(row), onclick: () => select(row), onfocus: show, onblur: hide }, figure(row[2]))),
      el("td.number", {}, percent(row[2] / totals[row[0]])),
    );
  }

  map.append(el("svg", { viewBox: `0 0 ${names.length} ${names.length}`, role: "img", "aria-label": title }, guides, rows.map(square)), el("figcaption.hint", {}, "Truth runs down, and predictions across."));
  const tip = tooltip(map);
  const head = el("tr", {}, el("th", {}, "labelled"), el("th", {}, "predicted as"), el("th.number", {}, "rows"), el("th.number", {}, "of the class"));
  const pairs = el("table", {}, el("thead", {}, head), el("tbody", {}, mistakes.slice(0, LISTED_PAIRS).map(listed)));
  return el("section.whole", {}, el("h4", {}, title), el("div.split", {}, map, el("div.scroll.grow", { tabindex: 0 }, mistakes.length ? pairs : el("p.hint", {}, "No row is mistaken."))));
}
