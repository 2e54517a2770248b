// Every run, with what can be done to it.
import { Widget } from "@lumino/widgets";
import { el, fill, root } from "../panels/dom";
import { duration, sizeText } from "../panels/format";
import { type ListedRun as Run, isActive } from "../panels/payloads";
import type { Watcher } from "./watcher";

export interface Actions {
  open(run: Run, section?: string): void;
  stop(run: Run): void;
  resume(run: Run): Promise<void>;
  remove(run: Run): void;
  goToCell(run: Run): void;
  insert(run: Run): void;
  stopSweep(run: Run): void;
}

function sparkline(values: number[]): SVGElement | null {
  if (values.length < 2) return null;
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const points = values.map(
    (value, n) => `${1 + (62 * n) / (values.length - 1)},${19 - (18 * (value - low)) / (high - low || 1)}`,
  );
  return el(
    "svg",
    { width: 64, height: 20, role: "img", "aria-label": "Training loss" },
    el("path.line", { d: `M${points.join("L")}` }),
  );
}

/** Its buttons are made once, so that a redraw never takes a click or the focus away. */
function createEntry(first: Run, actions: Actions) {
  let run = first;
  let drawn = "";
  const button = (label: string, act: () => void): HTMLButtonElement => el("button", { onclick: act }, label);
  const name: HTMLElement = el("button.open.grow", { title: "Open in a tab", onclick: () => actions.open(run) });
  const [status, bar, facts] = [el("span.status"), el("i"), el("div.row")];
  const [stop, resume, remove] = [
    button("Stop", () => actions.stop(run)),
    button("Resume", () => void start()),
    button("Delete", () => actions.remove(run)),
  ];
  const cell = button("Cell", () => actions.goToCell(run));
  cell.title = "Go to the cell that started this";
  const [insert, stopSweep] = [
    button("Insert", () => actions.insert(run)),
    button("Stop sweep", () => actions.stopSweep(run)),
  ];
  insert.title = "Add a cell to the current notebook that opens this run";
  const buttons = el(
    "div.row.buttons",
    {},
    stop,
    stopSweep,
    resume,
    button("Logs", () => actions.open(run, "logs")),
    cell,
    insert,
    remove,
  );
  const element: HTMLElement = el(
    "header.entry",
    { role: "listitem" },
    el("div.row", {}, name, status),
    el("div.progress", {}, bar),
    facts,
    buttons,
  );

  async function start(): Promise<void> {
    [resume.disabled, resume.textContent] = [true, "Starting"];
    await actions.resume(run);
    [resume.disabled, resume.textContent] = [false, "Resume"];
  }

  function update(next: Run): void {
    if (drawn === JSON.stringify(next)) return;
    [run, drawn] = [next, JSON.stringify(next)];
    [name.textContent, status.textContent, status.title, element.dataset.status] = [
      run.name,
      run.status,
      run.cause ?? "",
      run.status,
    ];
    bar.style.width = `${100 * run.fraction}%`;
    const texts = [
      `%${run.engine}`,
      run.phase ?? run.result,
      run.secondsLeft && `${duration(run.secondsLeft)} left`,
      run.memory && `${sizeText(run.memory)} RAM`,
      run.gpuMemory && `${sizeText(run.gpuMemory)} GPU`,
    ];
    fill(
      facts,
      el(
        "div.facts",
        {},
        texts.filter(Boolean).map((text) => el("span", {}, text)),
      ),
      sparkline(run.spark),
    );
    stopSweep.hidden = !isActive(run) || !run.sweep;
    [stop.hidden, stop.disabled] = [!isActive(run), run.phase === "Stopping"];
    [resume.hidden, remove.hidden, cell.hidden] = [
      isActive(run) || run.status === "done",
      isActive(run),
      !run.notebook,
    ];
  }

  return { element, update };
}

export class Sidebar extends Widget {
  private readonly entries = new Map<string, ReturnType<typeof createEntry>>();
  private readonly list: HTMLElement = el("div", { role: "list" });
  private readonly note: HTMLElement = el("p.hint");

  constructor(
    private readonly watcher: Watcher,
    private readonly actions: Actions,
  ) {
    super();
    this.id = "nbtrain-sidebar";
    this.addClass("nbtrain-scroll");
    this.node.append(root(null, el("h4", {}, "Training runs"), this.note, this.list));
    watcher.isShown = () => this.isVisible;
    watcher.changed.connect(() => this.update());
  }

  protected onAfterShow(): void {
    this.update();
    this.watcher.refresh();
  }

  protected onUpdateRequest(): void {
    if (!this.isVisible) return;
    const { runs, problem } = this.watcher;
    this.note.textContent = problem ?? "No runs yet. Start one from a notebook, or open a demo from the launcher.";
    this.note.hidden = !problem && runs.length > 0;
    const ids = new Set(runs.map((run) => run.id));
    for (const [id, entry] of this.entries) {
      if (!ids.has(id) && this.entries.delete(id)) entry.element.remove();
    }
    runs.forEach((run, place) => {
      const entry = this.entries.get(run.id) ?? createEntry(run, this.actions);
      this.entries.set(run.id, entry);
      entry.update(run);
      if (this.list.children[place] !== entry.element)
        this.list.insertBefore(entry.element, this.list.children[place] ?? null);
    });
  }
}
