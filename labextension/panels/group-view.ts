// Several runs, live: each one's progress, then what differs, then their curves overlaid.
import { type Api, messageOf } from "./api";
import { colour } from "./colours";
import { type Child, el, fill, setText } from "./dom";
import { Feed, type Health, STATUS_EVENT } from "./feed";
import type { Kernel } from "./kernel";
import { type GroupSections, isActive } from "./payloads";
import { createMetrics } from "./views/tabs";

type Run = GroupSections["header"]["runs"][number];

/** Those that wait go first, or each would start as the one before it stopped. */
export async function stopAll(api: Api, runs: Pick<Run, "id" | "status">[]): Promise<void> {
  for (const status of ["queued", "running"])
    await Promise.all(runs.filter((run) => run.status === status).map((run) => api.act(run.id, "stop")));
}

export function createGroupView(
  api: Api,
  ids: string[],
  kernel?: Kernel<GroupSections & { versions: object }>,
  onHealth?: (health: Health) => void,
) {
  const [lines, notice, metrics] = [
    el("div.runs.grow"),
    el("p.message.warning", { hidden: true, role: "alert" }),
    createMetrics(),
  ];
  const stop = el("button.action", { hidden: true, onclick: stopThem }, "Stop all");
  const element = el("div", {}, el("div.split", {}, lines, stop), notice, el("div.page", {}, metrics.element));
  let runs: Run[] = [];
  let health: Health = "live";

  function say(text: string): void {
    setText(notice, text);
    notice.hidden = !text;
  }

  function stopThem(): void {
    const late = () => say("The kernel is busy. It will stop the runs when it is free. Interrupting the cell is safe.");
    feed
      .act(() => stopAll(api, runs), "stop", {}, late)
      .then(
        () => say(""),
        (error) => say(messageOf(error)),
      );
  }

  function line({ name, status, fraction, cause }: Run, n: number): Child {
    return [
      el("span", {}, el("i.swatch", { style: { background: colour(n) } }), name),
      el("span.track", {}, el("i", { style: { width: `${100 * fraction}%`, background: colour(n) } })),
      el(
        cause ? "span.error" : "span.hint",
        { title: cause },
        { live: status, deleted: "deleted", "cut off": "not live" }[health],
      ),
    ];
  }

  function draw(): void {
    fill(lines, runs.map(line));
    stop.hidden = health !== "live" || !runs.some(isActive);
  }

  const feed = new Feed<GroupSections>({
    element,
    kernel,
    names: ["header", "curves"],
    load: (have) => api.comparison(ids, have),
    update({ header, curves }) {
      const deleted = () => runs.filter((run) => run.status === "deleted").length;
      const before = deleted();
      runs = header?.runs ?? runs;
      if (deleted() > before) document.dispatchEvent(new Event(STATUS_EVENT));
      draw();
      if (curves) metrics.update(curves);
    },
    onHealth(next, why) {
      health = next;
      say(
        {
          live: "",
          deleted: "These runs were deleted or moved.",
          "cut off": `${why} Run the cell again for a live panel.`,
        }[health],
      );
      draw();
      onHealth?.(health);
    },
  });
  return { element, dispose: () => feed.dispose() };
}
