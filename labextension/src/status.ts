// The status-bar item, and a notification when a run ends.
import { Notification } from "@jupyterlab/apputils";
import type { IStatusBar } from "@jupyterlab/statusbar";
import { Widget } from "@lumino/widgets";
import { type ListedRun as Run, isActive } from "../panels/payloads";
import type { Watcher } from "./watcher";

const MOST_LETTERS = 40;

export function addStatusItem(bar: IStatusBar, watcher: Watcher, onClick: () => void): void {
  const item = new Widget({ tag: "button" });
  const changed = watcher.changed;
  item.addClass("nbtrain-status");
  item.node.addEventListener("click", onClick);
  changed.connect(() => {
    const [first, ...others] = watcher.runs
      .filter(isActive)
      .sort((a, b) => Number(a.status === "queued") - Number(b.status === "queued") || b.fraction - a.fraction);
    const progress = first?.status === "queued" ? "queued" : `${Math.floor(100 * first?.fraction)}%`;
    const name = first?.name.length > MOST_LETTERS ? `${first.name.slice(0, MOST_LETTERS)}…` : first?.name;
    item.node.title = first?.name ?? "";
    item.node.textContent = first ? `${name} ${progress}${others.length ? ` and ${others.length} more` : ""}` : "";
  });
  bar.registerStatusItem("nbtrain:status", {
    item,
    align: "left",
    rank: 10,
    isActive: () => watcher.runs.some(isActive),
    activeStateChanged: changed,
  });
}

export function notifyOfEndings(watcher: Watcher, open: (run: Run) => void): void {
  watcher.ended.connect((_, runs) => {
    // A sweep is told of once, when all of it has ended.
    for (const sweep of new Set(runs.map((run) => run.sweep).filter(Boolean))) {
      const own = watcher.runs.filter((run) => run.sweep === sweep);
      const statuses = [...new Set(own.map((run) => run.status))];
      const counts = statuses.map((status) => `${own.filter((run) => run.status === status).length} ${status}`);
      if (!own.some(isActive)) Notification.info(`A sweep has ended: ${counts.join(", ")}.`, { autoClose: 10_000 });
    }
    runs.filter((run) => !run.sweep).forEach(notify);
  });

  function notify(run: Run): void {
    const actions = [{ label: "Open", callback: () => open(run) }];
    if (run.status === "failed")
      Notification.error(`${run.name} failed. ${run.cause ?? ""}`, { actions, autoClose: false });
    else if (run.status === "done")
      Notification.success(`${run.name} is done${run.result ? `: ${run.result}` : ""}.`, {
        actions,
        autoClose: 10_000,
      });
    else Notification.info(`${run.name} has stopped.`, { actions, autoClose: 5000 });
  }
}
