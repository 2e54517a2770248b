// The panel's tabs. Each view takes one section of plain data, and is drawn only while it shows.
import { el, fill } from "../dom";
import type { Chart, Curves, RunSections, Table } from "../payloads";
import { createAttention } from "./attention";
import { createChart } from "./chart";
import { createEmbeddings } from "./embeddings";
import { createReview } from "./review";
import { createStepper } from "./stepper";
import { type Actions, renderTable } from "./tables";

type Sections = Omit<RunSections, "header">;
type Name = keyof Sections;

interface View<Data> {
  element: HTMLElement;
  update(data: Data): void;
  focus?(): void;
}

/** Drawing the same tables again would reset their sliders and unmark the chosen cell. */
function createTables(actions?: Actions) {
  const element = el("div.tables");
  let shown = "";

  function update(tables: Table[], stage?: string, step?: number): void {
    if (shown !== (shown = JSON.stringify([stage, step, tables])))
      fill(
        element,
        tables.map((table) => renderTable(table, actions, stage)),
      );
  }

  return { element, update };
}

export function createMetrics(actions?: Actions): View<Curves> {
  const [curves, tables] = [el("div.charts"), createTables(actions)];
  const charts = new Map<string, ReturnType<typeof createChart>>();
  const key = (chart: Chart): string => `${chart.stage} ${chart.title}`;
  let layout = "";

  function drawn(chart: Chart): ReturnType<typeof createChart> {
    const view = charts.get(key(chart)) ?? createChart();
    charts.set(key(chart), view);
    return view;
  }

  function update(data: Curves): void {
    // Moving a chart would drop its focus and hover, so that happens only when the set changes.
    if (layout !== (layout = data.charts.map(key).join())) {
      const stages = [...new Set(data.charts.map((chart) => chart.stage))].reverse();
      const ofStage = (stage?: string) =>
        data.charts.filter((chart) => chart.stage === stage).map((chart) => drawn(chart).element);
      fill(
        curves,
        stages.map((stage) => [stages.length > 1 && el("h4", {}, stage), ofStage(stage)]),
      );
    }
    for (const chart of data.charts) drawn(chart).update(chart);
    tables.update(data.tables);
  }

  return { element: el("div", {}, tables.element, curves), update };
}

function createResults(actions: Actions): View<Sections["results"]> {
  const tables = createTables(actions);
  return { element: tables.element, update: (data) => tables.update(data.tables) };
}

function createSamples(actions: Actions): View<Sections["samples"]> {
  const tables = createTables(actions);
  const stepper = createStepper<Sections["samples"]["frames"][number]>(({ stage, step, tables: own = [] }) =>
    tables.update(own, stage, step),
  );
  return { element: el("div", {}, stepper.element, tables.element), update: (data) => stepper.update(data.frames) };
}

function createAttentionReplay(): View<Sections["attention"]> {
  const view = createAttention();
  const stepper = createStepper<Sections["attention"]["frames"][number]>(
    (frame) => frame.examples && view.update(frame.examples),
  );
  return { element: el("div", {}, stepper.element, view.element), update: (data) => stepper.update(data.frames) };
}

function createData(actions: Actions): View<Sections["data"]> {
  const [notes, tables] = [el("ul.notes"), createTables(actions)];
  function update(data: Sections["data"]): void {
    fill(
      notes,
      data.notes.map((note) => el("li", {}, note)),
    );
    tables.update(data.tables);
  }
  return { element: el("div", {}, notes, tables.element), update };
}

function createLogs(): View<string> {
  const element = el("pre.logs", { tabindex: 0 });
  function update(text: string): void {
    const atEnd = element.scrollTop + element.clientHeight >= element.scrollHeight - 8;
    element.textContent = text;
    if (atEnd) element.scrollTop = element.scrollHeight;
  }
  return { element, update };
}

const frames = (data: { frames: unknown[] }): number => data.frames.length;

const TABS: {
  [N in Name]: [title: string, create: (actions: Actions) => View<Sections[N]>, size: (data: Sections[N]) => number];
} = {
  curves: ["Metrics", createMetrics, (data) => data.charts.length + data.tables.length],
  results: ["Results", createResults, (data) => data.tables.length],
  review: ["Review", createReview, (data) => data.rows.length],
  samples: ["Samples", createSamples, frames],
  attention: ["Attention", createAttentionReplay, frames],
  embeddings: ["Embeddings", createEmbeddings, frames],
  data: ["Data", createData, (data) => data.notes.length + data.tables.length],
  logs: ["Logs", createLogs, (text) => text.length],
};

export const TAB_SECTIONS = Object.keys(TABS) as Name[];

export function createTabs(actions: Actions) {
  const sections: Partial<Sections> = {};

  function createTab<N extends Name>(name: N) {
    const [title, create, size] = TABS[name];
    const view = create(actions);
    const button = el("button", { role: "tab", hidden: true, onclick: open }, title);
    let drawn: Sections[N] | undefined;

    function open(): void {
      pick(name);
      view.focus?.();
    }

    function isFilled(): boolean {
      const data = sections[name];
      return data !== undefined && size(data as Sections[N]) > 0;
    }

    function redraw(): void {
      if (drawn !== sections[name]) view.update((drawn = sections[name] as Sections[N]));
    }

    return {
      name,
      button,
      isFilled,
      redraw,
      page: el("div.page", { role: "tabpanel", "aria-label": title, hidden: true }, view.element),
    };
  }

  const tabs = TAB_SECTIONS.map(createTab);
  const bar = el(
    "div.tabs",
    { role: "tablist", hidden: true, onkeydown: arrows },
    tabs.map((tab) => tab.button),
  );
  const available = () => tabs.filter((tab) => tab.isFilled());
  const named = (name: string) => available().find((tab) => tab.name === name);
  // A model that was fitted at once has only dots for curves.
  const hasCurves = () => sections.curves?.charts.some((chart) => chart.series.some((line) => line.points[1]));
  const current = () => named(picked) ?? (hasCurves() ? undefined : named("results")) ?? available()[0];
  let picked = "";

  function draw(): void {
    for (const tab of tabs) {
      const isCurrent = tab === current();
      [tab.button.hidden, tab.page.hidden, tab.button.tabIndex] = [!tab.isFilled(), !isCurrent, isCurrent ? 0 : -1];
      tab.button.ariaSelected = String(isCurrent);
      if (isCurrent) tab.redraw();
    }
    bar.hidden = !available().length;
  }

  function pick(name: string): void {
    picked = name;
    draw();
  }

  function arrows(event: KeyboardEvent): void {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move) return;
    event.preventDefault();
    const count = available().length;
    const next = available()[(available().indexOf(current()) + move + count) % count];
    pick(next.name);
    next.button.focus();
  }

  function update(news: Partial<Sections>): void {
    Object.assign(sections, news);
    draw();
  }

  return {
    element: el(
      "div",
      {},
      bar,
      tabs.map((tab) => tab.page),
    ),
    update,
    pick,
  };
}
