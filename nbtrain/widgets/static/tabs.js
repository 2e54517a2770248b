// The panel's tabs. Each view takes one section of plain data, and is drawn only while it shows.
import { el, fill } from "./dom.js";
import { createChart } from "./chart.js";
import { renderTable } from "./tables.js";
import { createReview } from "./review.js";
import { createStepper } from "./stepper.js";
import { createAttention } from "./attention.js";
import { createEmbeddings } from "./embeddings.js";

export function createMetrics(actions) {
  const [curves, tables] = [el("div.charts"), el("div.tables")];
  const charts = new Map();
  let layout = "", shownTables = "";
  function update(data) {
    const key = (chart) => `${chart.stage} ${chart.title}`;
    for (const chart of data.charts) {
      if (!charts.has(key(chart))) charts.set(key(chart), createChart());
    }
    // Moving a chart would drop its focus and hover, so that happens only when the set changes.
    if (layout !== data.charts.map(key).join()) {
      layout = data.charts.map(key).join();
      const stages = [...new Set(data.charts.map((chart) => chart.stage))].reverse();
      const ofStage = (stage) => data.charts.filter((chart) => chart.stage === stage).map((chart) => charts.get(key(chart)).element);
      fill(curves, stages.map((stage) => [stages.length > 1 && el("h4", {}, stage), ofStage(stage)]));
    }
    for (const chart of data.charts) charts.get(key(chart)).update(chart);
    if (shownTables !== JSON.stringify(data.tables)) {
      shownTables = JSON.stringify(data.tables);
      fill(tables, data.tables.map((table) => renderTable(table, actions)));
    }
  }
  return { element: el("div", {}, tables, curves), update };
}

function createResults(actions) {
  const element = el("div.tables");
  const render = (table) => renderTable(table, { select: (what, caption) => actions.select({ stage: table.stage, ...what }, caption) });
  return { element, update: ({ tables }) => fill(element, tables.map(render)) };
}

function createSamples(actions) {
  const tables = el("div.tables");
  const stepper = createStepper(({ stage, tables: shown = [] }) => {
    const select = (what, caption) => actions.select({ stage, ...what }, caption);
    fill(tables, shown.map((table) => renderTable(table, { select })));
  });
  return { element: el("div", {}, stepper.element, tables), update: (data) => stepper.update(data.frames) };
}

function createAttentionReplay() {
  const view = createAttention();
  const stepper = createStepper((frame) => frame.examples && view.update(frame.examples));
  return { element: el("div", {}, stepper.element, view.element), update: (data) => stepper.update(data.frames) };
}

function createData(actions) {
  const element = el("div");
  const update = ({ notes, tables }) =>
    fill(element, el("ul.notes", {}, notes.map((note) => el("li", {}, note))), el("div.tables", {}, tables.map((table) => renderTable(table, actions))));
  return { element, update };
}

function createLogs() {
  const element = el("pre.logs", { tabindex: 0 });
  function update(text) {
    const atEnd = element.scrollTop + element.clientHeight >= element.scrollHeight - 8;
    element.textContent = text;
    if (atEnd) element.scrollTop = element.scrollHeight;
  }
  return { element, update };
}

const hasFrames = (data) => data.frames.length;

export const TABS = [
  { section: "curves", title: "Metrics", create: createMetrics, filled: (data) => data.charts.length + data.tables.length },
  { section: "results", title: "Results", create: createResults, filled: (data) => data.tables.length },
  { section: "review", title: "Review", create: createReview, filled: (data) => data.rows.length },
  { section: "samples", title: "Samples", create: createSamples, filled: hasFrames },
  { section: "attention", title: "Attention", create: createAttentionReplay, filled: hasFrames },
  { section: "embeddings", title: "Embeddings", create: createEmbeddings, filled: hasFrames },
  { section: "data", title: "Data", create: createData, filled: (data) => data.notes.length + data.tables.length },
  { section: "logs", title: "Logs", create: createLogs, filled: (text) => text.length },
];

export function createTabs(actions) {
  const tabs = TABS.map((tab) => {
    const button = el("button", { role: "tab", hidden: true, onclick: () => (pick(tab.section), view.focus?.()) }, tab.title);
    const view = tab.create(actions);
    return { ...tab, button, view, page: el("div.page", { role: "tabpanel", "aria-label": tab.title, hidden: true }, view.element), data: null, drawn: null };
  });
  const bar = el("div.tabs", { role: "tablist", onkeydown: arrows }, tabs.map((tab) => tab.button));
  const available = () => tabs.filter((tab) => tab.data && tab.filled(tab.data));
  let picked = null;
  const current = () => available().find((tab) => tab.section === picked) ?? available()[0];

  function draw() {
    for (const tab of tabs) {
      const isCurrent = tab === current();
      [tab.button.hidden, tab.page.hidden, tab.button.tabIndex] = [!available().includes(tab), !isCurrent, isCurrent ? 0 : -1];
      tab.button.setAttribute("aria-selected", isCurrent);
      if (isCurrent && tab.drawn !== tab.data) tab.view.update((tab.drawn = tab.data));
    }
    bar.hidden = !available().length;
  }

  function pick(section) {
    picked = section;
    draw();
  }

  function arrows(event) {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move) return;
    event.preventDefault();
    const next = available().at((available().indexOf(current()) + move) % available().length);
    pick(next.section);
    next.button.focus();
  }

  function update(section, data) {
    tabs.find((tab) => tab.section === section).data = data;
    draw();
  }

  return { element: el("div", {}, bar, tabs.map((tab) => tab.page)), update, pick };
}
