// A multi-turn chat. It can offer two replies and record which one the user prefers.
import { choice, el, fill, tooltip } from "./dom.js";
import { createControls } from "./controls.js";
import { tokenSpan } from "./generation.js";

export function createChat(setup, requests, _showAttention, model) {
  const controls = createControls({ onMove() {}, onSettle() {} }, { ...setup.controls, without: ["num_return_sequences"] });
  const variant = choice("Model", () => {});
  variant.offer(setup.variants ?? []);
  const two = el("input", { type: "checkbox" });
  const message = el("textarea", { rows: 2, "aria-label": "Message", placeholder: "Enter sends, and Shift+Enter starts a new line", onkeydown: keys });
  const [log, count] = [el("div.log", { role: "log" }), el("span.hint")];
  const [send, cancel] = [el("button.action", { onclick: say }, "Send"), el("button", { onclick: abandon }, "Cancel")];
  const toolbar = el("div.row", {}, send, cancel, el("button", { onclick: clear }, "Clear"), el("label.field", {}, two, "Two replies"), variant.element, requests.status);
  const element = el("div.generation", {}, el("div.split", {}, el("div.grow", {}, log, message, toolbar, count), controls.element));
  const tip = tooltip(element);
  let turns = [], pending = null;

  function keys(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    say();
  }

  function settle(next) {
    pending = next;
    [send.disabled, cancel.disabled] = [Boolean(pending), !pending];
    log.scrollTop = log.scrollHeight;
  }

  /** Take the unanswered message back into the box. */
  function withdraw() {
    if (!pending) return;
    message.value ||= pending.text;
    pending.nodes.forEach((node) => node.remove());
    settle(null);
  }

  function abandon() {
    requests.cancel();
    withdraw();
  }

  function clear() {
    if (pending) abandon();
    turns = [];
    fill(log);
  }

  function prefer(asked, chosen, rejected) {
    const preferences = [...model.get("_preferences"), { turns: asked, chosen, rejected }];
    model.set("_preferences", preferences);
    model.save_changes();
    fill(count, `${preferences.length} recorded in this panel's `, el("code", {}, ".preferences"));
  }

  function say() {
    const text = message.value.trim();
    if (!text || pending) return;
    const asked = [...turns, text];
    const settings = controls.settings();
    if (two.checked) Object.assign(settings, { num_return_sequences: 2, do_sample: !settings.num_beams });
    const bubbles = Array.from({ length: two.checked ? 2 : 1 }, () => el("div.bubble"));
    const nodes = [el("div.bubble.mine", {}, text), el("div.replies", {}, bubbles)];
    const tokens = bubbles.map(() => []);
    log.append(...nodes);
    message.value = "";
    settle({ text, nodes });

    function keep(replies, index) {
      turns = [...asked, replies[index]];
      nodes[1].querySelectorAll("button").forEach((button) => button.remove());
      fill(nodes[1], bubbles[index]);
      settle(null);
    }

    function finish(replies) {
      replies.forEach((reply, index) => {
        let said = "";
        const within = tokens[index].filter((token) => reply.startsWith((said += token.text).trim()));
        fill(bubbles[index], reply ? within.map((token) => tokenSpan(token, tip)) : el("span.hint", {}, "(an empty reply)"));
      });
      if (replies.length < 2 || replies[0] === replies[1]) return keep(replies, 0);
      const button = (index) => el("button", { onclick: () => { prefer(asked, replies[index], replies[1 - index]); keep(replies, index); } }, "Prefer this");
      bubbles.forEach((bubble, index) => bubble.append(button(index)));
    }

    function onUpdate({ draft, sequence, token, replies }) {
      if (replies) finish(replies);
      else if (draft !== undefined) fill(bubbles[0], draft);
      else if (token) {
        if (!tokens[sequence].length) fill(bubbles[sequence]);
        const shown = tokens[sequence].length ? token : { ...token, text: token.text.trimStart() };
        tokens[sequence].push(shown);
        bubbles[sequence].append(tokenSpan(shown, tip));
      }
      log.scrollTop = log.scrollHeight;
    }

    const chosen = setup.variants?.length > 1 ? setup.variants[variant.index] : null;
    requests.play({ texts: asked, decoding: settings, variant: chosen }, { onUpdate, onEnd: ({ error }) => error && withdraw() });
  }

  settle(null);
  return element;
}
