// The playground as a widget. The model says which form it needs once it has loaded.
import { el, fill, root } from "./dom.js";
import { createAttention } from "./attention.js";
import { createRequests } from "./requests.js";
import { createGeneration } from "./generation.js";
import { createPrediction } from "./prediction.js";
import { createChat } from "./chat.js";
import { createCaptioning } from "./captioning.js";
import { createTranslation } from "./translation.js";

const FORMS = { generate: createGeneration, chat: createChat, predict: createPrediction, caption: createCaptioning, translate: createTranslation };

function render({ model, el: host }) {
  const attention = createAttention();
  const [body, details] = [el("div.page"), el("details", { hidden: true }, el("summary", {}, "Attention"), attention.element)];
  const title = el("div.row", {}, el("b.title", {}, model.get("_setup").title), el("span.status", {}, "playground"));
  host.append(root(model.get("_summary_id"), el("header", {}, title), body, details));

  function showAttention(example) {
    details.hidden = !example;
    if (example) attention.update([example]);
  }

  function build() {
    const setup = model.get("_setup");
    if (setup.error) fill(body, el("p.message.cause", { role: "alert" }, setup.error));
    else if (!setup.mode) fill(body, el("p.hint", {}, "Loading the model…"));
    else fill(body, FORMS[setup.mode](setup, createRequests(model), showAttention, model));
  }

  model.on("change:_setup", build);
  build();
}

export default { render };
