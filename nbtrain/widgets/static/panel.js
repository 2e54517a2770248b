// The live panel as a widget: wires the views to the kernel's traits.
import { el, fill, root } from "./dom.js";
import { createHeader } from "./header.js";
import { TABS, createTabs } from "./tabs.js";
import { stopThroughServer } from "./server.js";

const ANSWER_MS = 1500;

function render({ model, el: host }) {
  let unanswered;
  const selected = el("p.hint.selected", { "aria-live": "polite" });

  function askKernel(action) {
    model.send({ action });
    clearTimeout(unanswered);
    const command = `nbtrain ${action} ${model.get("_header").name}`;
    const advice = `The kernel is busy, and will ${action} the run when it is free. Interrupting the cell is safe; or, in a terminal: ${command}`;
    unanswered = setTimeout(() => header.say(advice), ANSWER_MS);
  }

  const actions = {
    async stop() {
      if (!(await stopThroughServer(model.get("_header").id))) askKernel("stop");
    },
    resume: () => askKernel("resume"),
    select(what, caption) {
      model.set("_selected", what);
      model.save_changes();
      fill(selected, caption && [`${caption}: `, el("code", {}, "panel.selection"), " has your rows, where ", el("code", {}, "panel = run.panel()")]);
    },
  };
  const [header, tabs] = [createHeader(actions), createTabs(actions)];
  host.append(root(model.get("_summary_id"), header.element, tabs.element, selected));

  const follow = (section, update) => {
    model.on(`change:_${section}`, () => update(model.get(`_${section}`)));
    update(model.get(`_${section}`));
  };
  follow("header", header.update);
  for (const { section } of TABS) follow(section, (data) => tabs.update(section, data));
  model.on("msg:custom", ({ error }) => {
    clearTimeout(unanswered);
    header.say(error);
  });
}

export default { render };
