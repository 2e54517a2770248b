// The status-bar item, and a notification when a run ends.
import { Notification } from "@jupyterlab/apputils";
import type { IStatusBar } from "@jupyterlab/statusbar";
import { Widget } from "@lumino/widgets";
import { type ListedRun as Run, isActive } from "../panels/payloads";
import type { Watcher } from "./watcher";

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
    item.node.textContent = first
      ? `${first.name} ${progress}${others.length ? ` and ${others.length} more` : ""}`
      : "";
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
  watcher.ended.connect((_, run) => {
    const actions = [{ label: "Open", callback: () => open(run) }];
    if (run.status === "failed")
      Notification.error(`${run.name} failed. ${run.cause ?? ""}`, { actions, autoClose: false });
    else if (run.status === "done")
      Notification.success(`${run.name} is done${run.result ? `: ${run.result}` : ""}.`, {
        actions,
        autoClose: 10_000,
      });
    else Notification.info(`${run.name} has stopped.`, { actions, autoClose: 5000 });
  });
}
