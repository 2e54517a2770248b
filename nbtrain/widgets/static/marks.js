// Verdicts on pairs of replies. The kernel writes each to disk, and one counts as saved only once it says so.
import { el, fill } from "./dom.js";

export function createMarks(model) {
  const [status, undo] = [el("span.hint", { role: "status" }), el("button", { onclick: takeBack }, "Undo")];
  const made = [], waiting = new Set();
  let failure = null;

  function refresh() {
    const count = model.get("_marked");
    const saved = count ? [`${count} saved, in this panel's `, el("code", {}, ".preferences"), " and ", el("code", {}, ".ratings")] : [];
    fill(status, failure ?? (waiting.size ? "Saving… If a cell is running, this waits for its end." : saved));
    status.classList.toggle("nbt-error", Boolean(failure));
    undo.hidden = !made.length;
  }

  function post(action, content) {
    waiting.add(content.id);
    model.send({ action, ...content });
    refresh();
  }

  function add(mark, reopen) {
    const id = Math.random().toString(36).slice(2);
    made.push({ id, reopen });
    post("mark", { id, ...mark });
  }

  function takeBack() {
    const { id, reopen } = made.pop();
    post("unmark", { id });
    reopen();
  }

  model.on("change:_marked", refresh);
  model.on("msg:custom", ({ request, saved, unsaved }) => {
    if (!saved && !unsaved) return;
    waiting.delete(request);
    failure = unsaved ?? null;
    refresh();
  });
  refresh();
  return { element: el("div.row", {}, undo, status), add };
}
