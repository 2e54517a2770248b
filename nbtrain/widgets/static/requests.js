// One request to the model at a time. A new one replaces the old, whose late updates are ignored.
import { el, figure } from "./dom.js";

const RECEIPT_MS = 1200;

export function createRequests(model) {
  const status = el("span.hint.request", { role: "status" });
  let current = null, silent;

  function say(text, isError = false) {
    status.textContent = text;
    status.classList.toggle("nbt-error", isError);
  }

  function send(action, content, handlers) {
    clearTimeout(silent);
    const request = Math.random().toString(36).slice(2);
    current = handlers && { request, ...handlers };
    model.send({ action, request, ...content });
    say(handlers ? "Working…" : "Cancelled");
    if (handlers) silent = setTimeout(() => say("The kernel is busy. This will run when its cell ends."), RECEIPT_MS);
  }

  model.on("msg:custom", (message) => {
    if (message.request !== current?.request) return;
    clearTimeout(silent);
    if (message.received) return say("Working…");
    if (!message.done) return current.onUpdate(message);
    const { onEnd } = current;
    current = null;
    say(message.error ?? (typeof message.step === "number" ? `Weights of step ${figure(message.step)}` : ""), Boolean(message.error));
    onEnd?.(message);
  });

  return { status, play: (content, handlers) => send("play", content, handlers), cancel: () => send("cancel", {}, null) };
}
