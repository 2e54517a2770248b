// A multi-turn chat. It can offer two replies to choose between, or set the starting model's reply beside one.
import { choice, el, fill, roving, tooltip } from "../dom";
import { modelText } from "../format";
import type { Ending, Token, Update } from "../payloads";
import { createControls } from "./controls";
import { tokenSpan } from "./generation";
import { type Mark, createMarks } from "./marks";
import type { Context, Question } from "./requests";

// Each offer of two replies gets seeds of its own, so that asking again brings others.
const SEEDS_PER_OFFER = 100;

interface Exchange {
  text: string;
  nodes: HTMLElement[];
}

export function createChat(context: Context): HTMLElement {
  const { setup, kernel, requests } = context;
  const controls = createControls({}, { ...setup.controls, without: ["num_return_sequences"] });
  const variant = choice("Model", () => {});
  const two: HTMLInputElement = el("input", { type: "checkbox", onchange: () => (beside.checked = false) });
  const beside = el("input", { type: "checkbox", onchange: () => (two.checked = false) });
  const message = el("textarea", {
    rows: 2,
    "aria-label": "Message",
    placeholder: "Enter sends, and Shift+Enter starts a new line",
    onkeydown: keys,
  });
  const [log, marks] = [el("div.log", { role: "log" }), createMarks(context)];
  const [send, cancel] = [el("button.action", { onclick: say }, "Send"), el("button", { onclick: abandon }, "Cancel")];
  const modes = [el("label.field", {}, two, "Two replies"), el("label.field", {}, beside, "Beside base")];
  const toolbar = el(
    "div.row",
    {},
    send,
    cancel,
    el("button", { onclick: clear }, "Clear"),
    modes,
    variant.element,
    requests.status,
  );
  const element = el(
    "div.generation",
    {},
    el("div.split", {}, el("div.grow", {}, log, message, toolbar, marks.element), controls.element),
  );
  const tip = tooltip(element);
  let turns = kernel.get("turns");
  let pending: Exchange | null = null;
  let offers = 0;

  function keys(event: KeyboardEvent): void {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    say();
  }

  function settle(next: Exchange | null, replies: string[] = []): void {
    pending = next;
    // So that a reload finds the chat as it was.
    kernel.set("turns", turns);
    kernel.set("offer", next && replies.length ? [next.text, ...replies] : []);
    [send.disabled, cancel.disabled] = [Boolean(pending), !pending];
    log.scrollTop = log.scrollHeight;
  }

  /** Take the unanswered message back into the box. */
  function withdraw(): void {
    if (!pending) return;
    message.value ||= pending.text;
    pending.nodes.forEach((node) => node.remove());
    settle(null);
  }

  function abandon(): void {
    requests.cancel("Cancelled");
    withdraw();
  }

  function clear(): void {
    if (pending) abandon();
    turns = [];
    fill(log);
    settle(null);
  }

  /** Stream one model's replies into `bubbles`, and pass them to `onReplies` once they are whole. */
  function ask(
    content: Question,
    bubbles: HTMLElement[],
    onReplies: (replies: string[], alike?: number) => void,
  ): void {
    let tokens = bubbles.map((): Token[] => []);
    let whole: Update = {};

    function onUpdate(update: Update): void {
      const { draft, sequence = 0, token, again, replies } = update;
      if (replies) whole = update;
      else if (again) tokens = bubbles.map(() => []);
      else if (draft !== undefined) fill(bubbles[0], draft);
      else if (token) {
        if (!tokens[sequence].length) fill(bubbles[sequence]);
        const shown = tokens[sequence].length ? token : { ...token, text: token.text.trimStart() };
        tokens[sequence].push(shown);
        bubbles[sequence].append(tokenSpan(shown, tip));
      }
      log.scrollTop = log.scrollHeight;
    }

    function onEnd({ error, model }: Ending): void {
      if (error || !whole.replies) return withdraw();
      whole.replies.forEach((reply, index) => {
        let said = "";
        if (model) bubbles[index].dataset.model = modelText(model).replace(/(: )?finished model$/, "");
        const within = tokens[index].filter((token) => reply.startsWith((said += token.text).trim()));
        fill(
          bubbles[index],
          reply ? within.map((token) => tokenSpan(token, tip)) : el("span.hint", {}, "(an empty reply)"),
        );
      });
      onReplies(whole.replies, whole.alike);
    }

    requests.play(content, { onUpdate, onEnd });
  }

  function keep(asked: string[], reply: string): void {
    turns = [...asked, reply];
    settle(null);
  }

  /** Wait for a verdict on two replies. Undoing it brings the chat back here. */
  function offer(exchange: Exchange, asked: string[], replies: string[], bubbles: HTMLElement[]): void {
    const [[, row, below], before] = [exchange.nodes, [...log.children]];
    const button = (label: string, verdict: Mark["verdict"]) => el("button", { onclick: () => decide(verdict) }, label);
    const preferring = [button("Prefer this", "first"), button("Prefer this", "second")];

    function open(): void {
      if (message.value === exchange.text) message.value = "";
      turns = asked.slice(0, -1);
      bubbles.forEach((bubble, index) => bubble.append(preferring[index]));
      fill(row, bubbles);
      fill(below, button("Tie", "tie"), button("Both bad", "both bad"));
      fill(log, before);
      settle(exchange, replies);
    }

    function decide(verdict: Mark["verdict"]): void {
      marks.add({ turns: asked, replies, verdict }, () => {
        if (pending) abandon();
        open();
      });
      if (verdict === "both bad") return withdraw();
      const index = verdict === "second" ? 1 : 0;
      preferring.forEach((one) => one.remove());
      fill(row, bubbles[index]);
      fill(below);
      keep(asked, replies[index]);
    }

    open();
  }

  function begin(text: string, bubbles: HTMLElement[]): Exchange {
    const nodes = [el("div.bubble.mine", {}, text), el("div.replies", {}, bubbles), el("div.row.verdicts")];
    log.append(...nodes);
    return { text, nodes };
  }

  function say(): void {
    const text = message.value.trim();
    if (!text || pending) return;
    const [asked, decoding] = [[...turns, text], controls.settings()];
    const content = { texts: asked, decoding, variant: variant.value };
    const bubbles = Array.from({ length: two.checked || beside.checked ? 2 : 1 }, () => roving(el("div.bubble")));
    const exchange = begin(text, bubbles);
    const [, row, below] = exchange.nodes;
    message.value = "";
    settle(exchange);

    if (beside.checked) {
      ask(content, [bubbles[1]], (replies) =>
        ask({ ...content, variant: "base" }, [bubbles[0]], () => keep(asked, replies[0])),
      );
    } else if (two.checked) {
      const seed = decoding.num_beams ? undefined : Number(decoding.seed ?? 0) + SEEDS_PER_OFFER * offers++;
      Object.assign(decoding, { num_return_sequences: 2, do_sample: !decoding.num_beams, seed });
      ask(content, bubbles, (replies, alike) => {
        if (!alike) return offer(exchange, asked, replies, bubbles);
        fill(row, bubbles[0]);
        fill(
          below,
          el(
            "span.hint",
            {},
            `All ${alike} replies were the same, so there is nothing to choose. Sample with a higher temperature or top-p.`,
          ),
        );
        keep(asked, replies[0]);
      });
    } else ask(content, bubbles, (replies) => keep(asked, replies[0]));
  }

  function offerVariants(): void {
    const { variants } = kernel.get("models");
    variant.offer(variants);
    modes[1].hidden = !variants.includes("base");
  }

  fill(
    log,
    turns.map((text, n) =>
      n % 2 ? el("div.replies", {}, el("div.bubble", {}, text)) : el("div.bubble.mine", {}, text),
    ),
  );
  kernel.watch("models", offerVariants);
  kernel.onGone(withdraw);
  offerVariants();
  const [awaiting, ...replies] = kernel.get("offer");
  const bubbles = replies.map((reply) => el("div.bubble", {}, reply));
  if (awaiting) offer(begin(awaiting, bubbles), [...turns, awaiting], replies, bubbles);
  else settle(null);
  return element;
}
