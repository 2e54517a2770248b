// One request to the model at a time. A new one replaces the old, whose late updates are ignored.
// An answer is on show only while it is the answer to what is typed.
import { el } from "../dom";
import { modelText } from "../format";
import { type Kernel, newId } from "../kernel";
import type { AttentionExample, Decoding, Ending, Models, Setup, Update } from "../payloads";

const RECEIPT_MS = 1200;

export interface Traits {
  setup: Setup;
  models: Models;
  marked: number;
  turns: string[];
  /** A message and the two replies that await a choice, or nothing. */
  offer: string[];
  summary_id: string;
}

export interface Handlers {
  onUpdate(update: Update): void;
  onEnd?(ending: Ending): void;
}

export interface Question {
  texts: string[];
  decoding: Decoding;
  variant?: string | null;
}

/** What each kind of playground is given. */
export interface Context {
  setup: Setup;
  kernel: Kernel<Traits>;
  requests: Requests;
  showAttention(example: AttentionExample | null): void;
}

export type Requests = ReturnType<typeof createRequests>;

/** Its `data-answer` on the `host` is "current", "due" or "none", by which elements of the class answer fade or go. */
export function createRequests(kernel: Kernel<Traits>, host: HTMLElement) {
  const status = el("span.hint.request", { role: "status" });
  let current: (Handlers & { request: string }) | null = null;
  let silent: number | undefined;

  function say(text: string, isError = false): void {
    status.textContent = text;
    status.classList.toggle("nbt-error", isError);
  }

  /** The input has changed, so what is on show or on its way no longer answers it. */
  function outdate(): void {
    clearTimeout(silent);
    current = null;
    if (host.dataset.answer === "current") host.dataset.answer = "due";
  }

  function play(question: Question, handlers: Handlers): void {
    outdate();
    current = { request: newId(), ...handlers };
    kernel.send("play", current.request, question);
    say("Working…");
    silent = window.setTimeout(() => {
      host.dataset.answer = "none";
      say("The kernel is busy, and will answer when its cell ends. If it was restarted, run this cell again.");
    }, RECEIPT_MS);
  }

  /** Without `text`, the answer goes too. */
  function cancel(text = ""): void {
    const isAnswering = host.dataset.answer === "current";
    outdate();
    kernel.send("cancel", newId());
    host.dataset.answer = text && isAnswering ? "current" : "none";
    say(text);
  }

  kernel.listen<Update & Ending & { request?: string; received?: boolean; done?: boolean }>((message) => {
    if (!current || message.request !== current.request) return;
    clearTimeout(silent);
    if (message.received) return say("Working…");
    host.dataset.answer = message.error ? "none" : "current";
    if (!message.done) return current.onUpdate(message);
    const { onEnd } = current;
    current = null;
    const source = message.model ? `From ${modelText(message.model).replace(/^(finished|best)/, "the $1")}` : "";
    say(message.error ?? (message.note ? `${source}. ${message.note}` : source), Boolean(message.error));
    onEnd?.(message);
  });

  return { status, play, cancel, outdate };
}

/** Calls `ask` once typing has paused. */
export function afterTyping(requests: Requests, ask: () => void): () => void {
  let pause: number | undefined;
  return () => {
    requests.outdate();
    clearTimeout(pause);
    pause = window.setTimeout(ask, 250);
  };
}
