// The live panel as a widget: wires the views to the kernel's traits.
import { el, fill, root } from "./dom.js";
import { createExport } from "./exporting.js";
import { followModel } from "./following.js";
import { SECTIONS, createRunView } from "./run-view.js";
import { askServer } from "./server.js";

const ANSWER_MS = 1500;

function render({ model, el: host }) {
  let unanswered;
  const deciding = new Map();
  const selected = el("p.hint.selected", { "aria-live": "polite" });

  function askKernel(action) {
    model.send({ action });
    clearTimeout(unanswered);
    const command = `nbtrain ${action} ${model.get("_header").name}`;
    const advice = `The kernel is busy, and will ${action} the run when it is free. Interrupting the cell is safe; or, in a terminal: ${command}`;
    unanswered = setTimeout(() => view.say(advice), ANSWER_MS);
  }

  const actions = {
    async stop() {
      if (!(await askServer(model.get("_header").id, "stop"))) askKernel("stop");
    },
    resume: () => askKernel("resume"),
    async decide(decision) {
      if (await askServer(model.get("_header").id, "decide", decision)) return;
      const request = `${Date.now()}-${Math.random()}`;
      model.send({ action: "decide", decision, request });
      const late = setTimeout(() => view.say("The kernel is busy. Your decisions are saved when it is free, so keep this page open."), ANSWER_MS);
      const error = await new Promise((resolve) => deciding.set(request, resolve));
      clearTimeout(late);
      if (error) throw new Error(error);
    },
    select(what, caption) {
      model.set("_selected", what);
      model.save_changes();
      fill(selected, caption && [`${caption}: `, el("code", {}, "panel.selection"), " has your rows, where ", el("code", {}, "panel = run.panel()")]);
    },
  };
  const view = createRunView(actions);
  const exporting = createExport(model);
  host.append(root(model.get("_summary_id"), view.elements, selected, exporting.element));
  model.on("msg:custom", ({ answered, request, error }) => {
    deciding.get(request)?.(error);
    deciding.delete(request);
    if (answered === "poll" || answered === "export status") return;
    clearTimeout(unanswered);
    view.say(answered === "decide" ? null : error);
  });
  const stopFollowing = followModel(model, SECTIONS, view.update);
  return () => [stopFollowing, exporting.stop].forEach((stop) => stop());
}

export default { render };
