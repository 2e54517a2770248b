// Which classes are taken for which. A click selects a cell's rows.
import { PALETTE, shade } from "../colours";
import { el, fill, tooltip } from "../dom";
import { figure, percent } from "../format";
import type { Confusion, Matrix, Selection } from "../payloads";

const [LISTED_PAIRS, MOST_LEVEL_NAMES] = [40, 6];

type Select = (selection: Selection, caption: string) => void;
type Pair = Confusion["rows"][number];

/** Marks the chosen cell, wherever in `section` it is drawn. */
function chooser(section: () => HTMLElement, cells: string, select: Select) {
  return (cell: number, caption: string): void => {
    section()
      .querySelectorAll<HTMLElement>("[data-cell]")
      .forEach((node) => node.classList.toggle("nbt-chosen", node.dataset.cell === String(cell)));
    select({ cells, cell }, caption);
  };
}

/** For few classes: every count. */
export function confusionMatrix({ title, columns, rows, cells }: Matrix, select: Select): HTMLElement {
  const [, ...names] = columns;
  const choose = chooser(() => section, cells, select);

  function line([truth, ...counts]: Matrix["rows"][number], row: number): HTMLElement {
    const total = counts.reduce((sum, count) => sum + count, 0) || 1;
    const buttons = counts.map((count, column) => {
      const [cell, said] = [
        row * names.length + column,
        `${figure(count)} rows labelled ${truth} and predicted as ${names[column]}`,
      ];
      const background = shade(0.7 * Math.sqrt(count / total), PALETTE[row === column ? 0 : 3]);
      return el(
        "td",
        {},
        el(
          "button",
          { title: said, "data-cell": cell, style: { background }, onclick: () => choose(cell, said) },
          figure(count),
        ),
      );
    });
    return el("tr", {}, el("th", { scope: "row", title: truth }, truth), buttons);
  }

  const head = el(
    "tr",
    {},
    el("th.hint", {}, "labelled ↓ predicted →"),
    names.map((name) => el("th", { scope: "col", title: name }, el("span", {}, name))),
  );
  const table = el(
    names.length > MOST_LEVEL_NAMES ? "table.style-matrix.turned" : "table.style-matrix",
    {},
    el("thead", {}, head),
    el("tbody", {}, rows.map(line)),
  );
  const section: HTMLElement = el(
    "section.table",
    {},
    el("h4", {}, title),
    el("div.scroll.tall", { tabindex: 0 }, table),
  );
  return section;
}

/** For many: a map in which those that are confused lie together, and the worst pairs by name. */
export function confusionMap({ title, names, rows, cells }: Confusion, select: Select): HTMLElement {
  const totals = names.map(() => 0);
  for (const [truth, , count] of rows) totals[truth] += count;
  const mistakes = rows.filter(([truth, predicted]) => truth !== predicted);
  const worst = Math.max(...mistakes.map(([, , count]) => count), 1);
  const said = ([truth, predicted, count]: Pair) =>
    `${figure(count)} of ${figure(totals[truth])} rows labelled ${names[truth]} and predicted as ${names[predicted]}`;
  const choose = chooser(() => section, cells, select);
  const [guides, map] = [el("g"), el("figure.confusion")];

  function point(pair: Pair | null): void {
    const band = { fill: "var(--nbt-faint)", opacity: 0.3 };
    fill(
      guides,
      pair && [
        el("rect", { x: 0, y: pair[0], width: names.length, height: 1, ...band }),
        el("rect", { x: pair[1], y: 0, width: 1, height: names.length, ...band }),
      ],
    );
  }

  function square(pair: Pair): SVGElement {
    const [truth, predicted, count, cell] = pair;
    const isRight = truth === predicted;
    return el("rect", {
      x: predicted,
      y: truth,
      width: 1,
      height: 1,
      fill: PALETTE[isRight ? 0 : 3],
      "fill-opacity": isRight ? 0.15 + (0.6 * count) / totals[truth] : 0.35 + 0.65 * Math.sqrt(count / worst),
      "data-cell": cell,
      onpointermove(event) {
        point(pair);
        tip.show(event.clientX, event.clientY, said(pair));
      },
      onpointerleave() {
        point(null);
        tip.hide();
      },
      onclick: () => choose(cell, said(pair)),
    });
  }

  function listed(pair: Pair): HTMLElement {
    const [truth, predicted, count, cell] = pair;
    const [show, hide] = [() => point(pair), () => point(null)];
    const button = el(
      "button.quiet",
      { title: said(pair), "data-cell": cell, onclick: () => choose(cell, said(pair)), onfocus: show, onblur: hide },
      figure(count),
    );
    return el(
      "tr",
      { onpointerenter: show, onpointerleave: hide },
      el("td", {}, names[truth]),
      el("td", {}, names[predicted]),
      el("td.number", {}, button),
      el("td.number", {}, percent(count / totals[truth])),
    );
  }

  const svg = el(
    "svg",
    { viewBox: `0 0 ${names.length} ${names.length}`, role: "img", "aria-label": title },
    guides,
    rows.map(square),
  );
  map.append(
    el("div.axes", {}, el("span"), el("span.hint", {}, "predicted as →"), el("span.hint.down", {}, "labelled →"), svg),
  );
  const tip = tooltip(map);
  const head = el(
    "tr",
    {},
    el("th", {}, "labelled"),
    el("th", {}, "predicted as"),
    el("th.number", {}, "rows"),
    el("th.number", {}, "of the class"),
  );
  const pairs = el("table", {}, el("thead", {}, head), el("tbody", {}, mistakes.slice(0, LISTED_PAIRS).map(listed)));
  const list = el(
    "div.scroll.grow",
    { tabindex: 0 },
    mistakes.length ? pairs : el("p.hint", {}, "No row is mistaken."),
  );
  const section: HTMLElement = el("section.whole", {}, el("h4", {}, title), el("div.split", {}, map, list));
  return section;
}
