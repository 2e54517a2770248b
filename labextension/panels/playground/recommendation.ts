// The playground of a recommender: what a user has had, beside what they are offered.
import { type Child, el, fill } from "../dom";
import { percent } from "../format";
import type { Update } from "../payloads";
import { type Context, afterTyping } from "./requests";

export function createRecommendation({ setup, kernel, requests }: Context): HTMLElement {
  const examples = setup.examples ?? [];
  const box = el("input", {
    type: "text",
    value: examples[0] ?? "",
    "aria-label": "User",
    placeholder: "a new user",
    oninput: afterTyping(requests, recommend),
  });
  const result = el("div.pins.answer", { "aria-live": "polite" });

  function show(user: string): void {
    box.value = user;
    recommend();
  }

  function list(title: string, rows: Child[], remark: string): HTMLElement {
    return el("div.pin", {}, el("b", {}, title), el("table", {}, rows), remark && el("p.hint", {}, remark));
  }

  function onUpdate({ recommendation }: Update): void {
    if (!recommendation) return;
    const { events, history, items } = recommendation;
    const earlier = events - history.length;
    const had = history.map((title) => el("tr", {}, el("td", {}, title)));
    const offered = items.map(([title, score]) =>
      el("tr", {}, el("td", {}, title), el("td.number", {}, percent(score))),
    );
    const rest = earlier ? `And ${earlier.toLocaleString("en")} earlier.` : "";
    fill(
      result,
      list("History, latest first", had, events ? rest : "This user has no events, and gets what suits a newcomer."),
      list("Recommended", offered, items.length ? "" : "This user has had every item."),
    );
  }

  function recommend(): void {
    requests.play({ texts: [box.value], decoding: {} }, { onUpdate });
  }

  kernel.watch("models", recommend);
  recommend();
  return el(
    "div",
    {},
    el(
      "div.row",
      {},
      el("label.field", {}, "User", box),
      el("button", { onclick: () => show(examples[(examples.indexOf(box.value) + 1) % examples.length]) }, "Next user"),
      el("button", { onclick: () => show("") }, "New user"),
    ),
    result,
    requests.status,
  );
}
