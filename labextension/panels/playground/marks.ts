// Verdicts on pairs of replies. The kernel writes each to disk, and one counts as saved only once it says so.
import { messageOf } from "../api";
import { el, fill } from "../dom";
import { snippet } from "../format";
import { newId } from "../kernel";
import type { Context } from "./requests";

export interface Mark {
  turns: string[];
  replies: string[];
  verdict: "first" | "second" | "tie" | "both bad";
}

export function createMarks({ kernel, setup }: Context) {
  const [status, undo] = [el("span.hint", { role: "status" }), el("button", { onclick: takeBack }, "Undo")];
  const code = el("pre.code", {}, snippet(`${setup.call}.playground().preferences  # .ratings has them for KTO.`));
  const made: { id: string; reopen(): void }[] = [];
  let [waiting, failure] = [0, ""];

  function refresh(): void {
    const count = kernel.get("marked");
    fill(
      status,
      failure || (waiting ? "Saving… If a cell is running, this waits for its end." : count ? `${count} saved` : ""),
    );
    status.classList.toggle("nbt-error", Boolean(failure));
    [undo.hidden, code.hidden] = [!made.length, !count];
  }

  async function post(action: string, content: object): Promise<void> {
    waiting++;
    refresh();
    failure = await kernel.ask(action, content).then(() => "", messageOf);
    waiting--;
    refresh();
  }

  function add(mark: Mark, reopen: () => void): void {
    const id = newId();
    made.push({ id, reopen });
    void post("mark", { id, ...mark });
  }

  function takeBack(): void {
    const last = made.pop();
    void post("unmark", { id: last?.id });
    last?.reopen();
  }

  kernel.watch("marked", refresh);
  refresh();
  return { element: el("div.marks", {}, el("div.row", {}, undo, status), code), add };
}
