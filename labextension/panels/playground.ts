// The playground as a widget. The model says which form it needs once it has loaded.
import { el, fill, root, setText } from "./dom";
import { Kernel, type Rendering } from "./kernel";
import type { AttentionExample } from "./payloads";
import { createCaptioning } from "./playground/captioning";
import { createChat } from "./playground/chat";
import { createGeneration } from "./playground/generation";
import { createPrediction } from "./playground/prediction";
import { createRecommendation } from "./playground/recommendation";
import { type Traits, createRequests } from "./playground/requests";
import { createTranslation } from "./playground/translation";
import { createAttention } from "./views/attention";

const FORMS = {
  generate: createGeneration,
  chat: createChat,
  predict: createPrediction,
  recommend: createRecommendation,
  caption: createCaptioning,
  translate: createTranslation,
};

function render({ model, el: host }: Rendering): () => void {
  const kernel = new Kernel<Traits>(model);
  const attention = createAttention();
  const [body, details] = [
    el("div.page"),
    el("details.answer", { hidden: true }, el("summary", {}, "Attention"), attention.element),
  ];
  const [status, notice] = [
    el("span.status", {}, "playground"),
    el("p.message.warning.staleness", { hidden: true, role: "alert" }),
  ];
  const header = el("header", {}, el("div.row", {}, el("b.title", {}, kernel.get("setup").title), status), notice);
  const form = el("fieldset", {}, body, details);
  const requests = createRequests(kernel, form);
  host.append(root(kernel.get("summary_id"), header, form));
  let isBuilt = false;

  function showAttention(example: AttentionExample | null): void {
    details.hidden = !example;
    if (example) attention.update([example]);
  }

  function build(): void {
    const setup = kernel.get("setup");
    if (isBuilt) return;
    isBuilt = Boolean(setup.mode);
    if (setup.mode) fill(body, FORMS[setup.mode]({ setup, kernel, requests, showAttention }));
    else
      fill(
        body,
        setup.error ? el("p.message.cause", { role: "alert" }, setup.error) : el("p.hint", {}, "Loading the model…"),
      );
  }

  function checkHealth(): void {
    const isDeleted = kernel.get("models").status === "deleted";
    form.disabled = kernel.isGone || isDeleted;
    notice.hidden = !form.disabled;
    header.dataset.status = isDeleted ? "deleted" : form.disabled ? "not live" : "playground";
    setText(status, header.dataset.status);
    if (!form.disabled) return;
    requests.cancel();
    const gone = "The kernel has gone, so this playground can neither answer nor record. Run its cell again.";
    setText(notice, isDeleted ? "This run was deleted or moved, so there is no model to ask." : gone);
  }

  kernel.watch("setup", build);
  kernel.onGone(checkHealth);
  build();
  kernel.watch("models", checkHealth);
  checkHealth();
  return () => kernel.dispose();
}

export default { render };
